"""Opens a .safetensors file as lazy weights, each of which is a place in it."""

import json
from pathlib import Path

import numpy as np
import safetensors

from dimc.driver.checkpoints.weight_file import WeightFile
from dimc.errors import DimcError
from dimc.format.dtypes import numpy_dtype
from dimc.support.lazy_weights import LazyWeight

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


def open_safetensors(path: Path) -> dict[str, LazyWeight]:
    """Open a safetensors file as lazy weights.

    The library checks the header. Its own tensors would come from a mapping, whose pages stay in memory.
    """
    file = WeightFile(path)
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
