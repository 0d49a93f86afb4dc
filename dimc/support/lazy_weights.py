"""Weights that are read or computed only when their values are asked for, so that a build holds few at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from dimc.format.dtypes import Array

PIECE = 2**20  # The elements that are worked on at a time.


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """A shape and a dtype, whose values `np.asarray` loads anew each time.

    `scan` gives the same values in small pieces and in any order, without loading them all. `load_part` loads only
    a range along one axis.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    scan: Callable[[], Iterator[Array]] | None = None
    load_part: Callable[[int, slice], Array] | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.load(), dtype, copy=copy)

    @property
    def T(self) -> "LazyWeight":
        return self.transpose(range(len(self.shape))[::-1])

    def transpose(self, axes: Sequence[int]) -> "LazyWeight":
        part = self.load_part
        turned = (lambda axis, at: part(axes[axis], at).transpose(axes)) if part else None
        shape = tuple(self.shape[axis] for axis in axes)
        return LazyWeight(shape, self.dtype, lambda: self.load().transpose(axes), self.scan, turned)


Weight = Array | LazyWeight


def viewed(weight: Weight, view: Callable[[Array], Array]) -> LazyWeight:
    """Return a lazy weight that is `view` of this one. That function may only index or transpose."""
    shape = view(np.broadcast_to(False, weight.shape)).shape
    return LazyWeight(shape, weight.dtype, lambda: view(np.asarray(weight)))


def stacked(weights: Sequence[Weight]) -> LazyWeight:
    """Join weights of one shape and dtype along a new first axis."""
    shape = (len(weights), *weights[0].shape)

    def load_part(axis: int, at: slice) -> Array:
        part = np.empty(np.broadcast_to(False, shape)[along(axis, at)].shape, weights[0].dtype)
        for target, weight in zip(part, weights if axis else weights[at], strict=True):
            target[:] = _part(weight, axis - 1, at) if axis else weight
        return part

    def scan() -> Iterator[Array]:
        return chain.from_iterable(map(_scanned, weights))

    return LazyWeight(shape, weights[0].dtype, partial(load_part, 0, slice(None)), scan, load_part)


def unstacked(weight: Weight) -> list[LazyWeight]:
    """Cut a weight along its first axis, which the parts lack."""

    def load(position: int) -> Array:
        return _part(weight, 0, slice(position, position + 1)).squeeze(0)

    return [LazyWeight(weight.shape[1:], weight.dtype, partial(load, at)) for at in range(weight.shape[0])]


def _part(weight: Weight, axis: int, at: slice) -> Array:
    if isinstance(weight, LazyWeight) and weight.load_part:
        return weight.load_part(axis, at)
    return np.asarray(weight)[along(axis, at)]


def converted(weight: Weight, dtype: np.dtype[Any]) -> LazyWeight:
    """Give the weight another dtype."""
    return LazyWeight(
        weight.shape,
        dtype,
        lambda: np.asarray(weight).astype(dtype),
        lambda: (piece.astype(dtype) for piece in _scanned(weight)),
    )


def computed_together(
    compute: Callable[[], Sequence[Array]], types: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]
) -> list[LazyWeight]:
    """Make a weight of each result. Loading one computes them all, and each other is kept until it is loaded."""
    waiting: dict[int, Array] = {}

    def load(position: int) -> Array:
        if position not in waiting:
            waiting.update(enumerate(compute()))
        return waiting.pop(position)

    return [LazyWeight(shape, dtype, partial(load, position)) for position, (shape, dtype) in enumerate(types)]


def along(axis: int, at: slice) -> tuple[slice, ...]:
    """The index of a range along one axis."""
    return (slice(None),) * axis + (at,)


def slabs(weight: Weight, axis: int, step: int) -> Iterator[tuple[int, Array]]:
    """Load a weight in ranges of `step` along an axis, or at once if it cannot be. Each comes with its start."""
    if isinstance(weight, LazyWeight) and weight.load_part:
        for start in range(0, weight.shape[axis], step):
            yield start, weight.load_part(axis, slice(start, start + step))
    else:
        yield 0, np.asarray(weight)


def find(weight: Weight, test: Callable[[Array], Array]) -> Any:
    """Return an element that passes an elementwise test, or else None."""
    for piece in _scanned(weight):
        with np.errstate(over="ignore", invalid="ignore"):
            passes = test(piece)
        if passes.any():
            return piece[passes][0]
    return None


def is_finite(weight: Weight) -> bool:
    return find(weight, lambda piece: ~np.isfinite(piece)) is None


def is_zero(weight: Weight) -> bool:
    """Whether all of its bits are 0, which those of -0.0 are not."""
    return not any(np.ascontiguousarray(piece).view(np.uint8).any() for piece in _scanned(weight))


def are_equal(first: Weight, second: Weight) -> bool:
    """Whether two weights have the same shape and values. NaN equals NaN."""
    if first is second or first.shape != second.shape:
        return first is second
    pairs = zip(row_major_pieces(np.asarray(first)), row_major_pieces(np.asarray(second)), strict=True)
    return all(np.array_equal(left, right, equal_nan=True) for left, right in pairs)


def row_major_pieces(array: Array) -> Iterator[Array]:
    """Cut an array into views of at most `PIECE` elements, which follow one another in row-major order."""
    if array.size <= PIECE:
        yield array
    elif rows := PIECE // math.prod(array.shape[1:]):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from row_major_pieces(row)


def _scanned(weight: Weight) -> Iterator[Array]:
    if isinstance(weight, LazyWeight) and weight.scan:
        return weight.scan()
    array = np.atleast_1d(np.asarray(weight))
    return row_major_pieces(array.T if array.flags.f_contiguous else array)
