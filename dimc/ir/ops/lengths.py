"""Ops that tie dims to the tensors that hold their lengths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dimc.errors import DimcError
from dimc.format.dtypes import IR_DTYPES, Array
from dimc.ir.dims import DimExpr, show
from dimc.ir.graph import Op
from dimc.ir.ops.type_checks import common_dtype, require_with_lengths
from dimc.ir.traits import Trait
from dimc.ir.types import NOTHING, Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


@dataclass(frozen=True)
class Bind(Op):
    """Gives a dynamic or ragged root dim its lengths, none of them negative, for the rest of the function."""

    dim: DimExpr

    traits = Trait.PARALLEL_IN_NAMED_DIMS

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (lengths,) = operands
        if self.dim.root is None or self.dim.is_static():
            raise DimcError(f"only a dynamic root dim can be bound, and {self.dim} is not one")
        if set(lengths.dims) != set(self.dim.over) or lengths.dtype != "int32":
            raise DimcError(f"the lengths of {self.dim} are int32{show(self.dim.over)}, not {lengths}")
        return NOTHING

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> None:
        run.bind(self.dim, operands[0])


@dataclass(frozen=True)
class Length(Op):
    dim: DimExpr

    traits = Trait.PARALLEL_IN_NAMED_DIMS | Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return TensorType(self.dim.over, "int32")

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return run.lengths(self.dim).array


@dataclass(frozen=True)
class Mask(Op):
    """The first operand, with the second, a scalar, in the padding of a ragged dim."""

    dim: DimExpr

    traits = Trait.KEEPS_ELEMENTS | Trait.PARALLEL_IN_NAMED_DIMS | Trait.REMATERIALIZABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, fill = operands
        require_with_lengths(source, [self.dim], "mask")
        common_dtype("mask", operands, IR_DTYPES)
        if fill.dims:
            raise DimcError(f"mask fills with a scalar, not with {fill}")
        return source

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return run.masked(operands[0], self.dim, operands[1].array).array
