"""The walk from outputs back to inputs."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from dimc.errors import DimcError
from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import Dim
from dimc.ir.gradients.terms import Term
from dimc.ir.graph import Op, Value
from dimc.ir.patterns import softmax_steps
from dimc.runtime.dtypes import FLOATS, HALVES

# A rule gets the sweep, the op, its value and that value's cotangent, and passes shares of it on with `Sweep.give`.
Rule = Callable[["Sweep", Any, Value, Any], None]


@dataclass
class Sweep:
    builder: Builder
    rules: Mapping[type[Op], Rule]
    inputs: Collection[Value]
    # In a region, the inputs are all that it reads from outside, and the sweep goes no further.
    is_region: bool = False
    in_loop: bool = False
    # The values whose cotangents go to `deferred`, for the caller to pass on.
    can_defer: Callable[[Value], bool] = lambda _: False

    deferred: list[tuple[Value, Term]] = field(default_factory=list)
    _active: set[Value] = field(default_factory=set)
    _shares: dict[Value, list[Term]] = field(default_factory=lambda: defaultdict(list))
    _slices: dict[Value, list[tuple[ops.Slice, Term]]] = field(default_factory=lambda: defaultdict(list))
    _elements: dict[Value, list[tuple[ops.Get, Term]]] = field(default_factory=lambda: defaultdict(list))

    def run(self, seeds: Sequence[tuple[Value, Term]]) -> dict[Value, Term]:
        """The cotangent of each input that the seeded values depend on."""
        order, found = self._dependent(value for value, _ in seeds), {}
        for value, seed in seeds:
            self.give(value, seed)
        for value in reversed(order):
            self.builder.location = value.location
            if (cotangent := self._elements.pop(value, None) or self._total(value)) is None:
                continue
            if value in self.inputs and isinstance(cotangent, Term):
                found[value] = cotangent
            if not self._active.isdisjoint(self._sources(value)):
                self._pass_on(value, cotangent)
        return found

    def term(self, value: Value) -> Term:
        return Term(self.builder, value)

    def is_active(self, value: Value) -> bool:
        return value in self._active

    def give(self, value: Value, share: Term) -> None:
        """Add to a value's cotangent, if it needs one. Dims that the value was broadcast along are summed away."""
        if value in self._active:
            total = share.sum(share.value.type.without(value.dims))
            self._shares[value].append(total if len(total.dims) == len(value.dims) else total.spread(value.dims))

    def give_slice(self, value: Value, op: ops.Slice, share: Term) -> None:
        """Slices that make up a static dim are joined, rather than each padded with zeros."""
        self._slices[value].append((op, share))

    def give_element(self, value: Value, op: ops.Get, share: Term) -> None:
        self._elements[value].append((op, share))

    def _sources(self, value: Value) -> Sequence[Value]:
        if isinstance(value.op, ops.Detach) or (self.is_region and value in self.inputs):
            return ()
        return [*value.operands, *(each for region in value.op.regions for each in region.captured)]

    def _dependent(self, outputs: Iterable[Value]) -> list[Value]:
        """The floats between the inputs and the outputs, each after its sources."""
        order, seen, pending = [], set(), [(value, False) for value in outputs]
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
        shares, runs = self._shares.pop(value, []), list[list[tuple[ops.Slice, Term]]]()
        for op, share in sorted(self._slices.pop(value, []), key=lambda each: each[0].start):
            fitting = (run for run in runs if run[-1][0].whole == op.whole and _end(run[-1][0]) <= op.start)
            if not (run := next(fitting, None)):
                runs.append(run := [])
            run.append((op, share))
        shares += [self._joined(value, run) for run in runs]
        if len(shares) > 1 and value.dtype in HALVES:
            shares = [share.cast("float32") for share in shares]
        return reduce(operator.add, shares).cast(value.dtype) if shares else None

    def _joined(self, value: Value, run: Sequence[tuple[ops.Slice, Term]]) -> Term:
        whole, pieces, end = run[0][0].whole, list[tuple[Dim, Term]](), 0
        for op, share in [*run, (ops.Slice(whole, whole, whole.size), None)]:
            if op.start > end:
                gap = Dim(op.start - end, name="gap")
                pieces.append((gap, Term.zeros(self.builder, value.type.replace([whole], [gap]))))
            pieces += [(op.part, share)] if share else []
            end = _end(op)
        parts, terms = zip(*pieces, strict=True)
        return run[0][1].new(ops.Concat(parts, whole), *terms)

    def _pass_on(self, value: Value, cotangent: Any) -> None:
        if (steps := softmax_steps(value)) and set(steps[1:-1]).isdisjoint(self.inputs):
            # As one step it needs no more than its own result, so the rest need not be kept.
            weights, (dim,) = self.term(value), steps[1].op.named_dims()
            self.give(steps[-1], (cotangent - cotangent.chain(weights).sum([dim])).chain(weights))
        elif self.can_defer(value):
            self.deferred.append((value, cotangent))
        elif type(value.op) in self.rules:
            self.rules[type(value.op)](self, value.op, value, cotangent)
        else:
            raise DimcError(f"dim.{value.op.mnemonic} has no gradient")


def _end(op: ops.Slice) -> int:
    return op.start + op.part.size
