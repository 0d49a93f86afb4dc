"""Weights that follow from their names, so that a bundle need not carry them."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import iree.runtime as rt
import numpy as np

from benchmarks.gpu.contents import Built
from dimc.format.dtypes import numpy_dtype
from dimc.runtime.artifact import open_artifact, weights_path
from dimc.runtime.calls.state import unpacked

END = 2  # The token at which the decoder stops.
_TABLES = ("word", "position", "segment", "embed_tokens")


def seeded(name: str, shape: Sequence[int], precision: str) -> np.ndarray:
    """Uniform values, scaled so that each layer matters to the result.

    They are float32, but exact in `precision`, so it makes no difference which of them a build rounds.
    """
    # NumPy keeps the stream of a bit generator from version to version, but not those of its distributions.
    count = math.prod(shape)
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(count // 2 + 1).view(np.int32)[:count]
    module, _, kind = name.rpartition(".")
    is_matrix = kind == "weight" and module not in _TABLES
    deviation = 1 / math.sqrt(shape[0]) if is_matrix else 0.05
    values = bits.astype(np.float32).reshape(shape)
    values *= np.float32(deviation * math.sqrt(3) / 2**31)
    if kind == "scale":
        values += 1
    if module == "embed_tokens":
        values[END] = 0  # It is then never the likeliest token, and every row takes all its steps.
    return values.astype(numpy_dtype(precision), copy=False).astype(np.float32, copy=False)


def weights_of(artifact: Path, precision: str) -> dict[str, np.ndarray]:
    return {info.name: seeded(info.name, info.shape, precision) for info in open_artifact(artifact).manifest.parameters}


def write_weights(artifact: Path, built: Built) -> None:
    """Write the `.irpa` that the compiler wrote for this artifact, whose checksum vouches for the result."""
    manifest = open_artifact(artifact).manifest
    index = rt.ParameterIndex()
    for name, first in manifest.buffers().items():
        buffer = np.zeros(math.prod(built.buffers[name]), numpy_dtype(first.dtype))
        places = np.arange(buffer.size, dtype=np.int32).reshape(built.buffers[name])
        for info in (each for each in manifest.parameters if each.buffer == name):
            # The runtime reads a parameter out of any layout, so it can also tell where each element goes.
            buffer[unpacked(replace(info, dtype="int32"), places)] = seeded(info.name, info.shape, built.precision)
        index.add_buffer(name, buffer.view(np.uint8))
    index.create_archive_file(str(weights_path(artifact)))
