"""`dimc run`."""

from pathlib import Path
from typing import Annotated

import typer

from dimc.cli import options
from dimc.cli.inputs import choose_function, read_inputs
from dimc.runtime.artifact import open_artifact, weights_path
from dimc.runtime.calls.result import with_lengths
from dimc.runtime.checking.array_files import write_npz
from dimc.runtime.distributed.mpi import launched_rank
from dimc.runtime.model import TIMEOUT, load
from dimc.support.files import require_distinct


def run_command(
    artifact: options.Artifact,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz file. By default, print.")] = None,
    function: options.Function = None,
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
    arrays = with_lengths(model[choose_function(artifact, [*model], function)](**given))
    # Every rank of a mesh has the results, and the first speaks for all. Without a mesh, each task is on its own.
    if launched_rank() and open_artifact(artifact).manifest.mesh:
        return
    if output:
        write_npz(output, arrays)
    else:
        for name, array in arrays.items():
            print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")
