"""Ops that depend on the order of values. NaN counts as greater than any number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.format.dtypes import DTYPES, FLOATS, Array
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Op, Roles, Whole
from dimc.ir.ops.reduction import accumulable
from dimc.ir.ops.type_checks import common_dtype, require_with_lengths
from dimc.ir.traits import Trait
from dimc.ir.types import Named, Scalar, TensorType, highest, lowest

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


def _greatest(dtype: str) -> Scalar:
    return math.nan if dtype in FLOATS else highest(dtype)


@dataclass(frozen=True)
class Sort(Op):
    """The positions along `dim` of the elements in stable order, as many as `ranks` is wide.

    Padding comes last. Where a row has no element of some rank, the result is that rank.
    """

    dim: DimExpr
    ranks: DimExpr
    descending: bool = False

    traits = Trait.NEVER_REMATERIALIZED

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (keys,) = operands
        require_with_lengths(keys, [self.dim], "sort")
        return TensorType((*keys.without([self.dim]), self.ranks), "int32")

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{self.dim: Whole((lowest if self.descending else _greatest)(operands[0].dtype))}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        keys = accumulable(operands[0].aligned([*result.dims[:-1], self.dim]))
        if self.descending:
            order = keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], stable=True)[..., ::-1]
        else:
            order = np.argsort(keys, stable=True)
        ranked = np.tile(np.arange(run.extent(self.ranks)), (*keys.shape[:-1], 1))
        ranked[..., : keys.shape[-1]] = order[..., : ranked.shape[-1]]
        return ranked


@dataclass(frozen=True)
class SearchSorted(Op):
    """Counts, for each element of the second operand, the smaller elements of the first along `dim`.

    With `inclusive`, equal ones count too. The first operand ascends, and its padding counts as the greatest value.
    """

    dim: DimExpr
    inclusive: bool = True

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        ordered, values = operands
        require_with_lengths(ordered, [self.dim], "search")
        common_dtype("search", operands, DTYPES)
        return TensorType(unique([*ordered.without([self.dim]), *values.dims]), "int32")

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{self.dim: Whole(_greatest(operands[0].dtype))}, {}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        rows = operands[0].type.without([self.dim])
        ordered = accumulable(operands[0].aligned([*rows, self.dim]))
        counts = np.empty([run.extent(dim) for dim in result.dims], np.int32)
        values = np.broadcast_to(accumulable(operands[1].aligned(result.dims)), counts.shape)
        for row in np.ndindex(ordered.shape[:-1]):
            counts[row] = np.searchsorted(ordered[row], values[row], "right" if self.inclusive else "left")
        return counts
