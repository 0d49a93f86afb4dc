"""Reads files of weights. Their contents tell the format, not their names."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from dimc.driver.checkpoints.npz_file import open_npz
from dimc.driver.checkpoints.safetensors_file import open_safetensors
from dimc.driver.checkpoints.torch_file import open_torch, read_torch
from dimc.errors import DimcError, listing
from dimc.format.dtypes import Array, numpy_dtype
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
    """Open the weights of a file, an index of several, or a folder that holds one of those."""
    return read_training_checkpoint(path, is_lazy=True)[0]


def read_training_checkpoint(path: Path, *, is_lazy: bool = False) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The weights, and what a training checkpoint has beside them, such as its epoch."""
    contents = read_contents(path, is_lazy=is_lazy)
    inner = next((contents[key] for key in _STATE_KEYS if isinstance(contents.get(key), Mapping)), None)
    return (contents, {}) if inner is None else (inner, contents)


def read_contents(path: Path, *, is_lazy: bool = False) -> Mapping[str, Any]:
    """Read all that the file holds, with any nested dicts. Unless `is_lazy`, PyTorch's tensors are not converted."""
    if path.is_dir():
        return read_contents(_file_in(path), is_lazy=is_lazy)
    try:
        with path.open("rb") as file:
            start = file.read(9)
            if start[5:] != b"\0\0\0{" and start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
                return _read_shards(path, is_lazy)
            start = start[:4]
            if start != b"PK\x03\x04":
                return read_torch(path) if start == _OLD_TORCH else open_safetensors(path)
            if any(name.endswith("/data.pkl") for name in zipfile.ZipFile(file).namelist()):
                return open_torch(path) if is_lazy else read_torch(path)
            return open_npz(path)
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


def _read_shards(index: Path, is_lazy: bool) -> Mapping[str, Any]:
    """Open all files of an index. The index's "weight_map" gives the file of each tensor."""
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
        paths = {name: index.with_name(name) for name in files.values()}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DimcError(f'{index} is not an index with a "weight_map" of files beside it: {error!r}') from None
    if index in paths.values():
        raise DimcError(f"the index {index} lists itself")
    shards = {name: read_training_checkpoint(path, is_lazy=is_lazy)[0] for name, path in paths.items()}
    if lost := [f"{name} is not in {file}" for name, file in files.items() if name not in shards[file]]:
        raise listing(f"the index {index} does not fit its files:", lost)
    return {name: shards[file][name] for name, file in files.items()}


def as_weight(value: Any) -> Weight:
    return value if isinstance(value, LazyWeight) else as_array(value)


def as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # PyTorch hands NumPy neither bfloat16 nor a tensor that has a gradient.
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return np.asarray(value.float()).astype(numpy_dtype("bfloat16"))
    return np.asarray(value)
