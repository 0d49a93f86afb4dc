"""Lets a kernel read slices, splits and broadcasts of a tensor in place, through strides.

Strides are symbolic. So a kernel needs only the dynamic extents from the host, and knows what divides a stride.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol, TypeVar

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.tensors import SsaTensor


@dataclass(frozen=True)
class Monomial:
    """A factor times the extents of some dynamic dims."""

    factor: int
    dims: tuple[DimExpr, ...]

    def __mul__(self, other: Extent) -> Extent:
        if isinstance(other, Monomial):
            return Monomial(self.factor * other.factor, self.dims + other.dims)
        return Monomial(self.factor * other, self.dims) if other else 0

    __rmul__ = __mul__


Extent = int | Monomial


def extent(dims: Iterable[DimExpr]) -> Extent:
    """The number of elements in a buffer with these dims."""
    count: Extent = 1
    for dim in dims:
        count = count * (max(dim.size, 1) if dim.is_static() else Monomial(1, (dim,)))
    return count


def _factor(size: Extent) -> int:
    return size.factor if isinstance(size, Monomial) else size


def divided(size: Extent, divisor: int) -> Extent:
    return Monomial(size.factor // divisor, size.dims) if isinstance(size, Monomial) else size // divisor


def row_major(dims: Sequence[DimExpr]) -> dict[DimExpr, Extent]:
    return {dim: extent(dims[axis + 1 :]) for axis, dim in enumerate(dims)}


@dataclass(frozen=True)
class View:
    """A strided view of a tensor.

    An element lies at the sum of the `offsets`, plus its position along each dim times that dim's stride.
    """

    tensor: SsaTensor
    strides: Mapping[DimExpr, Extent]
    offsets: tuple[Extent, ...] = ()
    is_aligned: bool = False

    @classmethod
    def whole(cls, tensor: SsaTensor) -> View:
        return cls(tensor, row_major(tensor.dims))

    def replaced(self, old: DimExpr, factors: Mapping[DimExpr, Extent], start: int = 0) -> View:
        kept = {dim: stride for dim, stride in self.strides.items() if dim != old}
        new = {dim: factor * self.strides[old] for dim, factor in factors.items()}
        offsets = (*self.offsets, start * self.strides[old]) if start else self.offsets
        return replace(self, strides=kept | new, offsets=offsets)

    def is_flat(self, dims: Sequence[DimExpr]) -> bool:
        """Whether one stride, the last dim's, goes through all positions of these dims in row-major order."""
        return all(self.strides[outer] == extent([inner]) * self.strides[inner] for outer, inner in pairwise(dims))

    def is_made_of(self, count: int) -> bool:
        """Whether the view reads whole runs along its contiguous dim, if the tensor is cut into runs of `count`."""
        steps = [extent([dim]) if stride == 1 else stride for dim, stride in self.strides.items() if dim.dimension != 1]
        return all(_factor(each) % count == 0 for each in (extent(self.tensor.dims), *steps, *self.offsets))

    def is_contiguous(self, dims: Sequence[DimExpr]) -> bool:
        """Whether the positions of these dims lie next to each other, in row-major order."""
        return all(self.strides[dim] == stride for dim, stride in row_major(dims).items() if dim.dimension != 1)


class LoweredValues(Protocol):
    def __getitem__(self, value: Value) -> SsaTensor: ...


LowT = TypeVar("LowT", bound=LoweredValues)


def _as_lowered(low: LoweredValues, value: Value) -> View:
    return View.whole(low[value])


def view_of(low: LowT, value: Value, origin: Callable[[LowT, Value], View] = _as_lowered) -> View:
    """Return a value as a view of the tensor that it lies in.

    `origin` gives the view of the first value on the way that is no view of another.
    """
    match value.op:
        case ops.Rename(old, new):
            return view_of(low, value.operands[0], origin).replaced(old, {new: 1})
        case ops.Slice(whole, part, start):
            return view_of(low, value.operands[0], origin).replaced(whole, {part: 1}, start)
        case ops.Split(whole, parts):
            return view_of(low, value.operands[0], origin).replaced(whole, row_major(parts))
        case ops.Merge(parts, whole) if parts and (inner := view_of(low, value.operands[0], origin)).is_flat(parts):
            kept = {dim: stride for dim, stride in inner.strides.items() if dim not in parts}
            return replace(inner, strides=kept | {whole: inner.strides[parts[-1]]})
        case ops.Broadcast(dims):
            inner = view_of(low, value.operands[0], origin)
            return replace(inner, strides={dim: inner.strides.get(dim, 0) for dim in dims})
    return origin(low, value)
