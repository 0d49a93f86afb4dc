"""`dimc compile`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal

from dimc.errors import DimcError
from dimc.files import replacing, require_distinct

_SUFFIXES = {None: ".vmfb", "dim": ".dim.mlir", "stablehlo": ".stablehlo.mlir", "ptx": ".ptx"}


def compile_command(
    model: Annotated[Path, typer.Argument(help="A Python file with functions marked @dimc.export.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default MODEL.vmfb, in this folder.")
    ] = None,
    target: Annotated[str, typer.Option(help="cpu, cuda or vulkan.")] = "cpu",
    arch: Annotated[str | None, typer.Option(help="For example x86-64-v3, aarch64 or sm_89.")] = None,
    weights: Annotated[
        str | None, typer.Option(help="A .safetensors, .npz or .pt file, or what load_weights takes.")
    ] = None,
    emit: Annotated[str | None, typer.Option(help="Write a stage's text instead: dim, stablehlo or ptx.")] = None,
) -> None:
    """Compile every export of a model file into one artifact."""
    # Imported here, so that the other commands never load the compiler.
    from dimc.driver.compiler import Build
    from dimc.targets import find_target

    if emit not in _SUFFIXES:
        raise DimcError(f"--emit takes dim, stablehlo or ptx, not {emit!r}")
    output = output or Path(model.stem + _SUFFIXES[emit])
    require_distinct(output, [model, weights])
    found, console = find_target(target, arch), Console(stderr=True, markup=False, highlight=False)
    # The file is opened first, so that a bad path does not cost a whole compilation.
    with replacing(output) as file, console.status("starting") as status:
        build = Build.trace(model, found, weights, report=status.update)
        size = file.write(build.text(emit).encode() if emit else build.compiled.vmfb)
    if console.is_terminal:
        console.print(f"wrote {output} ({decimal(size)})")
