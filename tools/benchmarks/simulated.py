"""What MiniLM and the other workloads do on the simulated CUDA device. Nothing here is a measurement of time."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from unittest import mock

import cudasim
import numpy as np

import dimc
from benchmarks.options import Options
from benchmarks.timing import Rows, token_rows, workloads
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import Scale

SAMPLED_BLOCKS = 8
# Each with its precision, and whether it may use Triton.
BUILDS = {"float32": ("float32", True), "float16": ("float16", True), "float32, without Triton": ("float32", False)}
COLUMNS = ("launches", "waits", "allocations", "M warp instructions", "estimated kernel ms")


def batches() -> dict[str, Rows]:
    *_, (name, ragged) = workloads().items()
    return {"1x128": token_rows([128]), "32x128": token_rows([128] * 32), name: ragged}


def recorded(call: Callable[[], object]) -> cudasim.Log:
    with cudasim.recording(sample=int(os.environ.get("CUDASIM_SAMPLE") or SAMPLED_BLOCKS)) as log:
        call()
    return log


def repeated_call(model: dimc.Model, rows: Rows) -> cudasim.Log:
    """The second of two calls, since the first fills the runtime's pools."""
    return [recorded(lambda: dict(model.encode(ids=rows))) for _ in range(2)][-1]


def has_simulator(*, prints_estimates: bool = True) -> bool:
    try:
        cudasim.install()
    except (cudasim.NoCompilerError, RuntimeError) as error:
        print(f"left out: {error}")
        return False
    if prints_estimates:
        print("Counts from a simulator, with instructions scaled up from a sample of each launch's blocks.")
        print("The times are uncalibrated estimates for an H100, not measurements.")
    return True


def time(options: Options) -> None:
    if not has_simulator():
        return
    names = options.work or ["minilm", *WORKLOADS]
    if "minilm" in names:
        _print_minilm(options)
    if others := [name for name in names if name in WORKLOADS]:
        _print_workloads(others, options)


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")


def _print_minilm(options: Options) -> None:
    models = {}
    for build, (precision, uses_triton) in BUILDS.items():
        with mock.patch.dict(os.environ, {} if uses_triton else {"DIMC_TRITON": "0"}):
            changes = {"target": "cuda", "arch": None, "quantize": None, "precision": precision}
            models[build] = options.example("minilm", label="" if uses_triton else "-no-triton", **changes)
    print_header("build", "work", *COLUMNS)
    for build, path in models.items():
        model = dimc.load(path)
        for name, rows in batches().items():
            log = repeated_call(model, rows)
            instructions = sum(launch["warp_instructions"] for launch in log.launches)
            counts = f"{len(log.launches)} | {log.waits} | {len(log.allocations)} | {instructions / 1e6:.1f}"
            print(f"| {build} | {name} | {counts} | {log.estimated_kernel_ms:.2f} |", flush=True)


def _print_workloads(names: Sequence[str], options: Options) -> None:
    """Of each one's first call. A limit holds only for the whole work."""
    scale = Scale(layers=options.layers, steps=options.steps)
    print_header("work", "precision", "launches", "waits", "estimated kernel ms", "limit, ms")
    for name in names:
        workload = WORKLOADS[name]
        case = workload.case(scale)
        if case.steps:  # Where blocks are left out, other weights give scores of NaN, which end the search.
            case = replace(case, weights={name: np.zeros_like(each) for name, each in case.weights.items()})
        path = options.folder / f"{name}-{scale.layers}-{scale.steps}.vmfb"
        model = dimc.load(case.compile(path, target="cuda", precision=workload.precision))
        log = recorded(partial(case.call, model))
        if len(log.graphs) < case.steps:
            sys.exit(f"error: {name} ended before its {case.steps} steps, so it has no estimate")
        title, limit = (workload.title, workload.limit_ms) if scale == Scale() else (f"{name}, cut short", "-")
        counts = f"{len(log.launches)} | {log.waits} | {log.estimated_kernel_ms:.2f}"
        print(f"| {title} | {workload.precision} | {counts} | {limit} |", flush=True)
        if options.kernels:
            print(f"\n{log.report(options.kernels)}\n", flush=True)
