"""`dimc compile`: builds an artifact."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.filesize import decimal

from dimc.cli import options
from dimc.cli.signals import unwinding_on_sigterm
from dimc.cli.tables import print_table, short_location
from dimc.errors import DimcError
from dimc.support.extras import require_compiler
from dimc.support.files import require_distinct

if TYPE_CHECKING:
    from dimc.driver.build import Build

_SUFFIXES = {None: ".vmfb", "dim": ".dim.mlir", "iree": ".iree.mlir", "stablehlo": ".stablehlo.mlir", "ptx": ".ptx"}
_SUFFIXES["sm_90a"] = ".sm_90a.ptx"
# The passes make many small objects that live on, which Python would keep searching for cycles.
_OBJECTS_PER_COLLECTION = 200_000


@unwinding_on_sigterm()
def compile_command(
    model: options.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default MODEL.vmfb or MODEL.xla, in this folder.")
    ] = None,
    framework: options.Framework = None,
    target: options.Target = "cpu",
    arch: options.Arch = None,
    weights: options.Weights = None,
    external_weights: Annotated[
        bool, typer.Option("--external-weights", help="Write the weights to an .irpa file beside the artifact.")
    ] = False,
    quantize: options.Quantize = None,
    precision: options.Precision = "float32",
    mesh: options.Mesh = None,
    layout: options.Layout = None,
    size: options.Sizes = None,
    memory_limit: options.MemoryLimit = None,
    explain: Annotated[bool, typer.Option("--explain", help="Say what was fused and packed, and why not.")] = False,
    emit: Annotated[
        str | None,
        typer.Option(help="Write a stage's text instead: dim, iree, stablehlo (pure for xla), ptx or sm_90a."),
    ] = None,
    cache: Annotated[bool, typer.Option(help="Reuse what IREE has compiled before, and keep this build.")] = True,
) -> None:
    """Compile every export of a model file, or a Hugging Face checkpoint, into one artifact."""
    require_compiler("dimc compile")
    # Imported here, so that the other commands never load the compiler.
    from dimc.driver.compiler import trace_build
    from dimc.driver.layouts import LayoutRequest
    from dimc.driver.packaging import new_files
    from dimc.driver.source import written_for
    from dimc.models import hub
    from dimc.targets import find_target

    if emit not in _SUFFIXES:
        raise DimcError(f"--emit takes dim, iree, stablehlo, ptx or sm_90a, not {emit!r}")
    stem = hub.short_name(model) if hub.is_checkpoint(model) else model.stem
    output = output or Path(stem + (".xla" if target == "xla" and not emit else _SUFFIXES[emit]))
    require_distinct(output, [model, weights])
    found = find_target(target, arch)
    console = Console(stderr=True, markup=False, highlight=False)
    request = LayoutRequest.parse(mesh, layout, options.parse_sizes(size), memory_limit)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # The files are opened first, so that a bad path does not cost a whole compilation.
    with new_files(output, external_weights and not emit) as files:
        with console.status("starting") as status:
            source = written_for(framework, model, weights)
            build = trace_build(source, found, weights, status.update, request, external_weights, precision)
            build = replace(build, use_cache=cache).quantized(quantize)
            if emit:
                files[0].write(build.text(emit).encode())
            else:
                build.compile()
        if not emit:  # This shows a progress bar of its own.
            build.write(*files)
    if console.is_terminal:
        console.print(f"wrote {output} ({decimal(output.stat().st_size)})")
    if explain and target == "xla":
        print("dimc fuses and packs nothing for xla, which does its own fusion on padded tensors")
    elif explain:
        _explain(build)


def _explain(build: "Build") -> None:
    from dimc.passes.explain import explain

    for name, remarks in explain(build.sharded.program, build.target.kernels, build.quantization).items():
        print(name if remarks else f"{name} has no contraction and no normalisation")
        rows = [[short_location(each.location), str(times), each.packing, each.what] for each, times in remarks.items()]
        if rows:
            print_table(["line", ">times", "rows", "op"], rows)
