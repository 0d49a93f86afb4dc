"""A training step of a MiniLM-sized encoder, beside PyTorch eager on the padded batch."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch.optim  # noqa: F401 (so that its import does not count as memory)

import dimc
from benchmarks.encoders import MINILM, SMALL, Rows, export, torch_step
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report, report_memory, token_rows, workloads

TOLERANCE = 1e-3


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


def check(options: Options) -> None:
    generator = np.random.default_rng(0)
    artifact = options.compile(export(SMALL), weights=SMALL.weights())
    compare(dimc_step(artifact, 2), torch_step(SMALL, 2), [token_rows(generator.integers(1, 40, 8)) for _ in range(20)])


def prepare(artifact: Path | None, threads: int, rows: Rows) -> Callable[[], float]:
    return partial(dimc_step(artifact, threads) if artifact else torch_step(MINILM, threads), rows)


def time(options: Options) -> None:
    (name, rows) = list(workloads().items())[-1]
    artifact = options.compile(export(MINILM), weights=MINILM.weights())
    report_memory(
        {side: partial(prepare, path, options.threads, rows) for side, path in (("PyTorch", None), ("dimc", artifact))}
    )
    ours = dimc_step(artifact, options.threads)
    theirs = torch_step(MINILM, options.threads)
    compare(ours, theirs, [rows] * 3)
    report(["PyTorch"], {name: median_milliseconds([lambda: theirs(rows), lambda: ours(rows)], options.rounds or 5)})
