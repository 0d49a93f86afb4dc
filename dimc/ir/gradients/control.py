"""The gradients of branches and loops. Both compute their region again, and differentiate that.

A loop first runs once more to keep the state of each step, and then goes back through those steps.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from dimc.errors import DimcError
from dimc.format.dtypes import FLOATS
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.gradients.backward import BackwardPass
from dimc.ir.gradients.regions import Finished, Loop, element, replay
from dimc.ir.gradients.rules import padded, rule, scattered
from dimc.ir.gradients.terms import Term
from dimc.ir.graph import Block, Value
from dimc.ir.types import TensorType

# The cotangents of a tuple's elements, each with the op that read it.
Elements = Sequence[tuple[ops.Get, Term]]


def _cotangent(elements: Elements, index: int, dims: Sequence[DimExpr]) -> Term | None:
    """An element's cotangent, with its axes named `dims`."""
    cotangents = [g.renamed(dict(zip(get.dims, dims, strict=True))) for get, g in elements if get.index == index]
    return reduce(operator.add, cotangents).spread(dims) if cotangents else None


def _active_captures(backward: BackwardPass, op: ops.Control) -> list[Value]:
    return list(dict.fromkeys(each for region in op.regions for each in region.captured if backward.is_active(each)))


@rule
def _cond(backward: BackwardPass, op: ops.Cond, value: Value, elements: Elements) -> None:
    """Differentiate a branch, with a second branch that computes the taken side again."""
    builder = backward.builder
    inputs = _active_captures(backward, op)
    sides = []
    for region in op.regions:
        with builder.inside(builder.scope(is_loop=False)):
            results = enumerate(replay(builder, region, {}))
            seeds = [(result, g) for index, result in results if (g := _cotangent(elements, index, result.dims))]
            inner = BackwardPass(builder, backward.rules, set(inputs), is_region=True, in_loop=backward.in_loop)
            found = inner.run(seeds)
            cotangents = [found.get(each) or Term.zeros(builder, each.type) for each in inputs]
            sides.append(
                builder.finish([g.spread(each.dims).value for g, each in zip(cotangents, inputs, strict=True)])
            )
    reverse = builder.emit(ops.Cond(*sides), *value.operands)
    for index, each in enumerate(inputs):
        backward.accumulate(each, element(builder, reverse, index, each.type))


@dataclass(frozen=True)
class _GrowingState:
    """An element of a loop's state that only grows.

    In each step it is the prefix `so_far` of its `final` value along `whole`, so no step has to keep it.
    """

    final: Term
    whole: DimExpr
    so_far: DimExpr
    appends: Sequence[Value]
    is_read: bool


def _growing_state(backward: BackwardPass, loop: Value, get: Value | None, index: int) -> _GrowingState:
    """Analyse an element of a loop's state that only grows by appends."""
    (body,) = loop.op.regions
    chain = []
    link = body.results[index]
    while isinstance(link.op, ops.Append | ops.Broadcast | ops.Slice):
        chain.append(link)
        link = link.operands[0]
    appends = [each for each in chain if isinstance(each.op, ops.Append)]
    binds = {each.op.dim: each.operands[0] for each in body.values if isinstance(each.op, ops.Bind)}
    if link is not get or not appends or len(changing := [dim for dim in link.dims if dim in binds]) != 1:
        raise DimcError(
            f"the state {body.results[index].type} of this loop changes its dims, so it has no gradient; "
            "only a tensor that grows by rf.cum_concat_step has"
        )
    (so_far,) = changing
    lengths = backward.builder.emit(binds[so_far].op, loop)
    whole = backward.builder.dim_for("final", lengths, lambda: DimExpr(name=so_far.name, over=so_far.over))
    final = element(backward.builder, loop, index, link.type.replace([so_far], [whole]))
    is_read = any(user not in chain for each in (link, *chain) for user in body.users[each])
    return _GrowingState(final, whole, so_far, appends, is_read)


def _gets(body: Block) -> dict[int, Value]:
    return {each.op.index: each for each in body.users[body.arguments[0]] if isinstance(each.op, ops.Get)}


def _recorded(backward: BackwardPass, value: Value, kept: Sequence[int]) -> tuple[Finished, dict[int, int]]:
    """Run the loop once more, and return it with the place where it has stacked each of the `kept` elements."""
    builder = backward.builder
    (body,) = value.op.regions
    loop = Loop(builder, value.operands)
    gets = _gets(body)
    with builder.inside(loop.scope):
        known = {body.arguments[0]: loop.tuple_value}
        loop.following |= enumerate(map(backward.term, replay(builder, body, known)))
        stacks = {index: loop.stack(backward.term(known[gets[index]])) for index in kept}
    return loop.finish(), stacks


@rule
def _while(backward: BackwardPass, op: ops.While, value: Value, elements: Elements) -> None:
    if not op.is_scan:
        raise DimcError(
            "a while_loop has no gradient, since nothing bounds its steps; write it with rf.scan",
            where=str(value.location) if value.location else None,
        )
    _ReverseLoop(backward, value, elements).run()


class _ReverseLoop:
    """The loop that goes back through the steps of `value`."""

    def __init__(self, backward: BackwardPass, value: Value, elements: Elements) -> None:
        self.backward = backward
        self.builder = backward.builder
        self.value = value
        self.elements = elements
        (self.body,) = value.op.regions
        self.gets = _gets(self.body)
        self.fixed: list[int] = []
        self.growing_states: dict[int, _GrowingState] = {}
        for index, (first, result) in enumerate(zip(value.operands, self.body.results, strict=True)):
            if first.dims == result.dims == self.gets.get(index, first).dims:
                self.fixed.append(index)
            elif index in self.gets or any(get.index == index for get, _ in elements):
                self.growing_states[index] = _growing_state(backward, value, self.gets.get(index), index)
        self.forward, self.stacks = _recorded(backward, value, [index for index in self.fixed if index in self.gets])
        self.loop = Loop(self.builder, [self.forward.count.compare("gt", 0).value])
        self.carried: dict[int, tuple[int, Term]] = {}

    def last_cotangent(self, index: int) -> Term:
        type = (
            self.growing_states[index].final.value.type
            if index in self.growing_states
            else self.value.operands[index].type
        )
        return _cotangent(self.elements, index, type.dims) or Term.zeros(self.builder, type)

    def run(self) -> None:
        """Emit the loop that goes back through the steps, and hand its cotangents on."""
        backward = self.backward
        loop = self.loop
        assert isinstance(self.value.op, ops.Control)
        captures = _active_captures(backward, self.value.op)
        floats = [index for index in (*self.fixed, *self.growing_states) if self.value.operands[index].dtype in FLOATS]
        cotangents = {index: self.last_cotangent(index) for index in floats}
        with self.builder.inside(loop.scope):
            step = self.forward.count - 1 - loop.step
            loop.following[0] = step.compare("gt", 0)
            self.carried = {
                index: loop.carry(g)
                for index, g in cotangents.items()
                if index not in self.growing_states or self.growing_states[index].is_read
            }
            found, deferred = self.step(step, captures, cotangents | {i: g for i, (_, g) in self.carried.items()})
            totals = {each: self.carry_sum(each.type, found[each]) for each in captures if each in found}
            stacked = [
                (gather, [loop.stack(each) for each in (g, *map(backward.term, gather.operands[1:]))])
                for gather, g in deferred
            ]
        finished = loop.finish()
        for index in floats:
            first = self.value.operands[index]
            g = finished[self.carried[index][0]] if index in self.carried else None
            g = g or cotangents[index]
            if growing := self.growing_states.get(index):
                g = g.apply(ops.Slice(growing.whole, first.dims[growing.final.dims.index(growing.whole)]))
            backward.accumulate(first, g)
        for each, index in totals.items():
            backward.accumulate(each, finished[index])
        for gather, indices in stacked:
            assert isinstance(gather.op, ops.Gather)
            g, *at = (finished[index] for index in indices)
            backward.accumulate(gather.operands[0], scattered(g, gather.operands[0], gather.op.axes, at))

    def carry_sum(self, type: TensorType, cotangent: Term) -> int:
        """Add up a cotangent over the steps, and return its place in the loop's state."""
        index, so_far = self.loop.carry(Term.zeros(self.builder, type))
        self.loop.following[index] = (so_far + cotangent).spread(type.dims)
        return index

    def state_at(self, step: Term) -> dict[Value, Value]:
        """What the body's `get`s gave in that step."""
        read = ops.Gather((self.forward.steps,), masked=False)
        return {self.gets[index]: self.forward[stack].apply(read, step).value for index, stack in self.stacks.items()}

    def step(
        self, step: Term, captures: Sequence[Value], cotangents: dict[int, Term]
    ) -> tuple[dict[Value, Term], list[tuple[Value, Term]]]:
        """Differentiate one step. Gives the cotangents of the captured values, and the gathers that were put off."""
        outside = {dim for each in self.body.walk() for dim in each.dims if self.builder.is_bound(dim)}
        known = self.state_at(step)
        for index in self.growing_states:
            self.restore(index, known)
        results = replay(self.builder, self.body, known)
        seeds = []
        for index, g in cotangents.items():
            if growing := self.growing_states.get(index):
                seeds += self.timestep_seeds(growing, g, results[index], known)
            else:
                seeds.append((results[index], g))

        def can_defer(value: Value) -> bool:
            """Return whether a gather's cotangent can be scattered after the loop.

            One scatter after the loop costs what one in each step would.
            """
            return isinstance(value.op, ops.Gather) and value.operands[0] in captures and outside.issuperset(value.dims)

        state = {index: known[self.gets[index]] for index in self.carried if index in self.gets}
        inputs = {*captures, *state.values()}
        inner = BackwardPass(
            self.builder, self.backward.rules, inputs, is_region=True, in_loop=True, can_defer=can_defer
        )
        found = inner.run(seeds)
        for index, (place, g) in self.carried.items():
            cotangent = found.get(state[index]) if index in state else None
            if growing := self.growing_states.get(index):
                cotangent = g + padded(cotangent, ops.Slice(growing.whole, growing.so_far)) if cotangent else g
            self.loop.following[place] = (cotangent or g.like(0)).spread(g.dims)
        return found, inner.deferred

    def restore(self, index: int, known: dict[Value, Value]) -> None:
        """Enter a growing element into a step's `known` values, as a prefix of its final value."""
        growing = self.growing_states[index]
        (bind,) = (each for each in self.body.values if each.op == ops.Bind(growing.so_far))
        if bind not in known:
            known[bind] = self.builder.emit(bind.op, known[bind.operands[0]])
        known[self.gets[index]] = growing.final.apply(ops.Slice(growing.whole, growing.so_far)).value

    def timestep_seeds(
        self, growing: _GrowingState, g: Term, result: Value, known: dict[Value, Value]
    ) -> list[tuple[Value, Term]]:
        """Return the cotangents of one step's timesteps.

        A timestep's cotangent lies where the timestep does, unless its row had finished and dropped it.
        """
        (kept,) = result.type.without(g.dims)
        seeds = []
        for append in growing.appends:
            timestep, position = (self.backward.term(known.get(each, each)) for each in append.operands[1:])
            cotangent = g.apply(ops.Gather((growing.whole,), masked=False), position)
            seeds.append((timestep.value, cotangent.where(position.compare("lt", g.new(ops.Length(kept))))))
        return seeds
