"""Saving and restoring what a model has learnt: its parameters, its optimiser's state and its random state."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.numpy

from dimc.errors import DimcError, listing, suggest
from dimc.format.dtypes import Array, kind_of, numpy_dtype
from dimc.format.manifest import ParameterInfo
from dimc.runtime.calls.state import Stateful
from dimc.support.files import replacing


def _state_of(model: object) -> Stateful:
    state: Stateful | None = getattr(model, "_dimc_state", None)
    if state is None:
        raise DimcError(f"expected what dimc.load or dimc.interpret returns, not {type(model).__name__}")
    return state


def save_state(model: object, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file, which also serves as `weights`. If that fails, an older file at `path` stays whole."""
    contents = safetensors.numpy.save(_state_of(model).read())
    with replacing(path) as file:
        file.write(contents)


def restore_state(model: object, path: str | os.PathLike[str]) -> None:
    """Restore a model's state from a file of `save_state`. If it does not fit, nothing changes."""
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
        raise listing(f"the state {path} does not fit the model:", problems)
    mutable = [each for each in state.parameters if each.mutable]
    values = saved if all(each.name in saved for each in mutable) else state.read() | saved
    state.write({each.name: values[each.name].astype(numpy_dtype(each.dtype), copy=False) for each in mutable})


def _problem(info: ParameterInfo, saved: Mapping[str, Array], spare: set[str]) -> str | None:
    if info.name not in saved:
        # A model that draws no random numbers saves no random state, and one that skips no steps no count of them.
        is_optional = info.name.startswith("random:") or info.name.endswith(":invalid_steps")
        return None if is_optional else f"{info.name} is missing{suggest(info.name, spare)}"
    array = saved[info.name]
    dtype = numpy_dtype(info.dtype)
    if array.shape != tuple(info.shape) or kind_of(array.dtype) != kind_of(dtype):
        return f"{info.name} is {array.dtype}{list(array.shape)}, not {info.dtype}{list(info.shape)}"
    if not info.mutable and info.crc32 is None:
        return f"no function writes {info.name}, or any other parameter; compile with this file as the weights"
    if not info.mutable and zlib.crc32(array.astype(dtype).tobytes()) != info.crc32:
        return f"{info.name} differs, and no function writes it; compile with this file as the weights"
    return None
