"""Checks one workload against PyTorch eager, and times the two."""

from collections.abc import Callable
from functools import partial

import numpy as np

import dimc
from benchmarks.gpu.devices import is_simulated, open_by_target
from benchmarks.gpu.settings import Settings
from benchmarks.gpu.work import difference, within
from benchmarks.timing import median_milliseconds
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import Case, Scale

HEADER = "| work | dimc's error | PyTorch eager, ms | dimc, ms | speed-up |\n| --- | --- | --- | --- | --- |"
# CTC's gradient is mostly near 0, so its largest error is a large share of its root mean square.
_TOLERANCES = {"float32": 5e-2, "float16": 1e-1}


def compare(name: str, settings: Settings) -> None:
    """Prints the workload's row. One without a peer is timed alone."""
    workload = WORKLOADS[name]
    scale = Scale(settings.is_small)
    case = workload.case(scale)
    parts = [name, "small" if settings.is_small else None, settings.target, settings.arch]
    path = settings.folder / f"{'-'.join(filter(None, parts))}.vmfb"
    case.compile(path, target=settings.target, arch=settings.arch, precision=workload.precision)
    is_timed = not is_simulated(open_by_target(settings.target))
    ours = partial(case.call, dimc.load(path))
    theirs = None if settings.peer == "none" else _peer(name, case, scale, is_timed and settings.target != "cpu")
    got = ours()
    error = f"{within(_TOLERANCES[workload.precision], difference(got, theirs()), 'dimc'):.1e}" if theirs else "-"
    if not is_timed:
        cells = ["ran" if theirs else "-", "ran", "-"]
    elif theirs:
        peer, own = median_milliseconds([theirs, ours], settings.rounds)
        cells = [f"{peer:.3f}", f"{own:.3f}", f"{peer / own:.2f}x"]
    else:
        cells = ["-", f"{median_milliseconds([ours], settings.rounds)[0]:.3f}", "-"]
    print(f"| {' | '.join([name if settings.is_small else workload.title, error, *cells])} |", flush=True)


def _peer(name: str, case: Case, scale: Scale, may_use_gpu: bool) -> Callable[[], np.ndarray] | None:
    import torch

    from benchmarks.workloads.peers import PEERS

    torch.set_default_device("cuda" if may_use_gpu and torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.allow_tf32 = False
    return PEERS[name](case, scale) if name in PEERS else None
