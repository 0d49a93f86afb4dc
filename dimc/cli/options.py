"""The arguments and options that several commands take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from dimc.errors import DimcError

Model = Annotated[
    Path,
    typer.Argument(
        help="A Python file with functions marked @dimc.export, a .pt2 file, hf:ORG/NAME, or a checkpoint's folder."
    ),
]
Framework = Annotated[str | None, typer.Option("--from", help="returnn, if the file is a RETURNN config.")]
Target = Annotated[str, typer.Option(help="cpu, cuda, vulkan or xla.")]
Arch = Annotated[str | None, typer.Option(help="For example x86-64-v3, aarch64 or sm_89.")]
Weights = Annotated[str | None, typer.Option(help="A .safetensors, .npz or .pt file, or what load_weights takes.")]
Precision = Annotated[
    str, typer.Option(help="float32, bfloat16 or float16: the operands of contractions and attention.")
]
Quantize = Annotated[
    str | None, typer.Option(help="int8 (weights alone), w8a8 (their inputs too), int4 or fp8 (weights and inputs).")
]
Mesh = Annotated[str | None, typer.Option(help="The ranks to split the model over, such as rows:2,cols:4.")]
Layout = Annotated[str | None, typer.Option(help="Which dims to split, such as batch:rows,hidden:cols; or auto.")]
Sizes = Annotated[list[str] | None, typer.Option("--size", help="DIM=N: a size to reckon with, such as batch=32.")]
MemoryLimit = Annotated[str | None, typer.Option(help="For --layout=auto, the most that a rank may use, such as 8GB.")]

Artifact = Annotated[Path, typer.Argument(help="A .vmfb or .xla file that dimc built.")]
Function = Annotated[str | None, typer.Option(help="Needed if the artifact has several.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", help="NAME=FILE, NAME=JSON such as time=[9,5], or a FILE of inputs by name."),
]
Device = Annotated[str | None, typer.Option(help="For example cuda:1.")]
Threads = Annotated[int | None, typer.Option(help="CPU workers; by default one for each core.")]
Archive = Annotated[Path | None, typer.Option(help="The .irpa file, if it does not lie beside the artifact.")]
Timeout = Annotated[float, typer.Option(help="On a mesh, the seconds that a rank waits for another.")]


def parse_sizes(texts: Sequence[str] | None) -> dict[str, int]:
    sizes = {}
    for text in texts or ():
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal():
            raise DimcError(f"--size takes DIM=N, such as batch=32, not {text!r}")
        sizes[name] = int(size)
    return sizes
