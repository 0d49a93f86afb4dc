"""Ops that read or write elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import DTYPES, Array
from dimc.ir.dims import DimExpr, show, unique
from dimc.ir.graph import Op, Reduced, Roles, Whole
from dimc.ir.ops.reduction import REDUCTIONS, Reduce, accumulable
from dimc.ir.ops.type_checks import common_dtype, require_with_lengths
from dimc.ir.traits import Trait
from dimc.ir.types import Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


@dataclass(frozen=True)
class Gather(Op):
    """Reads the source at one index tensor for each of `axes`, clamped to the buffer. An empty buffer reads as 0.

    The result has the dims that source and indices share, then the indices' own, then the source's own.
    """

    axes: tuple[DimExpr, ...]
    # False where no valid index points into padding, which then needs no filling.
    masked: bool = True

    traits = Trait.DATA_MOVEMENT | Trait.FRESH_BUFFER | Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, *indices = operands
        if len(indices) != len(self.axes):
            raise DimcError(f"gather needs one index tensor for each of {show(self.axes)}")
        require_with_lengths(source, self.axes if self.masked else (), "gather")
        source.require(self.axes, "gather")
        common_dtype("gather's index", indices, ["int32"])
        index_dims = unique(dim for index in indices for dim in index.dims)
        kept = source.without(self.axes)
        return TensorType(unique([*(dim for dim in kept if dim in index_dims), *index_dims, *kept]), source.dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys(self.axes, Whole(0 if self.masked else None)), *({} for _ in self.axes)]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        source, *indices = operands
        shape = [run.extent(dim) for dim in result.dims]
        if source.array.size == 0:
            return np.zeros(shape, source.array.dtype)
        positions = {dim: Named(np.arange(source.extent(dim)), (dim,)) for dim in source.dims}
        positions.update(zip(self.axes, indices, strict=True))
        key = tuple(positions[dim].aligned(result.dims).clip(0, source.extent(dim) - 1) for dim in source.dims)
        return np.broadcast_to(source.array[key], shape)


@dataclass(frozen=True)
class Scatter(Op):
    """Reduces the source's elements along `dims` into the bins of `bins` that an index tensor names.

    An index outside the buffer is dropped, and an untouched bin holds the identity. The result has the index's
    other dims, then `bins`, then the source's own.
    """

    kind: str
    dims: tuple[DimExpr, ...]
    bins: DimExpr

    traits = Trait.PARALLEL_IN_NAMED_DIMS

    @property
    def reduction(self) -> Reduce:
        return Reduce(self.kind, self.dims)

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, index = operands
        require_with_lengths(index, self.dims, "scatter's index")
        source.require(index.dims, "scatter")
        common_dtype("scatter's index", [index], ["int32"])
        dims = (*index.without(self.dims), self.bins, *source.without(index.dims))
        return TensorType(dims, self.reduction.infer([source]).dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [*self.reduction.roles(operands), dict.fromkeys(self.dims, Reduced(-1, self.kind))]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        source, index = operands
        values = accumulable(source.aligned(unique([*index.dims, *source.dims])))
        out = np.full([run.extent(dim) for dim in result.dims], self.reduction.identity(result.dtype), values.dtype)
        inside = np.nonzero((index.array >= 0) & (index.array < run.extent(self.bins)))
        rows = [along for along, dim in zip(inside, index.dims, strict=True) if dim not in self.dims]
        REDUCTIONS[self.kind].at(out, (*rows, index.array[inside]), values[inside])
        return out


@dataclass(frozen=True)
class Overwrite(Op):
    """The first operand, with the second's timesteps along `dims` in the slots of `slots` that the third names.

    The slots are distinct, and are clamped to the buffer. Padding is written to the first slot. If the first operand is
    an argument of the function, the result takes over its buffer. That is never empty, and no other op reads from it
    the slots that are written.
    """

    slots: DimExpr
    dims: tuple[DimExpr, ...]

    traits = Trait.NEVER_REMATERIALIZED

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        pool, timesteps, index = operands
        common_dtype("overwrite", [pool, timesteps], DTYPES)
        common_dtype("overwrite's index", [index], ["int32"])
        pool.require([self.slots], "overwrite")
        if set(index.dims) != set(self.dims) or set(timesteps.dims) != {*self.dims, *pool.without([self.slots])}:
            raise DimcError(f"{timesteps} are not timesteps of {pool} along {show(self.dims)}, each with an index")
        return pool

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{self.slots: Whole(None)}, dict.fromkeys(self.dims, Whole(None)), dict.fromkeys(self.dims, Whole(0))]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        pool, timesteps, index = operands
        own = result.without([self.slots])
        out = np.array(pool.aligned([self.slots, *own]))
        out[index.array.clip(0, len(out) - 1)] = timesteps.aligned([*index.dims, *own])
        return Named(out, (self.slots, *own)).aligned(result.dims)
