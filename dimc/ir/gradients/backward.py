"""The backward pass, which carries cotangents from the outputs back to the inputs."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from dimc.errors import DimcError
from dimc.format.dtypes import FLOATS, HALVES
from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr
from dimc.ir.gradients.terms import Term
from dimc.ir.graph import Op, Value
from dimc.ir.patterns import softmax_steps

# A vector-Jacobian product. It gets the pass, the op, its value and that value's cotangent, and calls `accumulate`.
VjpRule = Callable[["BackwardPass", Any, Value, Any], None]


@dataclass
class BackwardPass:
    """One run of reverse-mode differentiation, with the cotangents that it has accumulated so far."""

    builder: Builder
    rules: Mapping[type[Op], VjpRule]
    inputs: Collection[Value]
    # In a region, the inputs are all that it reads from outside, and the pass goes no further.
    is_region: bool = False
    in_loop: bool = False
    # The values whose cotangents go to `deferred`, for the caller to pass on.
    can_defer: Callable[[Value], bool] = lambda _: False

    deferred: list[tuple[Value, Term]] = field(default_factory=list)
    _active: set[Value] = field(default_factory=set)
    _cotangents: dict[Value, list[Term]] = field(default_factory=lambda: defaultdict(list))
    _slices: dict[Value, list[tuple[ops.Slice, Term]]] = field(default_factory=lambda: defaultdict(list))
    _elements: dict[Value, list[tuple[ops.Get, Term]]] = field(default_factory=lambda: defaultdict(list))

    def run(self, seeds: Sequence[tuple[Value, Term]]) -> dict[Value, Term]:
        """The cotangent of each input that the seeded values depend on."""
        order = self._dependent(value for value, _ in seeds)
        found = {}
        for value, seed in seeds:
            self.accumulate(value, seed)
        for value in reversed(order):
            self.builder.location = value.location
            if (cotangent := self._elements.pop(value, None) or self._total(value)) is None:
                continue
            if value in self.inputs and isinstance(cotangent, Term):
                found[value] = cotangent
            if not self._active.isdisjoint(self._sources(value)):
                self._propagate(value, cotangent)
        return found

    def term(self, value: Value) -> Term:
        return Term(self.builder, value)

    def is_active(self, value: Value) -> bool:
        return value in self._active

    def accumulate(self, value: Value, cotangent: Term) -> None:
        """Add to a value's cotangent, if it needs one. Dims that the value was broadcast along are summed away."""
        if value in self._active:
            total = cotangent.sum(cotangent.value.type.without(value.dims))
            self._cotangents[value].append(total if len(total.dims) == len(value.dims) else total.spread(value.dims))

    def accumulate_slice(self, value: Value, op: ops.Slice, cotangent: Term) -> None:
        """Note the cotangent of a slice of `value`.

        Slices that make up a static dim are joined, rather than each padded with zeros.
        """
        self._slices[value].append((op, cotangent))

    def accumulate_element(self, value: Value, op: ops.Get, cotangent: Term) -> None:
        self._elements[value].append((op, cotangent))

    def _sources(self, value: Value) -> Sequence[Value]:
        if isinstance(value.op, ops.Detach) or (self.is_region and value in self.inputs):
            return ()
        return [*value.operands, *(each for region in value.op.regions for each in region.captured)]

    def _dependent(self, outputs: Iterable[Value]) -> list[Value]:
        """The floats between the inputs and the outputs, each after its sources."""
        order = []
        seen = set()
        pending = [(value, False) for value in outputs]
        while pending:
            value, is_ready = pending.pop()
            if is_ready and (value in self.inputs or not self._active.isdisjoint(self._sources(value))):
                self._active.add(value)
                order.append(value)
            elif value not in seen and value.dtype in (*FLOATS, "tuple"):
                seen.add(value)
                pending += [(value, True), *((source, False) for source in reversed(self._sources(value)))]
        return order

    def _total(self, value: Value) -> Term | None:
        cotangents = self._cotangents.pop(value, [])
        runs: list[list[tuple[ops.Slice, Term]]] = []
        for op, cotangent in sorted(self._slices.pop(value, []), key=lambda each: each[0].start):
            fitting = (run for run in runs if run[-1][0].whole == op.whole and _end(run[-1][0]) <= op.start)
            if not (run := next(fitting, None)):
                runs.append(run := [])
            run.append((op, cotangent))
        cotangents += [self._joined(value, run) for run in runs]
        if len(cotangents) > 1 and value.dtype in HALVES:
            cotangents = [cotangent.cast("float32") for cotangent in cotangents]
        return reduce(operator.add, cotangents).cast(value.dtype) if cotangents else None

    def _joined(self, value: Value, run: Sequence[tuple[ops.Slice, Term]]) -> Term:
        whole = run[0][0].whole
        pieces: list[tuple[DimExpr, Term]] = []
        end = 0
        for op, cotangent in [*run, (ops.Slice(whole, whole, whole.size), None)]:
            if op.start > end:
                gap = DimExpr(op.start - end, name="gap")
                pieces.append((gap, Term.zeros(self.builder, value.type.replace([whole], [gap]))))
            pieces += [(op.part, cotangent)] if cotangent else []
            end = _end(op)
        parts, terms = zip(*pieces, strict=True)
        return run[0][1].new(ops.Concat(parts, whole), *terms)

    def _propagate(self, value: Value, cotangent: Any) -> None:
        if (steps := softmax_steps(value)) and set(steps[1:-1]).isdisjoint(self.inputs):
            # As one step it needs no more than its own result, so the rest need not be kept.
            weights = self.term(value)
            (dim,) = steps[1].op.named_dims()
            self.accumulate(steps[-1], (cotangent - cotangent.chain(weights).sum([dim])).chain(weights))
        elif self.can_defer(value):
            self.deferred.append((value, cotangent))
        elif type(value.op) in self.rules:
            self.rules[type(value.op)](self, value.op, value, cotangent)
        else:
            raise DimcError(f"dim.{value.op.mnemonic} has no gradient")


def _end(op: ops.Slice) -> int:
    return op.start + op.part.size
