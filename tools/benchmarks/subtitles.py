"""Subtitles for five minutes of synthetic speech with whisper-base in w8a8, beside faster-whisper in int8."""

import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import faster_whisper
import numpy as np
from huggingface_hub import hf_hub_download

import dimc
from benchmarks.decoders import converted
from benchmarks.narrow.speech import REPOSITORY, word_errors
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report
from benchmarks.whisper import RATE, speech

SECONDS = 300
TOLERANCE = 0.5
RECORDINGS = 4  # One has too few word errors to tell two models apart.
Cue = tuple[float, float, str]
Transcribe = Callable[[np.ndarray], list[Cue]]
# Phrases without inner pauses, so that the speech of each cue begins where a phrase does.
PHRASES = """
    The morning train was late again. We walked along the river to the office. Nobody else had come in yet.
    It rained for seven days without a break. The water rose over the road. People carried their books up the hill.
    Please bring your ticket and a warm coat. The museum opens in the afternoon. My brother works in a small hospital.
    She wrote a long letter to her mother. The children were playing in the garden. This is a very important question.
    We need more time to finish the project. The government will publish the report next week. Thank you for coming.
    He opened the window and looked at the street. The price of coffee has gone up this year. I do not know the answer.
    They bought a house near the mountains. The teacher explained the problem again. Everyone was happy with the result.
    The computer stopped working yesterday. You can call me in the evening. There is a restaurant on the corner.
    Our team won the last game of the season. The doctor told him to drink more water. Winter comes early in the north.
    She speaks three different languages. The meeting will start after lunch. He forgot his keys on the kitchen table.
    The company is looking for new engineers. We watched a film about the ocean. The bridge was closed for a month.
    Music makes the long journey easier. The students asked many questions. I would like a cup of tea.
    The airport is far from the city. They painted the walls white. A strong wind came from the west.
    The library has thousands of old books. My grandmother lives in the country. The story has a happy ending.
"""


@dataclass(frozen=True)
class Recording:
    audio: np.ndarray
    cues: list[Cue]


def recording(seed: int) -> Recording:
    """Phrases with pauses between them, and now and then a long stretch of digital silence, hiss or hum."""
    random = np.random.default_rng(seed)
    phrases = [" ".join(each.split()) + "." for each in PHRASES.split(".")[:-1]]
    noises = cycle(
        [
            np.zeros,
            lambda size: random.normal(0, 0.02, size),
            lambda size: 0.03 * np.sin(np.arange(size) * 2 * np.pi * 100 / RATE) + random.normal(0, 0.002, size),
        ]
    )
    pieces = [np.zeros(int(random.uniform(2, 12) * RATE))]
    cues = []
    for number, text in enumerate(cycle(random.permutation(phrases).tolist()), 1):
        spoken = speech(text)
        start = sum(map(len, pieces))
        if start + len(spoken) > SECONDS * RATE:
            break
        heard = np.flatnonzero(np.abs(spoken) > 0.01)
        cues.append(((start + heard[0]) / RATE, (start + heard[-1]) / RATE, text))
        pieces.append(spoken + random.normal(0, 0.003, len(spoken)))
        if number % 8:
            pieces.append(random.normal(0, 0.003, int(random.uniform(0.3, 3) * RATE)))
        else:
            pieces.append(next(noises)(int(random.uniform(8, 35) * RATE)))
    audio = np.concatenate([*pieces, np.zeros(SECONDS * RATE)])[: SECONDS * RATE]
    return Recording(audio.astype(np.float32), cues)


def judged(name: str, transcribe: Transcribe, recordings: Sequence[Recording]) -> tuple[int, int]:
    """Print and return the word errors, and how many cues do not start with a phrase."""
    errors = []
    offsets = []
    for spoken in recordings:
        cues = transcribe(spoken.audio)
        errors.append(word_errors(*(" ".join(text for *_, text in each) for each in (spoken.cues, cues))))
        offsets += [min(abs(start - own) for own, *_ in spoken.cues) for start, *_ in cues]
    misplaced = sum(each > TOLERANCE for each in offsets)
    print(f"{name}: {sum(errors)} word errors {errors}; {misplaced} of {len(offsets)} cues start ", end="")
    print(f"over {TOLERANCE} s from a phrase's start, at worst {max(offsets):.2f} s", flush=True)
    return sum(errors), misplaced


def peers(options: Options) -> dict[str, Transcribe]:
    """Greedy, with its voice detection and its word times, without which its cues begin in the pauses."""
    folder = converted(REPOSITORY, "int8", options.folder)
    shutil.copyfile(hf_hub_download(REPOSITORY, "tokenizer.json"), folder / "tokenizer.json")
    model = faster_whisper.WhisperModel(str(folder), device="cpu", compute_type="int8", cpu_threads=options.threads)
    shared = {"language": "en", "beam_size": 1, "vad_filter": True, "word_timestamps": True}

    def cues(transcribe: Callable, audio: np.ndarray, **own: object) -> list[Cue]:
        return [(each.start, each.end, each.text) for each in transcribe(audio, **shared, **own)[0]]

    batched = faster_whisper.BatchedInferencePipeline(model).transcribe
    return {
        "faster-whisper": partial(cues, model.transcribe, condition_on_previous_text=False),
        "faster-whisper, batched": partial(cues, batched, without_timestamps=False),
    }


def time(options: Options) -> None:
    artifact = options.built(f"hf:{REPOSITORY}", quantize="w8a8", precision="bfloat16")
    pipeline = dimc.Pipeline(artifact, threads=options.threads)
    recordings = [*map(recording, range(RECORDINGS))]
    print(sum(len(text.split()) for each in recordings for *_, text in each.cues), "words")

    def ours(batched: bool, audio: np.ndarray) -> list[Cue]:
        segments = pipeline.transcribe(audio, timestamps=True, language="en", batched=batched)
        return [(each["start"], each["end"], each["text"]) for each in segments]

    theirs = peers(options)
    sides = theirs | {"dimc": partial(ours, False), "dimc, batched": partial(ours, True)}
    *others, _, (errors, misplaced) = (judged(name, each, recordings) for name, each in sides.items())
    calls = [partial(each, recordings[0].audio) for each in sides.values()]
    *times, sequential, batched = median_milliseconds(calls, options.rounds or 3)
    report([*theirs], {"window after window": [*times, sequential], "batched": [*times, batched]})
    if errors > min(others)[0] or misplaced:
        sys.exit("error: batched, dimc makes more errors or misplaces a cue")
