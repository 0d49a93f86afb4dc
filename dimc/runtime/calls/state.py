"""Access to the parameters of a loaded model."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array, numpy_dtype
from dimc.format.manifest import ParameterInfo
from dimc.format.mesh import shard_shape
from dimc.format.panels import from_panels


class Stateful(Protocol):
    """A loaded model whose parameters can be read and written."""

    @property
    def parameters(self) -> Sequence[ParameterInfo]: ...

    def read(self) -> dict[str, Array]:
        """Every parameter's value, between two calls."""

    def write(self, values: Mapping[str, Array]) -> None:
        """Set every mutable parameter, between two calls."""


def no_state() -> DimcError:
    return DimcError("no function of this model writes a parameter, so it has no state to save")


def unpacked(info: ParameterInfo, buffer: Array) -> Array:
    """A parameter's value, or a rank's shard of it, out of the buffer that holds it."""
    shape = shard_shape(info.shape, info.cuts)
    if not info.panels:
        return np.array(buffer[tuple(map(slice, shape))], numpy_dtype(info.dtype))
    return from_panels(buffer, info.panels, shape, info.dtype)
