"""Ops that move elements between dims without changing them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import DTYPES, IR_DTYPES, Array
from dimc.ir.dims import DimExpr, show
from dimc.ir.graph import Op, Roles, Whole
from dimc.ir.ops.type_checks import common_dtype, require_static
from dimc.ir.traits import Trait
from dimc.ir.types import Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator

_VIEW = Trait.VIEW | Trait.DATA_MOVEMENT | Trait.NO_ALLOCATION | Trait.REMATERIALIZABLE


def _require_same_size(whole: DimExpr, parts: Sequence[DimExpr], size: Callable[[list[int]], int], what: str) -> None:
    if all(dim.is_static() for dim in (whole, *parts)) and size([dim.size for dim in parts]) != whole.size:
        raise DimcError(f"{what}: {show(parts)} make {size([dim.size for dim in parts])} elements, not {whole}")


@dataclass(frozen=True)
class Broadcast(Op):
    """The operand with exactly these dims in this order, repeated along those that it lacks."""

    dims: tuple[DimExpr, ...]

    traits = _VIEW | Trait.KEEPS_AXES | Trait.KEEPS_ELEMENTS | Trait.PARALLEL_IN_NAMED_DIMS | Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (source,) = operands
        result = TensorType(self.dims, source.dtype)
        result.require(source.dims, "broadcast")
        return result

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return np.broadcast_to(operands[0].aligned(self.dims), [run.extent(dim) for dim in self.dims])


@dataclass(frozen=True)
class Rename(Op):
    """The same buffer under another dim. Whoever emits this has made sure that the two are equally wide."""

    old: DimExpr
    new: DimExpr

    traits = _VIEW | Trait.RESHAPE | Trait.KEEPS_AXES | Trait.KEEPS_ELEMENTS

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (source,) = operands
        source.require([self.old], "replace_dim")
        _require_same_size(self.new, [self.old], sum, "replace_dim")
        return source.replace([self.old], [self.new])

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        # Padding stays padding, unless the dim that its lengths range over goes away.
        return [{self.old: Whole()} if any(self.old in dim.over for dim in operands[0].dims) else {}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return operands[0].array


@dataclass(frozen=True)
class Merge(Op):
    """Flattens static dims, the first being the slowest."""

    parts: tuple[DimExpr, ...]
    whole: DimExpr

    traits = _VIEW | Trait.RESHAPE | Trait.KEEPS_ELEMENTS

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (source,) = operands
        source.require(self.parts, "merge_dims")
        require_static([*self.parts, self.whole], "merge_dims")
        _require_same_size(self.whole, self.parts, math.prod, "merge_dims")
        return source.replace(self.parts, [self.whole])

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys(self.parts, Whole())]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        ordered = operands[0].aligned(result.replace([self.whole], self.parts).dims)
        return ordered.reshape([run.extent(dim) for dim in result.dims])


@dataclass(frozen=True)
class Split(Op):
    """The inverse of `Merge`."""

    whole: DimExpr
    parts: tuple[DimExpr, ...]

    traits = _VIEW | Trait.RESHAPE | Trait.KEEPS_ELEMENTS

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (source,) = operands
        source.require([self.whole], "split_dims")
        require_static([self.whole, *self.parts], "split_dims")
        _require_same_size(self.whole, self.parts, math.prod, "split_dims")
        return source.replace([self.whole], self.parts)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{self.whole: Whole()}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return operands[0].array.reshape([run.extent(dim) for dim in result.dims])


@dataclass(frozen=True)
class Slice(Op):
    """The elements of a dim from `start` on. Whoever emits this has made sure that `part` fits in every row."""

    whole: DimExpr
    part: DimExpr
    start: int = 0

    traits = _VIEW | Trait.RESHAPE | Trait.KEEPS_AXES

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (source,) = operands
        source.require([self.whole], "slice")
        if self.whole.is_static() and not 0 <= self.start <= self.whole.size - (self.part.dimension or 0):
            raise DimcError(f"a slice of {self.part} from {self.start} on does not fit in {self.whole}")
        return source.replace([self.whole], [self.part])

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{self.whole: Whole(None if self.whole.over else 0)}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        (source,) = operands
        return source.array.take(self.start + np.arange(run.extent(self.part)), source.dims.index(self.whole))


@dataclass(frozen=True)
class Concat(Op):
    """Joins one static dim of each operand. The operands agree in all other dims."""

    parts: tuple[DimExpr, ...]
    whole: DimExpr

    traits = Trait.RESHAPE | Trait.DATA_MOVEMENT

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        require_static([*self.parts, self.whole], "concat")
        _require_same_size(self.whole, self.parts, sum, "concat")
        common_dtype("concat", operands, IR_DTYPES)
        for operand, part in zip(operands, self.parts, strict=True):
            operand.require([part], "concat")
            if set(operand.without([part])) != set(operands[0].without(self.parts[:1])):
                raise DimcError(f"concat needs {operands[0]} and {operand} to agree in their other dims")
        return operands[0].replace(self.parts[:1], [self.whole])

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{part: Whole()} for part in self.parts]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        orders = [result.replace([self.whole], [part]).dims for part in self.parts]
        pieces = [operand.aligned(order) for operand, order in zip(operands, orders, strict=True)]
        return np.concatenate(pieces, result.dims.index(self.whole))


@dataclass(frozen=True)
class Append(Op):
    """The first operand with one more timestep along `axis`, which becomes `longer`.

    The second operand is the timestep, and the third the lengths of `axis`. Only padding is written, so the old tensor
    stays valid even if the new one takes over its buffer.
    """

    axis: DimExpr
    longer: DimExpr

    traits = Trait.NEVER_REMATERIALIZED

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        earlier, timestep, lengths = operands
        earlier.require([self.axis], "append")
        timestep.require(lengths.dims, "append's timestep")
        common_dtype("append", [earlier, timestep], DTYPES)
        common_dtype("append's lengths", [lengths], ["int32"])
        if set(timestep.dims) != set(earlier.without([self.axis])):
            raise DimcError(f"{timestep} is not a timestep of {earlier}")
        return earlier.replace([self.axis], [self.longer])

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{self.axis: Whole(None)}, {}, {}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        earlier, timestep, lengths = operands
        axis = result.dims.index(self.longer)
        positions = np.arange(run.extent(self.longer))
        padded = np.pad(earlier.array, [(0, int(dim == self.longer)) for dim in result.dims]).take(positions, axis)
        is_new = Named(positions, (self.longer,)).aligned(result.dims) == lengths.aligned(result.dims)
        return np.where(is_new, timestep.aligned(result.dims), padded)
