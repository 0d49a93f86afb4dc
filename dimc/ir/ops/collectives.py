"""The ops that the shard pass makes. A mesh axis goes by its position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op
from dimc.ir.traits import Trait
from dimc.ir.types import Named, TensorType
from dimc.support.collectives import KINDS

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator

_INDEX = TensorType((), "int32")


@dataclass(frozen=True)
class MeshIndex(Op):
    """This rank's coordinate along a mesh axis."""

    axis: int

    traits = Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return _INDEX

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return np.array(run.rank.coordinates[self.axis])


@dataclass(frozen=True)
class Collective(Op):
    """Moves a tensor between the ranks along `axes`. Every rank reaches it, since all run one program in step.

    The operand's dims `old` are a part of longer ones, and the result has another part, `new`. Scalars follow the
    operand: where each of `old` starts, and then each of `new`. A kind that reduces combines what several ranks hold,
    so with no dims it is an all-reduce. The other kinds differ only in reports.
    """

    kind: str
    axes: tuple[int, ...]
    old: tuple[DimExpr, ...] = ()
    new: tuple[DimExpr, ...] = ()

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, *starts = operands
        source.require(self.old, "a collective")
        if self.kind not in KINDS[: None if self.old else 3] or starts != [_INDEX] * len(self.old + self.new):
            raise DimcError(f"there is no collective {self.kind!r} with these {len(starts)} starts")
        renamed = dict(zip(self.old, self.new, strict=True))
        return TensorType(tuple(renamed.get(dim, dim) for dim in source.dims), source.dtype)

    def boxes(self, dims: Sequence[DimExpr], starts: Sequence[Named], run: Evaluator) -> tuple[Array, Array]:
        """The box that an operand over `dims` is, and the one that the result is."""
        count = len(self.old)
        renamed = dict(zip(self.old, self.new, strict=True))
        held, wanted = (dict(zip(self.old, side, strict=True)) for side in (starts[:count], starts[count:]))
        return (
            np.array([[held[dim].array if dim in held else 0, run.extent(dim)] for dim in dims]).T,
            np.array([[wanted[dim].array if dim in held else 0, run.extent(renamed.get(dim, dim))] for dim in dims]).T,
        )

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        source, *starts = operands
        if not self.old:
            return run.rank.all_reduce(self.kind, self.axes, source.array)
        return run.rank.exchange(self.kind, self.axes, source.array, *self.boxes(source.dims, starts, run))
