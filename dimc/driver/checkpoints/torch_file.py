"""Reads the files that PyTorch saved."""

import importlib
import pickle
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dimc.driver.checkpoints.weight_file import WeightFile
from dimc.errors import DimcError
from dimc.format.dtypes import numpy_dtype
from dimc.support.lazy_weights import LazyWeight

# The header before a member of a zip file ends with the lengths of the two fields that follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")


def read_torch(path: Path, device: str = "cpu") -> Mapping[str, Any]:
    """Load a state dict, or a checkpoint that holds one, as RETURNN's do."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise DimcError(
            f"{path} was saved by PyTorch; install torch to read it, or convert it to .safetensors"
        ) from None
    try:
        # An older PyTorch cannot be told of these, and still reads every checkpoint without them.
        with torch.serialization.safe_globals(_numpy_scalars()) if torch.__version__ >= (2, 6) else nullcontext():
            contents = torch.load(path, map_location=device, weights_only=True)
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


def open_torch(path: Path) -> Mapping[str, Any]:
    """Open a PyTorch file, with a lazy weight for each tensor if PyTorch tells where in its zip file they all lie."""
    file = WeightFile(path)
    records = dict(_records(path))

    def lazy(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: lazy(each) for key, each in value.items()}
        if not hasattr(value, "untyped_storage"):
            return value
        storage = value.untyped_storage()
        if records.get(getattr(storage, "_checkpoint_offset", -1)) != storage.nbytes() or value.is_neg():
            raise LookupError
        return _view(file, storage._checkpoint_offset, value)

    # An older PyTorch does not tell, and a sparse tensor or a file that was zipped anew has no such places.
    with suppress(DimcError, LookupError, RuntimeError, TypeError):
        contents: Mapping[str, Any] = lazy(read_torch(path, "meta"))
        return contents
    return read_torch(path)


def _records(path: Path) -> Iterator[tuple[int, int]]:
    """The start and size of each member whose bytes can be used as they lie."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        if any(archive.read(name) == b"big" for name in archive.namelist() if name.endswith("/byteorder")):
            return
        for member in (each for each in archive.infolist() if each.compress_type == zipfile.ZIP_STORED):
            file.seek(member.header_offset)
            lengths = _MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size).ljust(_MEMBER_HEADER.size))
            yield file.tell() + sum(lengths), member.file_size


def _view(file: WeightFile, start: int, tensor: Any) -> LazyWeight:
    """Make the lazy weight of a tensor. A tensor is a strided view of a storage, which others may share."""
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    shape = tuple(tensor.shape)
    start += tensor.storage_offset() * dtype.itemsize
    if tensor.is_contiguous():
        return file.weight(start, shape, dtype)
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return LazyWeight(shape, dtype, lambda: np.ndarray(shape, dtype, file.read(start, count, dtype), strides=strides))
