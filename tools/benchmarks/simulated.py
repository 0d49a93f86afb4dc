"""What a repeated call of MiniLM does on the simulated CUDA device. Nothing here is a measurement of time."""

import os
from unittest import mock

import cudasim

import dimc
from benchmarks.options import Options
from benchmarks.timing import Rows, token_rows, workloads

SAMPLED_BLOCKS = 8
# Each with its precision, and whether it may use Triton.
BUILDS = {"float32": ("float32", True), "float16": ("float16", True), "float32, without Triton": ("float32", False)}
COLUMNS = ("launches", "waits", "allocations", "M warp instructions", "estimated kernel ms")


def batches() -> dict[str, Rows]:
    *_, (name, ragged) = workloads().items()
    return {"1x128": token_rows([128]), "32x128": token_rows([128] * 32), name: ragged}


def repeated_call(model: dimc.Model, rows: Rows) -> cudasim.Log:
    """The second of two calls, since the first fills the runtime's pools."""
    for _ in range(2):
        with cudasim.recording(sample=int(os.environ.get("CUDASIM_SAMPLE") or SAMPLED_BLOCKS)) as log:
            dict(model.encode(ids=rows))
    return log


def time(options: Options) -> None:
    try:
        cudasim.install()
    except (cudasim.NoCompilerError, RuntimeError) as error:
        print(f"left out: {error}")
        return
    models = {}
    for build, (precision, uses_triton) in BUILDS.items():
        with mock.patch.dict(os.environ, {} if uses_triton else {"DIMC_TRITON": "0"}):
            changes = {"target": "cuda", "arch": None, "quantize": None, "precision": precision}
            models[build] = options.example("minilm", label="" if uses_triton else "-no-triton", **changes)
    print("Counts from a simulator, with instructions scaled up from a sample of each launch's blocks.")
    print("The times are uncalibrated estimates for an H100, not measurements.")
    print(f"| build | work | {' | '.join(COLUMNS)} |\n|{' --- |' * (len(COLUMNS) + 2)}")
    for build, path in models.items():
        model = dimc.load(path)
        for name, rows in batches().items():
            log = repeated_call(model, rows)
            instructions = sum(launch["warp_instructions"] for launch in log.launches)
            counts = f"{len(log.launches)} | {log.waits} | {len(log.allocations)} | {instructions / 1e6:.1f}"
            print(f"| {build} | {name} | {counts} | {log.estimated_kernel_ms:.2f} |", flush=True)
