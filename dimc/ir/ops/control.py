"""Loops and branches. Their regions read the values around them, and hand on a tuple."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Op, Value
from dimc.ir.traits import Trait
from dimc.ir.types import TUPLE, Named, TensorType, TupleValue, resized
from dimc.support.cancellation import raise_if_cancelled

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator

_FLAG = TensorType((), "bool")


def shape_of(type: TensorType) -> tuple[object, ...]:
    """What the tensors at one place of a tuple agree in. Their dynamic dims may differ."""
    return type.dtype, len(type.dims), *(dim.dimension for dim in type.dims)


@dataclass(frozen=True)
class Control(Op, abstract=True):
    """The base of loops and branches, whose result is a tuple."""

    traits = Trait.NEVER_REMATERIALIZED

    @cached_property
    def is_effect(self) -> bool:
        return any(value.op.is_effect for region in self.regions for value in region.values)

    def run(self, operands: Sequence[Array], run: Evaluator) -> Sequence[Array]:
        raise NotImplementedError

    def _require_alike(self, left: Sequence[TensorType], right: Sequence[Value]) -> None:
        if [*map(shape_of, left)] != [shape_of(value.type) for value in right]:
            raise DimcError(f"the tuples of {self.mnemonic} differ in their lengths, ranks, static sizes or dtypes")


@dataclass(frozen=True)
class While(Control):
    """A loop that runs while its condition holds.

    The operands are the first state. While a state's first element is true, the body makes the next one of it.

    Only a scan has a gradient. A loop that `is_by_row` goes on while any row does, and whoever emits it has made sure
    that further steps change nothing that is read of a finished row.

    Unless `open_rows` is 0, it is the place in the state of truth values for the rows. Where one is false, the body's
    linear layers may give anything.

    A counted loop has one dim as its `steps`, and takes as many as that has elements. The second element of its state
    is the step's number. Further steps change nothing that is read, and no element changes its dims. One that
    the body overwrites is a stack, whose variables hold garbage until then.
    """

    body: Block
    is_scan: bool = False
    is_by_row: bool = False
    open_rows: int = 0
    steps: tuple[DimExpr, ...] = ()

    @property
    def regions(self) -> Sequence[Block]:
        return [self.body]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        if list(operands[:1]) != [_FLAG] or [each.type for each in self.body.arguments] != [TUPLE]:
            raise DimcError("a loop's state begins with a bool scalar, and its body takes one tuple")
        self._require_alike(operands, self.body.results)
        return TUPLE

    def run(self, operands: Sequence[Array], run: Evaluator) -> Sequence[Array]:
        while operands[0]:
            raise_if_cancelled()
            operands = run.arrays(self.body, [TupleValue.of(operands)])
        return operands


@dataclass(frozen=True)
class Cond(Control):
    if_true: Block
    if_false: Block

    @property
    def regions(self) -> Sequence[Block]:
        return [self.if_true, self.if_false]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        if list(operands) != [_FLAG] or self.if_true.arguments or self.if_false.arguments:
            raise DimcError("cond takes one bool scalar, and its branches take nothing")
        self._require_alike([each.type for each in self.if_true.results], self.if_false.results)
        return TUPLE

    def run(self, operands: Sequence[Array], run: Evaluator) -> Sequence[Array]:
        return run.arrays(self.if_true if operands[0] else self.if_false, [])


@dataclass(frozen=True)
class Get(Op):
    """An element of a tuple, its axes named `dims`. A dim that changes is bound first, from an element of lengths.

    Along the dims `resized`, which are capacities, the element may have another extent. It is then cut or padded.
    """

    index: int
    dims: tuple[DimExpr, ...]
    dtype: str
    resized: tuple[DimExpr, ...] = ()

    traits = Trait.NEVER_REMATERIALIZED | Trait.NO_ALLOCATION | Trait.PARALLEL_IN_NAMED_DIMS | Trait.SPECULATABLE

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        if list(operands) != [TUPLE]:
            raise DimcError("get takes one tuple")
        return TensorType(self.dims, self.dtype)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        assert isinstance(operands[0], TupleValue)
        element = operands[0].items[self.index]
        return resized(element, [*map(run.extent, self.dims)]) if self.resized else element
