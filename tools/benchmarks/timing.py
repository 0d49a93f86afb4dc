"""Interleaved timing, and the encoder batches that are timed."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

# A peer's threads may spin for a while after a call, and would take a core from whoever is next.
PAUSE_SECONDS = 0.15
ROUND_SECONDS = 0.2

Rows = Sequence[np.ndarray]


def token_rows(lengths: Sequence[int]) -> Rows:
    generator = np.random.default_rng(0)
    return [generator.integers(1000, 30000, length, dtype=np.int32) for length in lengths]


def workloads() -> dict[str, Rows]:
    dense = {f"{rows}x{length}": [length] * rows for rows, length in [(1, 16), (1, 128), (8, 128), (1, 512)]}
    ragged = [128, *np.linspace(8, 103, 31).round().astype(int)]
    name = f"32 ragged rows, {sum(ragged) / (32 * 128):.0%} full"
    return {name: token_rows(lengths) for name, lengths in (dense | {name: ragged}).items()}


def median_milliseconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The calls take turns in short rounds, so that a change in the machine's speed reaches all of them."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for times, call in zip(samples, calls, strict=True):
            time.sleep(PAUSE_SECONDS)
            call()  # Refills the caches.
            deadline = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                times.append(1000 * (time.perf_counter() - start))
    return [statistics.median(times) for times in samples]


def report(peer: str, times: Mapping[str, Sequence[float]]) -> None:
    table = Table("work", f"{peer}, ms", "dimc, ms", "speed-up", box=box.MARKDOWN)
    for name, (theirs, ours) in times.items():
        table.add_row(name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x")
    Console().print(table)
