"""A file whose weights are read when they are asked for."""

import math
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.support.lazy_weights import PIECE, LazyWeight, along


class WeightFile:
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
        """Describe the tensor at this offset as a weight that can be read whole, in pieces or in slabs."""
        count = math.prod(shape)

        def scan() -> Iterator[Array]:
            for first in range(0, count, PIECE):
                yield self.read(start + first * dtype.itemsize, min(PIECE, count - first), dtype)

        def rows(at: slice) -> Array:
            first, stop, _ = at.indices(shape[0])
            row = math.prod(shape[1:])
            return self.read(start + first * row * dtype.itemsize, (stop - first) * row, dtype).reshape(-1, *shape[1:])

        def load_part(axis: int, at: slice) -> Array:
            if axis == 0:
                return rows(at)
            part = np.empty(np.broadcast_to(False, shape)[along(axis, at)].shape, dtype)
            step = max(PIECE * shape[0] // count, 1)
            for first in range(0, shape[0], step):
                part[first : first + step] = rows(slice(first, first + step))[along(axis, at)]
            return part

        return LazyWeight(shape, dtype, lambda: self.read(start, count, dtype).reshape(shape), scan, load_part)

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
