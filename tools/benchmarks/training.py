"""A training step of a MiniLM-sized encoder, beside PyTorch eager on the padded batch."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import dimc
from benchmarks.encoders import Rows, Sizes, export, torch_step
from benchmarks.timing import median_milliseconds, report, token_rows, workloads

ROUNDS = 5
TOLERANCE = 1e-3
MINILM = Sizes(vocab=30522, width=384, inner=1536, heads=12, layers=6)
SMALL = Sizes(vocab=30000, width=32, inner=64, heads=4, layers=2)


def dimc_step(artifact: Path, threads: int) -> Callable[[Rows], float]:
    model = dimc.load(artifact, threads=threads)
    return lambda rows: float(model.train_step(ids=rows)["loss"])


def compare(ours: Callable[[Rows], float], theirs: Callable[[Rows], float], batches: list[Rows]) -> None:
    losses = np.array([[ours(rows), theirs(rows)] for rows in batches])
    difference = np.abs(losses[:, 0] - losses[:, 1]).max()
    print(
        f"{len(batches)} AdamW steps, loss {losses[0, 0]:.3f} to {losses[-1, 0]:.3f}: {difference:.1e} from PyTorch's"
    )
    if not difference <= TOLERANCE:
        sys.exit(f"error: the losses differ by more than {TOLERANCE}")


def check(target: str, arch: str | None) -> None:
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder) / "small.vmfb"
        dimc.compile(export(SMALL), target=target, arch=arch, weights=SMALL.weights()).save(artifact)
        compare(
            dimc_step(artifact, 2), torch_step(SMALL, 2), [token_rows(generator.integers(1, 40, 8)) for _ in range(20)]
        )


def megabytes(artifact: Path | None, threads: int, rows: Rows) -> list[int]:
    """The process's peak after its imports, and after a few steps."""

    def peak() -> int:
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) // 1024

    if not artifact:
        import torch  # noqa: F401
    before, step = peak(), dimc_step(artifact, threads) if artifact else torch_step(MINILM, threads)
    for _ in range(5):
        step(rows)
    return [before, peak()]


def time(threads: int, rounds: int, arch: str | None) -> None:
    name, rows = list(workloads().items())[-1]
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder) / "minilm.vmfb"
        dimc.compile(export(MINILM), arch=arch, weights=MINILM.weights()).save(artifact)
        for side, path in (("PyTorch", None), ("dimc", artifact)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                before, after = pool.apply(megabytes, (path, threads, rows))
            print(f"{side} peaks at {after} MB, {after - before} MB above its imports")
        ours, theirs = dimc_step(artifact, threads), torch_step(MINILM, threads)
    compare(ours, theirs, [rows] * 3)
    report("PyTorch", {name: median_milliseconds([lambda: theirs(rows), lambda: ours(rows)], rounds)})
