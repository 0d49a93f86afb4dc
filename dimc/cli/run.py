"""`dimc run`."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from dimc.cli import options
from dimc.errors import DimcError
from dimc.files import replacing, require_distinct
from dimc.runtime.dtypes import Array
from dimc.runtime.model import TIMEOUT, load
from dimc.runtime.mpi import launched_rank
from dimc.runtime.result import with_lengths


def run_command(
    artifact: options.Artifact,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", help="NAME=FILE.npy, or NAME=JSON such as time=[9,5]. A ragged dim's lengths go by its name."
        ),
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
        require_distinct(output, [artifact])
    given: dict[str, Any] = {}
    for text in inputs or ():
        name, _, source = text.partition("=")
        if not source or name in given:
            raise DimcError(f"--input takes NAME=FILE.npy, once for each name; it got {text!r}")
        given[name] = _read(source)
    model = load(artifact, device=device, threads=threads, weights=weights, timeout=timeout)
    names = list(model)
    if function is None and len(names) > 1:
        raise DimcError(f"{artifact} has several functions; choose one of {', '.join(names)} with --function")
    arrays = with_lengths(model[function or names[0]](**given))
    if launched_rank():  # Every rank has the results, and the first speaks for all.
        return
    if output:
        _write(output, arrays)
    else:
        for name, array in arrays.items():
            print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")


def _read(source: str) -> Any:
    try:
        return json.loads(source)
    except ValueError:
        pass
    try:
        with Path(source).open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise DimcError(f"cannot read {source}: {error.strerror}") from None
    except (ValueError, MemoryError) as error:
        raise DimcError(f"cannot read {source} as a .npy file: {error}") from None


def _write(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not np.savez, whose own keywords ("file") would be names that no output can have.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The .npy format has no bfloat16.
                np.lib.format.write_array(member, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)
