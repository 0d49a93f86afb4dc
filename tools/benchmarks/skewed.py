"""MiniLM on one long row among many short ones, beside as many tokens in even rows."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import dimc
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report_memory, token_rows

# Each has 10,512 tokens.
BATCHES = {"1x512 and 2000x5": [512, *[5] * 2000], "1752x6": [6] * 1752, "146x72": [72] * 146}


def prepare(artifact: Path, threads: int, lengths: list[int]) -> Callable[[], object]:
    model = dimc.load(artifact, threads=threads)
    rows = token_rows(lengths)

    def call() -> object:
        result = model.encode(ids=rows)
        return result["embedding"], result.rows("hidden")

    return call


def time(options: Options) -> None:
    artifact = options.example("minilm")
    sides = {name: partial(prepare, artifact, options.threads, lengths) for name, lengths in BATCHES.items()}
    report_memory(sides)
    times = median_milliseconds([side() for side in sides.values()], options.rounds or 3)
    for name, milliseconds in zip(sides, times, strict=True):
        print(f"{name}: {milliseconds:.0f} ms")
