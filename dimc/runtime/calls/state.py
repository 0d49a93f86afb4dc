"""Access to the parameters of a loaded model."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from dimc.format.dtypes import Array, numpy_dtype
from dimc.format.manifest import ParameterInfo
from dimc.format.mesh import shard_shape


class Stateful(Protocol):
    @property
    def parameters(self) -> Sequence[ParameterInfo]: ...

    def read(self) -> dict[str, Array]:
        """Every parameter's value, between two calls."""

    def write(self, values: Mapping[str, Array]) -> None:
        """Set every mutable parameter, between two calls."""


def unpacked(info: ParameterInfo, buffer: Array) -> Array:
    """A parameter's value, or a rank's shard of it, out of the buffer that holds it."""
    shape = shard_shape(info.shape, info.cuts)
    if not info.panels:
        return np.array(buffer[tuple(map(slice, shape))], numpy_dtype(info.dtype))
    axes = [*info.panels.depth_axes, *(axis for axis in range(len(shape)) if axis not in info.panels.depth_axes)]
    matrix = buffer.swapaxes(0, 1).reshape(buffer.shape[1], -1)
    first = info.panels.first_column
    piece = matrix[:, first : first + int(np.prod(shape)) // len(matrix)]
    return np.array(piece.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes)), order="C")
