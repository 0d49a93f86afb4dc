"""`dimc check`: compares a compiled model with a reference."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from dimc.cli import options
from dimc.cli.signals import unwinding_on_sigterm
from dimc.errors import DimcError
from dimc.format.manifest import public_functions
from dimc.runtime.checking.bundle import ARTIFACT, RecordedCall, replay, verify
from dimc.runtime.checking.distance import distances
from dimc.runtime.checking.samples import check_sizes, samples
from dimc.runtime.devices.discovery import NoDeviceError
from dimc.runtime.model import load
from dimc.support.extras import require_compiler
from dimc.support.files import scratch_folder


def check_command(
    model: Annotated[Path, typer.Argument(help="A model file, a checkpoint, or a folder that --record wrote.")],
    record: Annotated[Path | None, typer.Option(help="Also save the artifact and the calls in this folder.")] = None,
    framework: options.Framework = None,
    target: options.Target = "cpu",
    arch: options.Arch = None,
    weights: options.Weights = None,
    quantize: options.Quantize = None,
    precision: options.Precision = "float32",
    mesh: options.Mesh = None,
    layout: options.Layout = None,
    size: options.Sizes = None,
    cases: Annotated[int, typer.Option(min=1, help="How many calls of each function.")] = 8,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    tolerance: Annotated[float | None, typer.Option(min=0, help="For floats; by default 2e-4 in float32.")] = None,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Compare a compiled model with the NumPy backend on random inputs, or replay such a comparison.

    A .pt2 file's rows are also compared with PyTorch, unless --weights or --quantize change its weights.
    With --precision or --quantize, it also says how far the results are from those in float32.
    """
    if model.is_dir() and not (model / "config.json").exists():
        if record:
            raise DimcError(f"--record takes a model file, and {model} is a folder")
        return replay(model, tolerance, device=device, threads=threads)
    require_compiler("checking a model")
    from dimc.driver.compiler import Artifact, trace_build
    from dimc.driver.interpreter import evaluate, interpret
    from dimc.driver.layouts import LayoutRequest
    from dimc.driver.source import is_of_pytorch, written_for
    from dimc.passes.quantize import FORMATS
    from dimc.targets import find_target

    sizes = options.parse_sizes(size)
    if record:
        _require_writable(record)
    request = LayoutRequest.parse(mesh, layout, sizes, None)
    source = written_for(framework, model, weights)
    build = trace_build(source, find_target(target, arch), weights, lambda _: None, request, precision=precision)
    signatures = public_functions(build.signatures)
    check_sizes(signatures, sizes)
    quantized = build.quantized(quantize)
    with unwinding_on_sigterm():
        artifact = Artifact(quantized)
    if quantize:
        reference = evaluate(quantized.program, quantized.signatures, quantized.weights)
    else:
        reference = interpret(source, weights=build.weights, precision=precision)
    operand_type = (quantize and FORMATS[quantize].input_type) or precision
    calls = [
        RecordedCall.made(reference, signature.name, inputs, operand_type)
        for signature in signatures
        for inputs in itertools.islice(samples(signature, sizes, seed), cases)
    ]
    _require_answers(calls)
    with scratch_folder() as scratch:
        folder = _emptied(record) if record else scratch
        artifact.save(folder / ARTIFACT)
        if record:
            for number, call in enumerate(calls):
                call.save(folder, number)
        try:
            compiled = load(folder / ARTIFACT, device=device, threads=threads)
        except NoDeviceError as error:
            if not record:
                raise DimcError(f"{error}\nWith --record DIR, dimc check DIR can run it on another machine") from None
            return warnings.warn(f"recorded, but not run here: {error}\nRun dimc check {record} there", stacklevel=1)
    answered = verify(compiled, calls, tolerance)
    if is_of_pytorch(source) and not quantize and not weights:
        from dimc.cli.check_pytorch import compare_rows

        compare_rows(model, compiled.forward, signatures[0], [call.inputs for call in calls], precision, tolerance)
    if quantize or precision != "float32":
        exact = interpret(source, weights=build.weights)
        print("from float32:", *distances(answered, [call.repeated(exact) for call in calls]), sep="\n  ")
    return None


def _require_writable(bundle: Path) -> None:
    """Refuse to record over anything but an earlier bundle or an empty folder."""
    if bundle.exists() and not any(bundle.glob("call-*.npz")) and (bundle.is_file() or any(bundle.iterdir())):
        raise DimcError(f"{bundle} exists and is not a bundle; name a new or an empty folder")


def _require_answers(calls: Sequence[RecordedCall]) -> None:
    for function, group in itertools.groupby(calls, lambda call: call.function):
        answers = [call.answer for call in group]
        if all(isinstance(answer, str) for answer in answers):
            raise DimcError(f"{function} refuses every random input, so nothing was checked; try --size: {answers[0]}")


def _emptied(bundle: Path) -> Path:
    try:
        bundle.mkdir(parents=True, exist_ok=True)
        for call in bundle.glob("call-*.npz"):
            call.unlink()
    except OSError as error:
        raise DimcError(f"cannot write {bundle}: {error.strerror}") from None
    return bundle
