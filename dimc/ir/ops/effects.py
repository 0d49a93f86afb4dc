"""Ops with side effects. Everything else in a program is pure."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dimc.errors import DimcError
from dimc.ir.dims import DimExpr, show
from dimc.ir.graph import Op, Roles, Whole
from dimc.ir.traits import Trait
from dimc.ir.types import NOTHING, Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


@dataclass(frozen=True)
class Effect(Op, abstract=True):
    @property
    def is_effect(self) -> bool:
        return True


@dataclass(frozen=True)
class Check(Effect):
    """Refuses the call with `message` unless its operand, a scalar, is true."""

    message: str

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        if list(operands) != [TensorType((), "bool")]:
            raise DimcError("check takes one bool scalar")
        return NOTHING

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> None:
        if not operands[0].array:
            raise DimcError(self.message)


@dataclass(frozen=True)
class Print(Effect):
    """Writes its operand to standard error when the function runs."""

    label: str

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (_,) = operands
        return NOTHING

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys(operands[0].dims, Whole())]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> None:
        if not run.is_muted:
            print(f"=== {self.label} ===\n{operands[0].array}", file=sys.stderr)


@dataclass(frozen=True)
class Store(Effect):
    """Gives a parameter its value for later calls. Stores come after every check, so a refused call changes nothing."""

    name: str
    dims: tuple[DimExpr, ...]

    traits = Trait.PARALLEL_IN_NAMED_DIMS

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (value,) = operands
        if set(value.dims) != set(self.dims):
            raise DimcError(f"parameter {self.name} has dims {show(self.dims)}, and cannot store {value}")
        return NOTHING

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> None:
        run.parameters[self.name] = operands[0].aligned(self.dims).copy()
