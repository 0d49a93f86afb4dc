"""Lets a kernel read slices, splits and broadcasts of a tensor in place, through strides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.targets.lowering import Lowering
from dimc.targets.tensors import Tensor


@dataclass(frozen=True)
class View:
    """An element lies at `offset` plus its position along each dim times that dim's stride."""

    tensor: Tensor
    offset: int
    strides: Mapping[Dim, int]


def view_of(low: Lowering, value: Value, rows: Dim) -> View:
    """A view of a value whose dims, but for `rows`, are static."""
    match value.op:
        case ops.Rename(old, new) if new == rows or old.is_static():
            inner = view_of(low, value.operands[0], old if new == rows else rows)
            return View(inner.tensor, inner.offset, _replaced(inner.strides, old, {new: 1}))
        case ops.Slice(whole, part, start) if part != rows and whole.is_static():
            inner = view_of(low, value.operands[0], rows)
            offset = inner.offset + start * inner.strides[whole]
            return View(inner.tensor, offset, _replaced(inner.strides, whole, {part: 1}))
        case ops.Split(whole, parts) if rows not in parts:
            inner = view_of(low, value.operands[0], rows)
            return View(inner.tensor, inner.offset, _replaced(inner.strides, whole, _row_major(parts)))
        case ops.Broadcast(dims) if rows in value.operands[0].dims:
            inner = view_of(low, value.operands[0], rows)
            return View(inner.tensor, inner.offset, {dim: inner.strides.get(dim, 0) for dim in dims})
    dims = (rows, *(dim for dim in low[value].dims if dim != rows))
    return View(low.code.arrange(low[value], dims), 0, _row_major(dims))


def _row_major(dims: tuple[Dim, ...]) -> dict[Dim, int]:
    return {dim: math.prod(inner.size for inner in dims[axis + 1 :]) for axis, dim in enumerate(dims)}


def _replaced(strides: Mapping[Dim, int], old: Dim, factors: Mapping[Dim, int]) -> dict[Dim, int]:
    kept = {dim: stride for dim, stride in strides.items() if dim != old}
    return kept | {dim: factor * strides[old] for dim, factor in factors.items()}
