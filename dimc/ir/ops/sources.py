"""Ops without operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.ir.dims import DimExpr, show
from dimc.ir.graph import Op
from dimc.ir.traits import Trait
from dimc.ir.types import Literal, Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


@dataclass(frozen=True)
class Constant(Op):
    value: Literal
    dims: tuple[DimExpr, ...] = ()

    traits = Trait.REMATERIALIZABLE | Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        if self.value.shape != tuple(dim.dimension for dim in self.dims):
            raise DimcError(f"an array of shape {self.value.shape} does not have the static dims {show(self.dims)}")
        return TensorType(self.dims, self.value.dtype)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return self.value.array


@dataclass(frozen=True)
class Iota(Op):
    """The positions along a dim."""

    dim: DimExpr

    traits = Trait.PARALLEL_IN_NAMED_DIMS | Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return TensorType((self.dim,), "int32")

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return np.arange(run.extent(self.dim), dtype=np.int32)


@dataclass(frozen=True)
class ReadParameter(Op):
    """The value that a parameter has when the call begins."""

    name: str
    dims: tuple[DimExpr, ...]
    dtype: str

    traits = Trait.NEVER_REMATERIALIZED | Trait.NO_ALLOCATION | Trait.PARALLEL_IN_NAMED_DIMS

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        if any(dim.is_dynamic() for dim in self.dims):
            raise DimcError(f"a parameter's dims are static, unlike {show(self.dims)}")
        return TensorType(self.dims, self.dtype)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return run.parameters[self.name]
