"""Reads a call from the command line. A file's contents tell its format, not its name."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dimc.errors import DimcError, suggest
from dimc.format.manifest import Signature, main_function
from dimc.runtime.checking.array_files import read_npy, read_npz, reading


def choose_function(artifact: Path, signatures: Sequence[Signature], given: str | None) -> str:
    names = [each.name for each in signatures]
    if given is None and not (given := main_function(signatures)):
        raise DimcError(f"{artifact} has several functions; choose one of {', '.join(names)} with --function")
    if given not in names:
        raise DimcError(f"{artifact} has no function {given!r}{suggest(str(given), names)}; it has {', '.join(names)}")
    return given


def read_inputs(texts: Sequence[str]) -> dict[str, Any]:
    """Read a call's inputs. Each text is NAME=JSON, NAME=FILE, or a FILE that holds inputs by name."""
    given: dict[str, Any] = {}
    for text in texts:
        name, _, source = text.partition("=")
        found = {name: _value(name, source)} if source and not _is_file(text) else _read(Path(text))
        if not isinstance(found, Mapping):
            raise DimcError(f"{text} holds one value without a name: --input takes NAME=FILE")
        for twice in given.keys() & found.keys():
            raise DimcError(f"the input {twice} is given twice")
        given |= found
    return given


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except OSError:  # Too long for a name.
        return False


def _value(name: str, source: str) -> Any:
    if source.lstrip().startswith("[") and not _is_file(source):
        with reading(Path(f"the value of {name}"), "JSON"):
            return json.loads(source)
    try:
        return json.loads(source)
    except (ValueError, RecursionError):
        found = _read(Path(source))
    if not isinstance(found, Mapping):
        return found
    if name not in found and len(found) != 1:
        raise DimcError(f"{source} has no {name!r}; it holds {', '.join(found) or 'nothing'}")
    return found[name if name in found else next(iter(found))]


def _read(path: Path) -> Any:
    with reading(path, "a file"), path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"\x93NUMPY"):
        return read_npy(path)
    if start.startswith(b"PK"):  # A zip file.
        return read_npz(path)
    if start[5:] == b"\0\0\0{":  # The end of a 64-bit length, and the start of a JSON header.
        return _read_safetensors(path)
    with reading(path, ".npy, .npz, safetensors or JSON"):
        return json.loads(path.read_bytes())  # Given bytes, it also reads UTF-16 and a BOM.


def _read_safetensors(path: Path) -> Mapping[str, Any]:
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise DimcError(f"cannot read {path} as safetensors: {error}") from None
