"""Saving and restoring what a model has learnt: its parameters, its optimiser's state and its random state."""

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.files import replacing
from dimc.runtime.dtypes import Array, kind_of, numpy_dtype
from dimc.runtime.manifest import ParameterInfo

_MOST_PROBLEMS_LISTED = 20


class Stateful(Protocol):
    @property
    def parameters(self) -> Sequence[ParameterInfo]: ...

    def read(self) -> dict[str, Array]:
        """Every parameter's value, between two calls."""

    def write(self, values: Mapping[str, Array]) -> None:
        """Set every mutable parameter, between two calls."""


def _state_of(model: object) -> Stateful:
    state: Stateful | None = getattr(model, "_dimc_state", None)
    if state is None:
        raise DimcError(f"expected what dimc.load or dimc.interpret returns, not {type(model).__name__}")
    return state


def save_state(model: object, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file, which also serves as `weights`. If that fails, an older file at `path` stays whole."""
    import safetensors.numpy  # Serving needs none of it.

    contents = safetensors.numpy.save(_state_of(model).read())
    with replacing(path) as file:
        file.write(contents)


def restore_state(model: object, path: str | os.PathLike[str]) -> None:
    """Go on from a file of `save_state`. If it does not fit, nothing changes."""
    import safetensors.numpy

    state = _state_of(model)
    try:
        Path(path).open("rb").close()
        saved = safetensors.numpy.load_file(path)
    except OSError as error:
        raise DimcError(f"cannot read the state {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise DimcError(f"cannot read the state {path} as .safetensors: {error}") from None
    spare = saved.keys() - {each.name for each in state.parameters}
    problems = [problem for each in state.parameters if (problem := _problem(each, saved, spare))]
    if problems:
        more = len(problems) - _MOST_PROBLEMS_LISTED
        listed = problems[:_MOST_PROBLEMS_LISTED] + [f"and {more} more"] * (more > 0)
        raise DimcError("\n  ".join([f"the state {path} does not fit the model:", *listed]))
    mutable = [each for each in state.parameters if each.mutable]
    values = saved if all(each.name in saved for each in mutable) else state.read() | saved
    state.write({each.name: values[each.name].astype(numpy_dtype(each.dtype), copy=False) for each in mutable})


def _problem(info: ParameterInfo, saved: Mapping[str, Array], spare: set[str]) -> str | None:
    if info.name not in saved:
        # A model that draws no random numbers saves no random state.
        return None if info.name.startswith("random:") else f"{info.name} is missing{suggest(info.name, spare)}"
    array, dtype = saved[info.name], numpy_dtype(info.dtype)
    if array.shape != tuple(info.shape) or kind_of(array.dtype) != kind_of(dtype):
        return f"{info.name} is {array.dtype}{list(array.shape)}, not {info.dtype}{list(info.shape)}"
    if not info.mutable and zlib.crc32(array.astype(dtype).tobytes()) != info.crc32:
        return f"{info.name} differs, and no function writes it; compile with this file as the weights"
    return None


def unpacked(info: ParameterInfo, buffer: Array) -> Array:
    """A parameter's value, out of the buffer that holds it."""
    if not info.panels:
        return np.array(buffer[tuple(map(slice, info.shape))], numpy_dtype(info.dtype))
    axes = [*info.panels.depth_axes, *(axis for axis in range(len(info.shape)) if axis not in info.panels.depth_axes)]
    matrix, first = buffer.swapaxes(0, 1).reshape(buffer.shape[1], -1), info.panels.first_column
    piece = matrix[:, first : first + int(np.prod(info.shape)) // len(matrix)]
    return np.array(piece.reshape([info.shape[axis] for axis in axes]).transpose(np.argsort(axes)), order="C")
