"""Checks what a bundle holds for one target, and then times the models that were right."""

import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

import dimc
from benchmarks.gpu import decoder, encoder
from benchmarks.gpu.contents import Built, Contents
from benchmarks.gpu.weights import weights_of, write_weights
from benchmarks.gpu.work import RecordedCall, Work, Wrapper, on_device, torch_device
from benchmarks.timing import median_milliseconds
from dimc.format.manifest import TargetInfo
from dimc.runtime.checking.bundle import replay
from dimc.runtime.devices.discovery import open_device
from dimc.support.extras import require_extra

_MODELS = {"encoder": encoder, "decoder": decoder}
_WARM_UP_CALLS = 3  # torch.compile records a CUDA graph in its second call.


@dataclass(frozen=True)
class Settings:
    parts: Sequence[str]
    precisions: Sequence[str]
    rounds: int = 5
    compile_mode: str = "reduce-overhead"
    allows_tf32: bool = False


@dataclass(frozen=True)
class _Checked:
    built: Built
    module: ModuleType
    work: Sequence[Work]


def run_all(folder: Path, targets: Sequence[str], settings: Settings) -> None:
    if failures := [failure for target in targets for failure in _run(folder, target, settings)]:
        raise dimc.DimcError("\n  ".join(["these failed:", *failures]))
    print("\nEvery result is right.")


def _run(folder: Path, target: str, settings: Settings) -> list[str]:
    """Returns what failed."""
    failures: list[str] = []
    with _noting(failures, target), tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        contents = Contents.read(folder / target)
        device = _device_name(target)
        theirs = torch.cuda.get_device_name() if torch_device() == "cuda" else "the CPU"
        print(f"\n# {target}\n\ndimc runs on {device}, and PyTorch {torch.__version__} on {theirs}.")
        if contents.is_small:
            print("This is a small bundle, whose models have one layer.")
        has_programs = contents.programs and "programs" in settings.parts
        models = [each for each in contents.models if each.model in settings.parts]
        models = [each for each in models if each.precision in settings.precisions]
        if not has_programs and not models:
            raise dimc.DimcError("the bundle holds nothing of what was asked for")
        if has_programs:
            with _noting(failures, f"{target}, test programs"):
                _replay(folder / target / contents.programs, Path(scratch) / "programs")
        checked = []
        for built in models:
            with _noting(failures, f"{target}, {built.model} in {built.precision}"):
                artifact = Path(shutil.copyfile(folder / target / built.file, Path(scratch) / built.file))
                checked.append(_check(built, artifact, contents.is_small))
        for each in checked:
            _time(each, settings, is_simulated="simulated" in device.lower(), failures=failures)
    return failures


def _device_name(target: str) -> str:
    if target != "xla":
        return open_device(TargetInfo(target, "", []), None, None).name
    require_extra("xla", "jax")
    # JAX would take most of the GPU's memory at once, and leave too little to PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from dimc.runtime.xla.buffers import XlaDevice

    return XlaDevice(None, 1).name


@contextmanager
def _noting(failures: list[str], what: str, kind: type[Exception] = dimc.DimcError) -> Iterator[None]:
    """Time on a GPU may be scarce, so one failure does not end the run."""
    try:
        yield
    except kind as error:
        print(f"FAILED {what}: {error}", flush=True)
        failures.append(what)


def _replay(archive: Path, folder: Path) -> None:
    print("\n## Test programs\n", flush=True)
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    replay(folder)


def _check(built: Built, artifact: Path, is_small: bool) -> _Checked:
    module = _MODELS[built.model]
    tolerance = module.TOLERANCES[built.precision]
    print(f"\n## Results of the {built.model} in {built.precision}\n")
    print(f"Against PyTorch in float32 without TF32: the {module.MEASURE}. It may be {tolerance:g}.", flush=True)
    write_weights(artifact, built)
    weights = weights_of(artifact, built.precision)
    reference = module.Peer(on_device(weights, "float32"))
    peer = reference if built.precision == "float32" else module.Peer(on_device(weights, built.precision))
    with _matmuls(allow_tf32=False):
        work = [*module.work(dimc.load(artifact), peer, reference, is_small)]
        errors = {}
        for each in work:
            errors[each.name] = each.our_error()
            print(f"{'ok   ' if errors[each.name] <= tolerance else 'WRONG'}  {each.name}: {errors[each.name]:.1e}")
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        raise dimc.DimcError(f"wrong results, so it is not timed: {'; '.join(wrong)}")
    return _Checked(built, module, work)


@contextmanager
def _matmuls(allow_tf32: bool) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allow_tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _time(checked: _Checked, settings: Settings, is_simulated: bool, failures: list[str]) -> None:
    built = checked.built
    wrappers = _wrappers(settings.compile_mode)
    print(f"\n## Times of the {built.model} in {built.precision}\n")
    print(_precisions(built.precision, settings.allows_tf32))
    if is_simulated:
        print("The device is simulated, so every side runs but none is timed.\n")
    else:
        print(f"Each is the median of {checked.module.WHAT}.")
        print(f"The sides take turns (rounds: {settings.rounds}). The speed-up is over the faster peer.\n")
    _print_row(["work", *(f"{side}, ms" for side in (*wrappers, "dimc")), "speed-up"])
    _print_row(["---"] * (len(wrappers) + 3))
    # A peer rounds more than dimc does: its sums and its activations too, or in float32 perhaps to TF32.
    is_exact = built.precision == "float32" and not settings.allows_tf32
    loosest = "float16" if built.precision == "float32" else built.precision
    tolerance = checked.module.TOLERANCES["float32"] if is_exact else 4 * checked.module.TOLERANCES[loosest]
    for work in checked.work:
        torch.compiler.reset()  # Each shape gets code of its own.
        calls = {}
        for side, wrap in wrappers.items():
            with _noting(failures, f"{side}, {built.model} in {built.precision}, {work.name}", Exception):
                calls[side] = _warmed_up(work, wrap, settings.allows_tf32, tolerance)
        calls["dimc"] = work.ours
        sides = [*wrappers, "dimc"]
        if is_simulated:  # dimc has run in the check.
            _print_row([work.name, *("ran" if side in calls else "failed" for side in sides), "-"])
            continue
        with _matmuls(settings.allows_tf32):
            medians = median_milliseconds([*calls.values()], settings.rounds)
        times = {side: median / work.divisor for side, median in zip(calls, medians, strict=True)}
        _print_row([work.name, *(f"{times[side]:.3f}" if side in times else "failed" for side in sides), _gain(times)])


def _wrappers(mode: str) -> dict[str, Wrapper]:
    wrappers: dict[str, Wrapper] = {"PyTorch eager": lambda function: function}
    if mode != "none":
        options = {"backend": "eager"} if mode == "trace-only" else {"mode": mode}
        wrappers[f"torch.compile ({mode})"] = partial(torch.compile, fullgraph=True, dynamic=False, **options)
    return wrappers


def _precisions(precision: str, allows_tf32: bool) -> str:
    if precision == "float32":
        return (
            f"dimc keeps float32's accuracy. PyTorch computes in float32, with TF32 {'on' if allows_tf32 else 'off'}."
        )
    return (
        f"dimc rounds the operands of products to {precision}, and keeps all else in float32. "
        f"PyTorch has its weights and activations in {precision}."
    )


def _warmed_up(work: Work, wrap: Wrapper, allows_tf32: bool, tolerance: float) -> RecordedCall:
    with _matmuls(allows_tf32):
        call = work.theirs(wrap)
        for _ in range(_WARM_UP_CALLS):
            call()
        answer = call()
    with _matmuls(allow_tf32=False):
        error = work.error_of(answer)
    if not error <= tolerance:
        raise dimc.DimcError(f"its result is off by {error:.1e}, and may be by {tolerance:g}")
    return call


def _gain(times: dict[str, float]) -> str:
    peers = [time for side, time in times.items() if side != "dimc"]
    return f"{min(peers) / times['dimc']:.2f}x" if peers else "-"


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
