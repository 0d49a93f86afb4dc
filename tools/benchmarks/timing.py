"""Interleaved timing, and the encoder batches that are timed."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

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


def report(peers: Sequence[str], times: Mapping[str, Sequence[float]]) -> None:
    """Each row has a time for each peer, and then dimc's. The speed-up is over the fastest peer."""
    rows = [[name, *(f"{each:.2f}" for each in row), f"{min(row[:-1]) / row[-1]:.2f}x"] for name, row in times.items()]
    for line in (
        ["work", *(f"{side}, ms" for side in (*peers, "dimc")), "speed-up"],
        ["---"] * (len(peers) + 3),
        *rows,
    ):
        print(f"| {' | '.join(line)} |", flush=True)


def report_memory(sides: Mapping[str, Callable[[], Callable[[], object]]]) -> None:
    """How far each side's peak rises above its imports, in a process of its own. Each makes a call, which is run."""
    figures = []
    for side, prepare in sides.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures.append(f"{side} {pool.submit(_growth_in_megabytes, prepare).result()} MB")
    print(f"peak memory above the imports: {', '.join(figures)}", flush=True)


def process_kibibytes(field: str) -> int:
    """This process's memory: VmRSS for now, VmHWM for its peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def _growth_in_megabytes(prepare: Callable[[], Callable[[], object]]) -> int:
    before = process_kibibytes("VmRSS")
    call = prepare()
    for _ in range(3):
        call()
    return (process_kibibytes("VmHWM") - before) // 1024
