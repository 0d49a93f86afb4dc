"""Ops that look elements up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.errors import DimcError
from dimc.ir.dims import Dim, show, unique
from dimc.ir.graph import Op, Roles, Whole
from dimc.ir.ops.rules import common_dtype, require_dense, require_with_lengths
from dimc.ir.types import Named, TensorType
from dimc.runtime.dtypes import Array

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


@dataclass(frozen=True)
class Gather(Op):
    """Reads the source at one index tensor for each of `axes`, clamped to the buffer. An empty buffer reads as 0.

    The result has the dims that source and indices share, then the indices' own, then the source's own.
    """

    axes: tuple[Dim, ...]
    # False where no valid index points into padding, which then needs no filling.
    masked: bool = True

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, *indices = operands
        if len(indices) != len(self.axes):
            raise DimcError(f"gather needs one index tensor for each of {show(self.axes)}")
        require_with_lengths(source, self.axes if self.masked else (), "gather")
        source.require(self.axes, "gather")
        common_dtype("gather's index", indices, ["int32"])
        index_dims, kept = unique(dim for index in indices for dim in index.dims), source.without(self.axes)
        return TensorType(unique([*(dim for dim in kept if dim in index_dims), *index_dims, *kept]), source.dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys(self.axes, Whole(0 if self.masked else None)), *({} for _ in self.axes)]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        source, *indices = operands
        shape = [run.width(dim) for dim in result.dims]
        if source.array.size == 0:
            return np.zeros(shape, source.array.dtype)
        positions = {dim: Named(np.arange(source.width(dim)), (dim,)) for dim in source.dims}
        positions.update(zip(self.axes, indices, strict=True))
        key = tuple(positions[dim].aligned(result.dims).clip(0, source.width(dim) - 1) for dim in source.dims)
        return np.broadcast_to(source.array[key], shape)


@dataclass(frozen=True)
class Search(Op):
    """For each value, how many elements of a sorted vector are at most that value."""

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        ordered, values = operands
        if len(ordered.dims) != 1:
            raise DimcError(f"search needs a vector to search in, not {ordered}")
        require_dense(ordered.dims, "search")
        return TensorType(values.dims, common_dtype("search", operands, ["int32"]))

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys(operands[0].dims, Whole()), {}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return np.asarray(np.searchsorted(operands[0].array, operands[1].array, side="right"))
