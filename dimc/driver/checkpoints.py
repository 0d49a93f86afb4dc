"""Reads files of weights. Their contents tell the format, not their names."""

import importlib
import json
import pickle
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from dimc.driver.safetensors_file import open_safetensors
from dimc.errors import DimcError, listing
from dimc.format.dtypes import Array, numpy_dtype
from dimc.runtime.checking.array_files import read_npz
from dimc.support.lazy_weights import LazyWeight, Weight

# How torch.save began a file before it wrote zip archives: a pickle of its magic number.
_OLD_TORCH = b"\x80\x02\x8a\x0a"
# What is looked for in a folder, the best first. Saving a model as one file may leave its older shards beside it.
_PATTERNS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Where training checkpoints keep their state dict.
_STATE_KEYS = ("model", "state_dict", "model_state_dict")


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """A file, an index of several, or a folder that holds one of those."""
    return read_training_checkpoint(path)[0]


def read_training_checkpoint(path: Path) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The weights, and what a training checkpoint has beside them, such as its epoch."""
    contents = read_contents(path)
    inner = next((contents[key] for key in _STATE_KEYS if isinstance(contents.get(key), Mapping)), None)
    return (contents, {}) if inner is None else (inner, contents)


def read_contents(path: Path) -> Mapping[str, Any]:
    """All that the file holds, with any nested dicts as they are."""
    if path.is_dir():
        return read_contents(_file_in(path))
    try:
        with path.open("rb") as file:
            start = file.read(9)
            if start[5:] != b"\0\0\0{" and start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
                return _read_shards(path)
            start = start[:4]
            if start != b"PK\x03\x04":
                return _read_torch(path) if start == _OLD_TORCH else open_safetensors(path)
            if any(name.endswith("/data.pkl") for name in zipfile.ZipFile(file).namelist()):
                return _read_torch(path)
            return read_npz(path)
    except OSError as error:
        raise DimcError(f"cannot read the weights {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, zipfile.BadZipFile, ValueError, TypeError) as error:
        raise DimcError(f"cannot read the weights {path} as .safetensors, .npz or .pt: {error}") from None


def _file_in(folder: Path) -> Path:
    for pattern in _PATTERNS:
        # macOS leaves a file's attributes beside it, under its name with "._" in front.
        found = [path for path in folder.glob(pattern) if not path.name.startswith("._")]
        if len(found) > 1:
            raise DimcError(f"the folder {folder} holds {len(found)} {pattern[1:]} files; name the one to read")
        if found:
            return found[0]
    raise DimcError(f"the folder {folder} holds no .safetensors file and no pytorch_model.bin; name the file to read")


def _read_shards(index: Path) -> Mapping[str, Any]:
    """The index's "weight_map" gives the file of each tensor."""
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
        paths = {name: index.with_name(name) for name in files.values()}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DimcError(f'{index} is not an index with a "weight_map" of files beside it: {error!r}') from None
    if index in paths.values():
        raise DimcError(f"the index {index} lists itself")
    shards = {name: read_checkpoint(path) for name, path in paths.items()}
    if lost := [f"{name} is not in {file}" for name, file in files.items() if name not in shards[file]]:
        raise listing(f"the index {index} does not fit its files:", lost)
    return {name: shards[file][name] for name, file in files.items()}


def _read_torch(path: Path) -> Mapping[str, Any]:
    """A state dict, or a checkpoint that holds one, as RETURNN's do."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise DimcError(
            f"{path} was saved by PyTorch; install torch to read it, or convert it to .safetensors"
        ) from None
    try:
        # An older PyTorch cannot be told of these, and still reads every checkpoint without them.
        with torch.serialization.safe_globals(_numpy_scalars()) if torch.__version__ >= (2, 6) else nullcontext():
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise DimcError(
            f"{path} holds more than tensors, and loading it could run code; save its state dict alone"
        ) from None
    except (RuntimeError, EOFError) as error:
        raise DimcError(f"cannot read the weights {path}: {error}") from None
    if not isinstance(contents, Mapping):
        raise DimcError(f"{path} holds a {type(contents).__name__}, not a state dict")
    return contents


def _numpy_scalars() -> list[Any]:
    """What a pickled NumPy number refers to, such as a learning rate from np.linspace. It runs no code of the file."""
    make_scalar = np.float32(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"}
    return [make_scalar, (make_scalar, "numpy.core.multiarray.scalar"), np.dtype, *dtypes]  # NumPy 1 had that name.


def as_weight(value: Any) -> Weight:
    return value if isinstance(value, LazyWeight) else as_array(value)


def as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # PyTorch hands NumPy neither bfloat16 nor a tensor that has a gradient.
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return np.asarray(value.float()).astype(numpy_dtype("bfloat16"))
    return np.asarray(value)
