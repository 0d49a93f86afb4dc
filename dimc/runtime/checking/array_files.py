"""NumPy's files of arrays. Nothing is ever unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.support.files import replacing

_DAMAGE = (ValueError, TypeError, EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DimcError(f"cannot read {path}: {error.strerror or error}") from None
    except (*_DAMAGE, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise DimcError(f"cannot read {path} as {kind}: {error}") from None


def read_npy(path: Path) -> Array:
    with reading(path, "a .npy file"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_npz(path: Path) -> dict[str, Array]:
    arrays = {}
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    return arrays


def write_npz(path: Path, arrays: Mapping[str, Array], *, compress: bool = False) -> None:
    # Not np.savez, whose own keywords ("file") would be names that no output can have.
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED * compress) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                # The .npy format has no bfloat16.
                np.lib.format.write_array(member, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)
