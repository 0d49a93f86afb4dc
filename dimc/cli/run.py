"""`dimc run`."""

from pathlib import Path
from typing import Annotated

import typer

from dimc.cli import options
from dimc.cli.inputs import read_inputs
from dimc.errors import DimcError
from dimc.files import require_distinct
from dimc.runtime.arrays import write_npz
from dimc.runtime.artifact import weights_path
from dimc.runtime.model import TIMEOUT, load
from dimc.runtime.mpi import launched_rank
from dimc.runtime.result import with_lengths


def run_command(
    artifact: options.Artifact,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", help="NAME=FILE, NAME=JSON such as time=[9,5], or a FILE of inputs by name."),
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz file. By default, print.")] = None,
    function: Annotated[str | None, typer.Option(help="Needed if the artifact has several.")] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    weights: options.Archive = None,
    timeout: options.Timeout = TIMEOUT,
) -> None:
    """Call a function of an artifact once."""
    if output:
        require_distinct(
            output,
            [artifact, weights or weights_path(artifact), *(text.partition("=")[2] or text for text in inputs or ())],
        )
    given = read_inputs(inputs or ())
    model = load(artifact, device=device, threads=threads, weights=weights, timeout=timeout)
    names = list(model)
    if function is None and len(names) > 1:
        raise DimcError(f"{artifact} has several functions; choose one of {', '.join(names)} with --function")
    arrays = with_lengths(model[function or names[0]](**given))
    if launched_rank():  # Every rank has the results, and the first speaks for all.
        return
    if output:
        write_npz(output, arrays)
    else:
        for name, array in arrays.items():
            print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")
