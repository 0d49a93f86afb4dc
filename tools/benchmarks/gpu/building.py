"""Writes the checkpoints, and compiles them side by side."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import dimc
from benchmarks.gpu.processes import in_new_process, noting
from benchmarks.gpu.settings import Job
from dimc.support.host import own_cores

_CORES_PER_BUILD = 3


def build(jobs: Sequence[Job], failures: list[str]) -> list[Job]:
    """Returns the jobs that have an artifact. What the folder holds already is used again."""
    for job in jobs:
        if not (job.source / "config.json").exists():
            job.checkpoint.write(job.source)

    def attempt(job: Job) -> None:
        with noting(failures, f"compiling {job}"):
            in_new_process(_compile, job)

    with ThreadPoolExecutor(max(len(own_cores()) // _CORES_PER_BUILD, 1)) as threads:
        [*threads.map(attempt, [job for job in jobs if not job.artifact.exists()])]
    return [job for job in jobs if job.artifact.exists()]


def _compile(job: Job) -> None:
    start = time.perf_counter()
    dimc.compile(
        job.source,
        target=job.settings.target,
        arch=job.settings.arch,
        precision=job.precision,
        external_weights=not job.checkpoint.is_encoder,
    ).save(job.artifact)
    print(f"compiled {job} in {time.perf_counter() - start:.0f} s", flush=True)
