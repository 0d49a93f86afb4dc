"""The gradients of branches and loops. Both compute their region again, and sweep through that.

A loop first runs once more to keep the state of each step, and then goes back through those steps.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from dimc.errors import DimcError
from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.gradients.regions import Finished, Loop, element, replay
from dimc.ir.gradients.rules import padded, rule, scattered
from dimc.ir.gradients.sweep import Sweep
from dimc.ir.gradients.terms import Term
from dimc.ir.graph import Block, Value
from dimc.ir.types import TensorType
from dimc.runtime.dtypes import FLOATS

# The cotangents of a tuple's elements, each with the op that read it.
Elements = Sequence[tuple[ops.Get, Term]]


def _cotangent(elements: Elements, index: int, dims: Sequence[Dim]) -> Term | None:
    """An element's cotangent, with its axes named `dims`."""
    shares = [g.renamed(dict(zip(get.dims, dims, strict=True))) for get, g in elements if get.index == index]
    return reduce(operator.add, shares).spread(dims) if shares else None


def _active_captures(sweep: Sweep, op: ops.Control) -> list[Value]:
    return list(dict.fromkeys(each for region in op.regions for each in region.captured if sweep.is_active(each)))


@rule
def _cond(sweep: Sweep, op: ops.Cond, value: Value, elements: Elements) -> None:
    builder, inputs, sides = sweep.builder, _active_captures(sweep, op), []
    for region in op.regions:
        with builder.inside(builder.scope(is_loop=False)):
            results = enumerate(replay(builder, region, {}))
            seeds = [(result, g) for index, result in results if (g := _cotangent(elements, index, result.dims))]
            found = Sweep(builder, sweep.rules, set(inputs), is_region=True, in_loop=sweep.in_loop).run(seeds)
            shares = [found.get(each) or Term.zeros(builder, each.type) for each in inputs]
            sides.append(builder.finish([g.spread(each.dims).value for g, each in zip(shares, inputs, strict=True)]))
    backward = builder.emit(ops.Cond(*sides), *value.operands)
    for index, each in enumerate(inputs):
        sweep.give(each, element(builder, backward, index, each.type))


@dataclass(frozen=True)
class _History:
    """State that only grows. At each step it is the start of its final value, so no step has to keep it."""

    final: Term
    whole: Dim
    so_far: Dim
    appends: Sequence[Value]
    is_read: bool


def _history(sweep: Sweep, loop: Value, get: Value | None, index: int) -> _History:
    (body,), chain = loop.op.regions, []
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
    lengths = sweep.builder.emit(binds[so_far].op, loop)
    whole = sweep.builder.dim_for("final", lengths, lambda: Dim(name=so_far.name, over=so_far.over))
    final = element(sweep.builder, loop, index, link.type.replace([so_far], [whole]))
    is_read = any(user not in chain for each in (link, *chain) for user in body.users[each])
    return _History(final, whole, so_far, appends, is_read)


def _gets(body: Block) -> dict[int, Value]:
    return {each.op.index: each for each in body.users[body.arguments[0]] if isinstance(each.op, ops.Get)}


def _recorded(sweep: Sweep, value: Value, kept: Sequence[int]) -> tuple[Finished, dict[int, int]]:
    """The loop once more, and where it has stacked each of the `kept` elements."""
    builder, (body,) = sweep.builder, value.op.regions
    loop, gets = Loop(builder, value.operands), _gets(body)
    with builder.inside(loop.scope):
        known = {body.arguments[0]: loop.bundle}
        loop.following |= enumerate(map(sweep.term, replay(builder, body, known)))
        stacks = {index: loop.stack(sweep.term(known[gets[index]])) for index in kept}
    return loop.finish(), stacks


@rule
def _while(sweep: Sweep, op: ops.While, value: Value, elements: Elements) -> None:
    if not op.is_scan:
        raise DimcError(
            "a while_loop has no gradient, since nothing bounds its steps; write it with rf.scan",
            where=str(value.location) if value.location else None,
        )
    _Backward(sweep, value, elements).run()


class _Backward:
    """The loop that goes back through the steps of `value`."""

    def __init__(self, sweep: Sweep, value: Value, elements: Elements) -> None:
        self.sweep, self.builder, self.value, self.elements = sweep, sweep.builder, value, elements
        (self.body,) = value.op.regions
        self.gets = _gets(self.body)
        self.fixed, self.histories = list[int](), dict[int, _History]()
        for index, (first, result) in enumerate(zip(value.operands, self.body.results, strict=True)):
            if first.dims == result.dims == self.gets.get(index, first).dims:
                self.fixed.append(index)
            elif index in self.gets or any(get.index == index for get, _ in elements):
                self.histories[index] = _history(sweep, value, self.gets.get(index), index)
        self.forward, self.stacks = _recorded(sweep, value, [index for index in self.fixed if index in self.gets])
        self.loop = Loop(self.builder, [self.forward.count.compare("gt", 0).value])
        self.carried: dict[int, tuple[int, Term]] = {}

    def last_cotangent(self, index: int) -> Term:
        type = self.histories[index].final.value.type if index in self.histories else self.value.operands[index].type
        return _cotangent(self.elements, index, type.dims) or Term.zeros(self.builder, type)

    def run(self) -> None:
        sweep, loop = self.sweep, self.loop
        assert isinstance(self.value.op, ops.Control)
        captures = _active_captures(sweep, self.value.op)
        floats = [index for index in (*self.fixed, *self.histories) if self.value.operands[index].dtype in FLOATS]
        cotangents = {index: self.last_cotangent(index) for index in floats}
        with self.builder.inside(loop.scope):
            step = self.forward.count - 1 - loop.step
            loop.following[0] = step.compare("gt", 0)
            self.carried = {
                index: loop.carry(g)
                for index, g in cotangents.items()
                if index not in self.histories or self.histories[index].is_read
            }
            found, deferred = self.step(step, captures, cotangents | {i: g for i, (_, g) in self.carried.items()})
            totals = {each: self.accumulate(each.type, found[each]) for each in captures if each in found}
            stacked = [
                (gather, [loop.stack(each) for each in (g, *map(sweep.term, gather.operands[1:]))])
                for gather, g in deferred
            ]
        finished = loop.finish()
        for index in floats:
            first, g = self.value.operands[index], finished[self.carried[index][0]] if index in self.carried else None
            g = g or cotangents[index]
            if history := self.histories.get(index):
                g = g.apply(ops.Slice(history.whole, first.dims[history.final.dims.index(history.whole)]))
            sweep.give(first, g)
        for each, index in totals.items():
            sweep.give(each, finished[index])
        for gather, indices in stacked:
            assert isinstance(gather.op, ops.Gather)
            g, *at = (finished[index] for index in indices)
            sweep.give(gather.operands[0], scattered(g, gather.operands[0], gather.op.axes, at))

    def accumulate(self, type: TensorType, share: Term) -> int:
        index, so_far = self.loop.carry(Term.zeros(self.builder, type))
        self.loop.following[index] = (so_far + share).spread(type.dims)
        return index

    def state_at(self, step: Term) -> dict[Value, Value]:
        """What the body's `get`s gave in that step."""
        read = ops.Gather((self.forward.steps,), masked=False)
        return {self.gets[index]: self.forward[stack].apply(read, step).value for index, stack in self.stacks.items()}

    def step(
        self, step: Term, captures: Sequence[Value], cotangents: dict[int, Term]
    ) -> tuple[dict[Value, Term], list[tuple[Value, Term]]]:
        """Sweep through one step. Gives the shares of the captured values, and the gathers that were put off."""
        outside = {dim for each in self.body.walk() for dim in each.dims if self.builder.is_bound(dim)}
        known = self.state_at(step)
        for index in self.histories:
            self.restore(index, known)
        results, seeds = replay(self.builder, self.body, known), []
        for index, g in cotangents.items():
            if history := self.histories.get(index):
                seeds += self.frame_seeds(history, g, results[index], known)
            else:
                seeds.append((results[index], g))

        def can_defer(value: Value) -> bool:
            """One scatter after the loop costs what one in each step would."""
            return isinstance(value.op, ops.Gather) and value.operands[0] in captures and outside.issuperset(value.dims)

        state = {index: known[self.gets[index]] for index in self.carried if index in self.gets}
        inner = Sweep(self.builder, self.sweep.rules, {*captures, *state.values()}, True, True, can_defer)
        found = inner.run(seeds)
        for index, (place, g) in self.carried.items():
            share = found.get(state[index]) if index in state else None
            if history := self.histories.get(index):
                share = g + padded(share, ops.Slice(history.whole, history.so_far)) if share else g
            self.loop.following[place] = (share or g.like(0)).spread(g.dims)
        return found, inner.deferred

    def restore(self, index: int, known: dict[Value, Value]) -> None:
        history = self.histories[index]
        (bind,) = (each for each in self.body.values if each.op == ops.Bind(history.so_far))
        if bind not in known:
            known[bind] = self.builder.emit(bind.op, known[bind.operands[0]])
        known[self.gets[index]] = history.final.apply(ops.Slice(history.whole, history.so_far)).value

    def frame_seeds(
        self, history: _History, g: Term, result: Value, known: dict[Value, Value]
    ) -> list[tuple[Value, Term]]:
        """A frame's cotangent lies where the frame does, unless its row had finished and dropped it."""
        (kept,) = result.type.without(g.dims)
        seeds = []
        for append in history.appends:
            frame, position = (self.sweep.term(known.get(each, each)) for each in append.operands[1:])
            share = g.apply(ops.Gather((history.whole,), masked=False), position)
            seeds.append((frame.value, share.where(position.compare("lt", g.new(ops.Length(kept))))))
        return seeds
