"""Puts off the rounding of a weight until its levels are asked for, and then rounds a few channels at a time."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dimc.format.dtypes import Array
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.support.host import own_cores
from dimc.support.lazy_weights import PIECE, LazyWeight, Weight, computed_together

Rounding = Callable[[Array, Sequence[int]], Sequence[Array]]

_MOST_THREADS = 8  # Each has a few float32 copies of its piece.


def rounded_lazily(
    rounding: Rounding, weight: Weight, depth: Sequence[DimExpr], results: Sequence[ops.ReadParameter]
) -> dict[str, LazyWeight]:
    """The values of `results`, which `rounding` gives in this order. The first has the weight's name and dims."""
    dims = results[0].dims
    axes = [*map(dims.index, depth)]
    channels = max((dim for dim in dims if dim not in depth), key=lambda dim: dim.size, default=None)
    one_channel = np.zeros([dim.size if dim in depth else 1 for dim in dims], np.float32)
    shapes = [tuple(dim.size for dim in each.dims) for each in results]
    dtypes = [each.dtype for each in rounding(one_channel, axes)]

    def compute() -> Sequence[Array]:
        whole = np.asarray(weight)
        if channels is None:
            return rounding(whole.astype(np.float32), axes)
        positions = [each.dims.index(channels) for each in results]
        outputs = [*map(_empty_by_channel, shapes, dtypes, positions)]
        step = max(PIECE * channels.size // math.prod(whole.shape), 1)

        def fill(start: int) -> None:
            keys = [(slice(None),) * position + (slice(start, start + step),) for position in positions]
            pieces = rounding(whole[keys[0]].astype(np.float32), axes)
            for output, key, piece in zip(outputs, keys, pieces, strict=True):
                output[key] = piece

        with ThreadPoolExecutor(min(len(own_cores()), _MOST_THREADS)) as threads:
            [*threads.map(fill, range(0, channels.size, step))]
        return outputs

    values = computed_together(compute, [*zip(shapes, dtypes, strict=True)])
    return {each.name: value for each, value in zip(results, values, strict=True)}


def _empty_by_channel(shape: Sequence[int], dtype: np.dtype[np.generic], axis: int) -> Array:
    """An array in which each place along `axis` is contiguous, as the packing of panels reads it."""
    return np.moveaxis(np.empty([shape[axis], *shape[:axis], *shape[axis + 1 :]], dtype), 0, axis)
