"""The ops that the capacities pass makes. After it, a dim stands for a buffer's capacity, and its true size is data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.buckets import bucket
from dimc.format.dtypes import Array
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op
from dimc.ir.ops.effects import Effect
from dimc.ir.ops.elementwise import Elementwise
from dimc.ir.ops.lengths import Bind
from dimc.ir.ops.type_checks import common_dtype
from dimc.ir.traits import Trait
from dimc.ir.types import NOTHING, Named, TensorType, highest, resized

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


def _require_one_integer(op: Op, operands: Sequence[TensorType]) -> TensorType:
    if list(operands) != [TensorType((), "int32")]:
        raise DimcError(f"{op.mnemonic} takes one int32 scalar")
    return NOTHING


@dataclass(frozen=True)
class Reserve(Bind):
    """Binds a capacity. Its operand is arithmetic on other capacities, so the host need not ask the device for it."""


@dataclass(frozen=True)
class TrueSize(Effect):
    """Says that along the dim, only the elements before its operand count. A kernel may leave the others out."""

    dim: DimExpr

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return _require_one_integer(self, operands)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> None:
        run.true_sizes[self.dim] = int(operands[0].array)


@dataclass(frozen=True)
class Raise(Effect):
    """Refuses the call unless its operand, a status, is 0. A status of n stands for the nth message."""

    messages: tuple[str, ...]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return _require_one_integer(self, operands)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> None:
        if status := int(operands[0].array):
            raise DimcError(self.messages[status - 1])


@dataclass(frozen=True)
class Resize(Op):
    """The elements of a dim from `start` on, under a dim of any extent. Beyond the operand's end they are garbage."""

    old: DimExpr
    new: DimExpr
    start: int = 0

    traits = Trait.DATA_MOVEMENT | Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (source,) = operands
        source.require([self.old], "resize")
        return source.replace([self.old], [self.new])

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        (source,) = operands
        rest = np.delete(source.array, np.s_[: self.start], source.dims.index(self.old))
        return resized(rest, [*map(run.extent, result.dims)])


@dataclass(frozen=True)
class Bucket(Elementwise):
    """Rounds a size up to its capacity, as `dimc.format.buckets.bucket` does, unless that would overflow."""

    def result_dtype(self, operands: Sequence[TensorType]) -> str:
        (size,) = operands
        return common_dtype("bucket", [size], ["int32"])

    def apply(self, arrays: Sequence[Array]) -> Any:
        capacities = np.vectorize(bucket, otypes=[np.int64])(arrays[0].astype(object))
        return np.where(capacities > highest("int32"), arrays[0], capacities)
