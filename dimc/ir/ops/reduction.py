"""Ops that reduce along dims."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import DTYPES, FLOATS, INTEGERS, Array
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op, Reduced, Roles, Whole
from dimc.ir.ops.type_checks import common_dtype, require_with_lengths
from dimc.ir.traits import Trait
from dimc.ir.types import Named, Scalar, TensorType, highest, lowest

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _identity(kind: str, dtype: str) -> Scalar:
    return {"sum": 0, "max": lowest(dtype), "min": highest(dtype)}[kind]


def accumulable(array: Array) -> Array:
    # The reference must not be the less accurate side: NumPy adds along outer axes one element at a time.
    return array.astype(np.float64) if array.dtype.name in FLOATS else array


@dataclass(frozen=True)
class Reduce(Op):
    kind: str
    dims: tuple[DimExpr, ...]

    traits = Trait.SPECULATABLE

    def identity(self, dtype: str) -> Scalar:
        return _identity(self.kind, dtype)

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (source,) = operands
        if self.kind not in REDUCTIONS:
            raise DimcError(f"there is no reduction {self.kind!r}")
        require_with_lengths(source, self.dims, "the reduction")
        allowed = (*INTEGERS, *FLOATS) if self.kind == "sum" else DTYPES
        return TensorType(source.without(self.dims), common_dtype(self.kind, operands, allowed))

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys(self.dims, Reduced(self.identity(operands[0].dtype), self.kind))]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        (source,) = operands
        axes = tuple(map(source.dims.index, self.dims))
        return np.asarray(
            REDUCTIONS[self.kind].reduce(accumulable(source.array), axes, initial=self.identity(result.dtype))
        )


@dataclass(frozen=True)
class SegmentReduce(Op):
    """`Reduce` along each of the packed rows. The operands are the tokens, and each row's start and count.

    No row is longer than the dim `padded`.
    """

    kind: str
    tokens: DimExpr
    padded: DimExpr

    @property
    def reduction(self) -> Reduce:
        return Reduce(self.kind, (self.tokens,))

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, starts, counts = operands
        if len(starts.dims) != 1 or starts != counts or starts.dtype != "int32":
            raise DimcError(f"the rows' starts and counts are two like vectors of int32, not {starts} and {counts}")
        reduced = self.reduction.infer([source])
        return TensorType((*starts.dims, *reduced.dims), reduced.dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{self.tokens: Whole(None)}, {}, {}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        source, starts, counts = operands
        tokens = accumulable(source.aligned([self.tokens, *result.dims[1:]]))
        out = np.empty([len(starts.array), *tokens.shape[1:]], tokens.dtype)
        for row, (start, count) in enumerate(zip(starts.array, counts.array, strict=True)):
            out[row] = REDUCTIONS[self.kind].reduce(
                tokens[start:][:count], initial=self.reduction.identity(result.dtype)
            )
        return out


@dataclass(frozen=True)
class Cumulate(Op):
    """The running sum along a dim, each element included in its own."""

    dim: DimExpr

    traits = Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (source,) = operands
        source.require([self.dim], "the running sum")
        common_dtype("the running sum", operands, (*INTEGERS, *FLOATS))
        return source

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        # A row's own padding comes after all of its elements, but the padding of inner dims lies between them.
        holds_rows = any(self.dim in dim.over for dim in operands[0].dims)
        return [{self.dim: Whole(0 if holds_rows else None)}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return np.cumsum(accumulable(operands[0].array), operands[0].dims.index(self.dim))
