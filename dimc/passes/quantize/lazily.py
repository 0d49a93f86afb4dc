"""Puts off the quantization of a weight until its levels are asked for, and then quantizes a few channels at a time."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from dimc.format.dtypes import Array
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.support.host import own_cores
from dimc.support.lazy_weights import PIECE, LazyWeight, Weight, along, computed_together, slabs

Quantizer = Callable[[Array, Sequence[int]], Sequence[Array]]

_MOST_THREADS = 8  # Each has a few float32 copies of its piece.
_SLABS = 8  # A large weight is loaded in this many parts, so that it and its levels take no more memory than it alone.


def quantized_lazily(
    quantizer: Quantizer, weight: Weight, depth: Sequence[DimExpr], results: Sequence[ops.ReadParameter]
) -> dict[str, LazyWeight]:
    """The values of `results`, which `quantizer` gives in this order. The first has the weight's name and dims."""
    dims = results[0].dims
    axes = [*map(dims.index, depth)]
    channels = max((dim for dim in dims if dim not in depth), key=lambda dim: dim.size, default=None)
    one_channel = np.zeros([dim.size if dim in depth else 1 for dim in dims], np.float32)
    shapes = [tuple(dim.size for dim in each.dims) for each in results]
    dtypes = [each.dtype for each in quantizer(one_channel, axes)]

    def compute() -> Sequence[Array]:
        if channels is None:
            return quantizer(np.asarray(weight, np.float32), axes)
        positions = [each.dims.index(channels) for each in results]
        outputs = [*map(_empty_by_channel, shapes, dtypes, positions)]
        step = max(PIECE * channels.size // math.prod(weight.shape), 1)

        def fill(first: int, slab: Array, start: int) -> None:
            pieces = quantizer(slab[along(positions[0], slice(start, start + step))].astype(np.float32), axes)
            for output, position, piece in zip(outputs, positions, pieces, strict=True):
                output[along(position, slice(first + start, first + start + step))] = piece

        pieces_in_slab = max(channels.size // (step * _SLABS), _MOST_THREADS)
        with ThreadPoolExecutor(min(len(own_cores()), _MOST_THREADS)) as threads:
            for first, slab in slabs(weight, positions[0], step * pieces_in_slab):
                [*threads.map(partial(fill, first, slab), range(0, slab.shape[positions[0]], step))]
        return outputs

    values = computed_together(compute, [*zip(shapes, dtypes, strict=True)])
    return {each.name: value for each, value in zip(results, values, strict=True)}


def _empty_by_channel(shape: Sequence[int], dtype: np.dtype[np.generic], axis: int) -> Array:
    """An array in which each place along `axis` is contiguous, as the packing of panels reads it."""
    return np.moveaxis(np.empty([shape[axis], *shape[:axis], *shape[axis + 1 :]], dtype), 0, axis)
