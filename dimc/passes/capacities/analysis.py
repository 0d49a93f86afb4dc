"""Finds a bound for each dim that a function binds, by running the function on intervals.

An `Interval(below, above)` holds the numbers from `-below` to `above`, so both of its parts are upper bounds.

The bounds only size the buffers. The pass checks each size against its bound, so no result depends on them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from dimc.errors import DimcError
from dimc.format.caches import BY_ROW, PAGE_SIZE
from dimc.format.dtypes import INTEGERS
from dimc.format.manifest import Signature
from dimc.format.portable import FIRST_STEP_CAPACITY
from dimc.ir import ops
from dimc.ir.dims import DimExpr, Root
from dimc.ir.formulas import (
    UNBOUNDED,
    Bound,
    Variable,
    drift,
    greater,
    lesser,
    plus,
    substituted,
    times,
    without,
)
from dimc.ir.graph import Block, Value
from dimc.passes.capacities.conditions import Inequality, implied, inequalities
from dimc.passes.capacities.intervals import ANYTHING, BINARY, TRUTH, Interval, interval_of

STEP_CAPACITY = Variable("room")  # The steps that the caller allows a loop which the program does not limit closely.
_TRUE = Interval(-1, 1)


def size_of(dim: DimExpr, roots: Mapping[Root, Bound]) -> Interval:
    """Bound the size of a dim, given bounds on the roots that it is computed from."""

    def of_root(root: Root) -> Interval:
        return Interval(0, roots[root]) if root.size is None else number(root.size)

    def number(size: int) -> Interval:
        return Interval(-size, size)

    if dim.is_static():
        return number(dim.size)
    return dim.compute(of_root, number, lambda kind, a, b: BINARY[kind](a, b))


def capacity_of(dim: DimExpr, roots: Mapping[Root, Bound]) -> Bound:
    """The extent of a buffer along a dim. It is at least 1, which keeps every gather in bounds."""
    return greater(size_of(dim, roots).above, 1)


def stream_positions(body: Block, signature: Signature, roots: Mapping[Root, Bound]) -> dict[Value, Interval]:
    """The range of a cache's argument `position`. A stream lies within its pages, unless the older ones are freed."""
    if not any(cache.is_paged for cache in signature.caches):
        return {}
    position, *_, pages = body.arguments[len(signature.inputs) :][: len(BY_ROW) + 1]
    keeps_all = any(cache.is_paged and cache.keep is None for cache in signature.caches)
    return {position: Interval(0, times(roots[pages.dims[1].roots[0]], PAGE_SIZE)) if keeps_all else ANYTHING}


def find_bounds(body: Block, roots: Mapping[Root, Bound], arguments: Mapping[Value, Interval]) -> dict[Value, Bound]:
    """The bound of each `bind`. `roots` are the arguments' dims, and `arguments` what is known of their elements."""
    ranges = Ranges({}, dict(roots), dict(arguments), {})
    ranges.block(body)
    for bind, bound in ranges.binds.items():
        if bound == UNBOUNDED:
            raise _unbounded(bind)
    return ranges.binds


def _unbounded(bind: Value) -> DimcError:
    """Return the error for a dim that has no bound, at the line that makes its lengths."""
    assert isinstance(bind.op, ops.Bind)
    name = bind.op.dim.name
    lengths = bind
    match bind.operands:
        case (Value(ops.Binary("max"), (Value(ops.Reduce("max"), (ragged,)), _)),):  # Bound where it is first used.
            lengths = ragged
    is_carried = any(isinstance(each.op, ops.Get) for each in (lengths, *lengths.operands))
    which = "the dim that each step of the loop makes of it" if is_carried else "it"
    return DimcError(
        f"the xla target needs an upper bound on dim {name}, whose size comes from the data; give {which} one with "
        f"rf.Dim(..., name={name!r}, max=N), which a function that makes the dim takes as its out_dim",
        where=str(lengths.location) if lengths.location else None,
    )


@dataclass
class Ranges:
    """The intervals known at one point of a block. A region works on a copy, since its checks may never run."""

    binds: dict[Value, Bound]
    roots: dict[Root, Bound]
    values: dict[Value, Interval]
    tuples: dict[Value, Sequence[Interval]]

    def __getitem__(self, value: Value) -> Interval:
        return self.values.get(value, TRUTH if value.dtype == "bool" else ANYTHING)

    def block(self, block: Block, taken_as_true: Collection[Value] = ()) -> None:
        for value in block.values:
            self.visit(value)
            if value in taken_as_true:
                self.values[value] = _TRUE

    def visit(self, value: Value) -> None:
        """Note what is known after this value."""
        operands = [self[operand] for operand in value.operands]
        match value.op:
            case ops.Bind(dim) if dim.root:
                self.roots[dim.root] = greater(operands[0].above, 0)
                self.binds[value] = self.roots[dim.root]
            case ops.Check():
                for inequality in inequalities(implied(value.operands[0], everywhere=True)):
                    self.assume(inequality)
            case ops.While(body):
                self.tuples[value] = self._loop(body, operands)
            case ops.Cond(if_true, if_false):
                sides = [self.region(region).of_results(region) for region in (if_true, if_false)]
                self.tuples[value] = [a | b for a, b in zip(*sides, strict=True)]
            case ops.Get(index) if value.dtype != "bool":
                self.values[value] = self.tuples[value.operands[0]][index]
            case _:
                self.values[value] = interval_of(value, operands, lambda dim: size_of(dim, self.roots))

    def assume(self, known: Inequality) -> None:
        """Narrow both sides of an inequality that a check has made sure of."""
        small = self[known.small]
        large = self[known.large]
        for value, limit in (
            (known.small, Interval(above=plus(large.above, -known.margin))),
            (known.large, Interval(below=plus(small.below, -known.margin))),
        ):
            if not isinstance(value.op, ops.Constant):
                self.values[value] = self[value] & limit

    def region(self, region: Block, state: Sequence[Interval] = (), true: Collection[Value] = ()) -> "Ranges":
        """Analyse a region on a copy, with this `state` as its argument and the values in `true` taken as true."""
        tuples = self.tuples | dict.fromkeys(region.arguments, state)
        inner = replace(self, roots=dict(self.roots), values=dict(self.values), tuples=tuples)
        inner.block(region, true)
        return inner

    def of_results(self, region: Block) -> list[Interval]:
        return [self[result] for result in region.results]

    def _loop(self, body: Block, first: Sequence[Interval]) -> list[Interval]:
        """Bound a loop's results.

        One step on variables shows how far the state can move in a step, and how many steps there can be.
        """
        state = [
            Interval(Variable("below"), Variable("above")) if result.dtype in INTEGERS else ANYTHING
            for result in body.results
        ]
        recurrences = _Recurrences(state, first, self.region(body, state).of_results(body))
        steps = self._most_steps(body, state, first, recurrences.solve(UNBOUNDED))
        least = substituted(steps, lambda _: 1)
        if not isinstance(least, int) or least > FIRST_STEP_CAPACITY:
            steps = lesser(steps, STEP_CAPACITY)
        solved = recurrences.solve(greater(plus(steps, -1), 0))
        before_a_step = [Interval(_solved(each.below, solved), _solved(each.above, solved)) for each in state]
        last = self.region(body, before_a_step).of_results(body)
        return [a | b for a, b in zip(first, last, strict=True)]

    def _most_steps(
        self, body: Block, state: Sequence[Interval], first: Sequence[Interval], invariants: Mapping[Variable, Bound]
    ) -> Bound:
        """Bound a loop's number of steps.

        A loop goes on only while some inequality holds, so it ends if each step narrows the gap in that.
        """
        settled = implied(body.results[0], everywhere=False)
        true = {value for value, truth in settled if truth}
        # If a row that has finished stays so, one row is open in every step, and it is enough to follow that.
        stays_finished = any(isinstance(each.op, ops.Get) and body.results[each.op.index] in true for each in true)
        step = self.region(body, state, true if stays_finished else ())
        recurrences = _Recurrences(state, first, step.of_results(body))
        steps: Bound = UNBOUNDED
        for each in inequalities(settled):
            gap = plus(plus(step[each.large].above, step[each.small].below), -each.margin)
            for counter, start in recurrences.falling().items():
                closing = drift(_solved(gap, {**invariants, counter: counter}), counter)
                if closing and closing.floor is None:
                    # One step begins with no gap left, and one more finds it closed.
                    steps = lesser(steps, plus(plus(start, closing.rise), 2))
        return greater(steps, 1)


def _solved(bound: Bound, solutions: Mapping[Variable, Bound]) -> Bound:
    return substituted(bound, lambda variable: solutions.get(variable, variable))


class _Recurrences:
    """Holds, for each variable of a loop's state, its first value, and its next one as a formula in the variables."""

    def __init__(self, state: Sequence[Interval], first: Sequence[Interval], following: Sequence[Interval]) -> None:
        self._rules: dict[Variable, tuple[Bound, Bound]] = {}
        for now, start, then in zip(state, first, following, strict=True):
            if isinstance(now.below, Variable) and isinstance(now.above, Variable):
                self._rules[now.below] = start.below, then.below
                self._rules[now.above] = start.above, then.above

    def falling(self) -> dict[Variable, Bound]:
        """The variables that lose at least 1 in each step, with their first values."""
        drifts = {variable: drift(following, variable) for variable, (_, following) in self._rules.items()}
        return {
            variable: self._rules[variable][0]
            for variable, own in drifts.items()
            if own and own.floor is None and isinstance(own.rise, int) and own.rise < 0
        }

    def solve(self, steps: Bound) -> dict[Variable, Bound]:
        """Return bounds that hold for this many steps. A variable that depends on another is solved after it."""
        solutions: dict[Variable, Bound] = dict.fromkeys(self._rules, UNBOUNDED)
        while True:
            unsolved = [variable for variable, bound in solutions.items() if bound == UNBOUNDED]
            for variable in unsolved:
                solutions[variable] = self._solve(variable, solutions, steps)
            if all(solutions[variable] == UNBOUNDED for variable in unsolved):
                return solutions

    def _solve(self, variable: Variable, solutions: Mapping[Variable, Bound], steps: Bound) -> Bound:
        first, following = self._rules[variable]
        following = _solved(following, {**solutions, variable: variable})
        bound = greater(first, without(following, variable))
        if own := drift(following, variable):
            start = first if own.floor is None else greater(first, own.floor)
            bound = lesser(bound, plus(start, times(greater(own.rise, 0), steps)))
        return bound
