"""Ops that give their first operand as it is, and matter only to gradients. `number` keeps two of them apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dimc.format.dtypes import FLOATS, Array
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op
from dimc.ir.ops.type_checks import common_dtype
from dimc.ir.traits import Trait
from dimc.ir.types import Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


@dataclass(frozen=True)
class Marker(Op, abstract=True):
    number: int

    traits = Trait.PARALLEL_IN_NAMED_DIMS | Trait.REMATERIALIZABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        common_dtype("a gradient", operands, FLOATS)
        operands[0].require(
            [*self.named_dims(), *(dim for each in operands for dim in each.dims)], "scaling a gradient"
        )
        return operands[0]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return operands[0].array


@dataclass(frozen=True)
class Detach(Marker):
    """The identity, through which no gradient passes."""


@dataclass(frozen=True)
class ScaleGradient(Marker):
    """The identity, whose gradient `g` passes as it is, or with two more operands as `g * scale + shift`.

    With `summed`, the shift is multiplied by the sum of `abs(g)` along those dims.
    """

    summed: tuple[DimExpr, ...] = ()
