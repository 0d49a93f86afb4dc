"""whisper-base in w8a8, beside CTranslate2 in int8."""

import re
import sys
from functools import partial

import ctranslate2
import numpy as np
import transformers

import dimc
from benchmarks.decoders import PEER, converted
from benchmarks.options import Options
from benchmarks.t5 import SENTENCES as MORE_SENTENCES
from benchmarks.timing import median_milliseconds, report
from benchmarks.whisper import PROMPT, RATE, SENTENCES, speech

REPOSITORY = "openai/whisper-base"


def word_errors(said: str, heard: str) -> int:
    """The edit distance."""
    reference, hypothesis = (re.findall(r"[a-z0-9']+", text.lower()) for text in (said, heard))
    distances = [*range(len(hypothesis) + 1)]
    for number, word in enumerate(reference, 1):
        above = distances
        distances = [number]
        for at, other in enumerate(hypothesis):
            distances.append(min(above[at] + (word != other), above[at + 1] + 1, distances[at] + 1))
    return distances[-1]


def time(options: Options) -> None:
    processor = transformers.WhisperProcessor.from_pretrained(REPOSITORY)
    folder = converted(REPOSITORY, "int8", options.folder)
    peer = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=options.threads, inter_threads=1)
    models = {
        precision: dimc.load(
            options.built(f"hf:{REPOSITORY}", quantize="w8a8", precision=precision), threads=options.threads
        )
        for precision in ("float32", "bfloat16")
    }

    def features(clip: np.ndarray) -> ctranslate2.StorageView:
        """They stay outside the peer's time, but are inside dimc's."""
        return ctranslate2.StorageView.from_array(
            np.ascontiguousarray(processor(clip, sampling_rate=RATE).input_features)
        )

    def theirs(features: ctranslate2.StorageView) -> list[int]:
        return peer.generate(features, [PROMPT], beam_size=1)[0].sequences_ids[0]

    def ours(model: dimc.Model, clip: np.ndarray) -> list[int]:
        return model.decode(audio=[clip], language=PROMPT[1:2], translate=False, timestamps=False)["tokens"][0].tolist()

    sentences = [*SENTENCES, *MORE_SENTENCES]
    clips = [*map(speech, sentences)]

    def errors(transcripts: list[list[int]]) -> int:
        return sum(map(word_errors, sentences, processor.batch_decode(transcripts, skip_special_tokens=True)))

    allowed = errors([theirs(features(clip)) for clip in clips])
    times = {}
    for precision, model in models.items():
        own = errors([ours(model, clip) for clip in clips])
        print(f"errors in {len(' '.join(sentences).split())} words: {PEER} {allowed}, dimc with {precision} {own}")
        if own > allowed:
            sys.exit("error: dimc makes more")
        calls = [partial(theirs, features(clips[0])), partial(ours, model, clips[0])]
        work = f"a clip of {len(clips[0]) / RATE:.1f} s, precision {precision}"
        times[work] = median_milliseconds(calls, options.rounds or 3)
    report([f"{PEER} in int8"], times)
