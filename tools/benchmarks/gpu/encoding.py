"""The batches on which an encoder's `encode` is checked and timed."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import dimc
from benchmarks.gpu.devices import open_by_target
from benchmarks.gpu.settings import Job
from benchmarks.gpu.work import Work, difference, random_rows
from benchmarks.timing import Rows

TOLERANCES = {"float32": 2e-4, "float16": 2e-2, "bfloat16": 2e-1}
_BATCHES = {
    "1x128": [128],
    "32x128": [128] * 32,
    "64x512": [512] * 64,
    "64 ragged rows": np.random.default_rng(1).integers(16, 513, 64).tolist(),
}
_SETTLING_CALLS = 3  # The last of them runs the graph that is then timed.
_SMALL_BATCHES = {"2x8": [8, 8], "3 ragged rows": [9, 1, 20]}

# Gives the hidden states of all rows, one after another, and each row's embedding.
Reference = Callable[[Rows], tuple[np.ndarray, np.ndarray]]


def answers(model: dimc.Model, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """With a model bound to it, this is a `Reference`."""
    result = model.encode(ids=rows)
    hidden = [padded[: len(row)] for padded, row in zip(result["hidden"], rows, strict=True)]
    return np.concatenate(hidden), np.array(result["embedding"])


def work(job: Job, model: dimc.Model, reference: Reference) -> Iterator[Work]:
    # The runtime stops computing what nobody reads, so the model that is timed is never asked for its hidden states.
    inspected = dimc.load(job.artifact)
    for name, rows in _batches(job).items():
        yield _on_batch(name, rows, model, inspected, reference)


def first_answer(job: Job) -> tuple[float, float]:
    """The milliseconds of loading and of the first call, in a process that has only brought up the device."""
    open_by_target(job.settings.target)
    load = dimc.load  # This imports the runtime.
    rows, *_ = _batches(job).values()
    start = time.perf_counter()
    model = load(job.artifact)
    loaded = time.perf_counter()
    _embeddings(model, rows)
    return 1000 * (loaded - start), 1000 * (time.perf_counter() - loaded)


def _batches(job: Job) -> dict[str, Rows]:
    batches = _SMALL_BATCHES if job.settings.is_small else _BATCHES
    return {name: random_rows(lengths, job.checkpoint.config["vocab_size"]) for name, lengths in batches.items()}


def _embeddings(model: dimc.Model, rows: Rows) -> np.ndarray:
    return model.encode(ids=rows)["embedding"]


def _on_batch(name: str, rows: Rows, model: dimc.Model, inspected: dimc.Model, reference: Reference) -> Work:
    hidden, embeddings = reference(rows)
    error_of = partial(difference, wanted=embeddings)
    call = partial(_embeddings, model, rows)

    def our_error() -> float:
        errors = [*map(difference, answers(inspected, rows), (hidden, embeddings))]
        return np.max([*errors, *(error_of(call()) for _ in range(_SETTLING_CALLS))])

    return Work(name, call, our_error, error_of, (rows,))
