"""Whisper-tiny beside CTranslate2, and checked against transformers. espeak-ng and sox make the speech."""

import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np
import transformers

import dimc
from benchmarks.decoders import PEER, converted, require_same
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report, report_memory

REPOSITORY = "openai/whisper-tiny"
RATE = 16000
PROMPT = [50258, 50259, 50359, 50363]
END = 50257
SENTENCES = [
    "The morning train was late again, so we walked along the river, bought some bread, and still reached the office "
    "before anyone else had come in.",
    "The quick brown fox jumps over the lazy dog.",
    "Hello world.",
    "It rained for seven days. On the eighth day the river rose over its banks, and the people of the village carried "
    "their beds and their books up the hill. They waited there for a week, telling stories and cooking soup, until the "
    "water went down. Then they went home, opened all the windows, and began to clean the floors.",
]


def speech(text: str) -> np.ndarray:
    spoken = subprocess.run(["espeak-ng", "-s", "160", "--stdout", text], capture_output=True, check=True).stdout
    resample = ["sox", "-R", "-t", "wav", "-", "-r", str(RATE), "-t", "f32", "-"]
    return np.frombuffer(subprocess.run(resample, input=spoken, capture_output=True, check=True).stdout, np.float32)


def check(options: Options) -> None:
    model = dimc.load(options.example("whisper"))
    thorough = options.target == "cpu"
    clips = [*map(speech, SENTENCES), np.zeros(RATE, np.float32)] if thorough else [speech(SENTENCES[2])]
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(REPOSITORY)
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(REPOSITORY)

    def transcribed(clip: np.ndarray, beams: int) -> list[int]:
        features = extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = peer.generate(features, language="en", task="transcribe", num_beams=beams)[0].tolist()
        return [token for token in tokens if token < END]

    expected = [transcribed(clip, beams=1) for clip in clips]
    alone = [model.transcribe(audio=[clip])["tokens"][0] for clip in clips]
    require_same("each row alone, against transformers", alone, expected)
    require_same("one batch", model.transcribe(audio=clips).rows("tokens"), expected)
    alone = [model.transcribe_beam(audio=[clip])["tokens"][0] for clip in clips]
    require_same("beam search, against each row alone", model.transcribe_beam(audio=clips).rows("tokens"), alone)
    same = sum(ours.tolist() == transcribed(clip, beams=5) for ours, clip in zip(alone, clips, strict=True))
    print(f"beam search: {same} of {len(clips)} rows as in transformers, which keeps ended hypotheses outside its beam")


def theirs(folder: Path, kind: str, threads: int, features: np.ndarray) -> Callable[[], list[int]]:
    peer = ctranslate2.models.Whisper(str(folder), compute_type=kind, intra_threads=threads, inter_threads=1)
    return lambda: peer.generate(ctranslate2.StorageView.from_array(features), [PROMPT], beam_size=1)[0].sequences_ids[
        0
    ]


def ours(artifact: Path, threads: int, clip: np.ndarray) -> Callable[[], list[int]]:
    model = dimc.load(artifact, threads=threads)
    return lambda: model.transcribe(audio=[clip])["tokens"][0].tolist()


def time(options: Options) -> None:
    clip = speech(SENTENCES[0])
    kind = "int8" if options.quantize else "float32"
    # The log-mel features stay outside the peer's time, but are inside dimc's.
    features = transformers.WhisperFeatureExtractor.from_pretrained(REPOSITORY)(clip, sampling_rate=RATE).input_features
    sides = {
        PEER: partial(
            theirs, converted(REPOSITORY, kind, options.folder), kind, options.threads, np.ascontiguousarray(features)
        ),
        "dimc": partial(ours, options.example("whisper"), options.threads, clip),
    }
    report_memory(sides)
    calls = [prepare() for prepare in sides.values()]
    require_same(f"against {PEER}", [calls[1]()], [calls[0]()])
    report(
        [f"{PEER} in {kind}"], {f"a clip of {len(clip) / RATE:.1f} s": median_milliseconds(calls, options.rounds or 7)}
    )
