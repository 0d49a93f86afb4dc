"""Opens a .safetensors file as lazy weights, each of which is a place in it."""

import json
import math
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from dimc.errors import DimcError
from dimc.format.dtypes import Array, numpy_dtype
from dimc.support.lazy_weights import PIECE, LazyWeight

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


def open_safetensors(path: Path) -> dict[str, LazyWeight]:
    """The library checks the header. Its own tensors would come from a mapping, whose pages stay in memory."""
    file = _OpenFile(path)
    with safetensors.safe_open(path, "numpy"):
        length = int(file.read(0, 1, np.dtype("<u8"))[0])
        header = json.loads(file.read(8, length, np.dtype(np.uint8)).tobytes())
    header.pop("__metadata__", None)
    weights = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise DimcError(
                f"{name} in {path} is {entry['dtype']}, which dimc does not read; such weights come with scales, "
                "so take the model's 16-bit checkpoint, and --quantize=int8 to make it small"
            )
        start = 8 + length + entry["data_offsets"][0]
        weights[name] = file.weight(start, tuple(entry["shape"]), numpy_dtype(_DTYPES[entry["dtype"]]))
    return weights


class _OpenFile:
    """A file that stays open while any of its weights lives, and so may be removed or renamed meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._opened_as = self._version()
        self._lock = threading.Lock()

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def weight(self, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> LazyWeight:
        count = math.prod(shape)

        def scan() -> Iterator[Array]:
            for first in range(0, count, PIECE):
                yield self.read(start + first * dtype.itemsize, min(PIECE, count - first), dtype)

        return LazyWeight(shape, dtype, lambda: self.read(start, count, dtype).reshape(shape), scan)

    def read(self, start: int, count: int, dtype: np.dtype[Any]) -> Array:
        contents = np.empty(count * dtype.itemsize, np.uint8)
        try:
            with self._lock:
                self._file.seek(start)
                size = self._file.readinto(contents.data)
        except OSError as error:
            raise DimcError(f"cannot read the weights {self._path}: {error.strerror or error}") from None
        if size != contents.size or self._version() != self._opened_as:
            raise DimcError(f"the weights {self._path} have changed since the model was compiled; compile it again")
        return contents.view(dtype)
