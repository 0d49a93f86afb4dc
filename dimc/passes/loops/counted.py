"""Gives each counted loop its `steps`, so that a GPU can run it without asking the host after each one.

The loop keeps only the state that is needed and does not follow from the step's number. What it stacks no longer grows,
but is written into a tensor with a cell for each step, and a spare one for steps beyond the last.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from dimc.ir import ops
from dimc.ir.builder import Scope
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value, postorder
from dimc.ir.rewrite import Rewriter
from dimc.ir.traits import Trait
from dimc.ir.types import TUPLE
from dimc.passes.loops.induction import Induction, induction_of, unbroadcast


def count_loops(function: Block) -> Block:
    loops = {value: loop for value in function.walk() if (loop := _counted(function, value))}
    return _CountLoops(function, loops).run() if loops else function


@dataclass(eq=False)
class _CountedLoop:
    """The analysis of a loop whose steps can be counted.

    `timesteps` has what a step adds to each stack, and `wanted` what is read after the loop. Both go by
    *place*, which is a position in the loop's state.
    """

    value: Value
    induction: Induction
    timesteps: dict[int, Value]
    wanted: set[int]
    # For a loop that only repeats this one, the place here of each of its own.
    repeats: dict[Value, Mapping[int, int]] = field(default_factory=dict)

    @property
    def body(self) -> Block:
        return self.induction.body

    def is_derived(self, place: int | None) -> bool:
        return place == 0 or place in self.induction.counters or place in self.induction.flags

    def needed(self) -> tuple[list[int], list[Value]]:
        """The places that must be carried, and the values that a step computes."""
        carried = {place for place in self.wanted if place not in self.timesteps and not self.is_derived(place)}
        pending = [
            self.timesteps.get(place) or self.body.results[place] for place in carried | self.wanted & {*self.timesteps}
        ]
        pending += [each for each in self.body.values if isinstance(each.op, ops.Check)]
        found: set[Value] = set()
        while pending:
            if (value := pending.pop()) in self.body.home and value not in found:
                found.add(value)
                pending += value.operands
                place = self.induction.place_of(value)
                if place is not None and not self.is_derived(place):
                    carried.add(place)
                    pending.append(self.body.results[place])
        return sorted(carried), [each for each in self.body.values if each in found]

    def absorb(self, other: "_CountedLoop") -> bool:
        """Take over a loop that runs the same steps again to stack their state, as a gradient's does."""
        own = len(self.value.operands)
        if other.value.operands[:own] != self.value.operands:
            return False
        numbers: dict[Hashable, int] = {}
        mine, theirs = (_numbered(each.body, numbers) for each in (self, other))
        alike = {number: value for value, number in mine.items()}
        extra = {place for place in other.wanted if place >= own and place not in other.induction.counters}
        if [*map(mine.get, self.body.results)] != [*map(theirs.get, other.body.results[:own])] or not all(
            place in other.timesteps and theirs[other.timesteps[place]] in alike for place in extra
        ):
            return False
        places = {place: place if place < own else min(self.induction.counters) for place in other.wanted}
        for place in sorted(extra):
            places[place] = max([own - 1, *self.timesteps]) + 1
            self.timesteps[places[place]] = alike[theirs[other.timesteps[place]]]
        self.wanted.update(places.values())
        self.repeats[other.value] = places
        return True


def _numbered(body: Block, numbers: dict[Hashable, int]) -> dict[Value, int]:
    """Value numbering, across the bodies that share `numbers`."""
    found = {body.arguments[0]: -1} | {each: numbers.setdefault(each, len(numbers)) for each in body.captured}
    for value in body.values:
        found[value] = numbers.setdefault((value.op, *map(found.get, value.operands)), len(numbers))
    return found


def _counted(function: Block, value: Value) -> _CountedLoop | None:
    """Analyse a loop, or return None unless its steps can run without the host."""
    if not (induction := induction_of(value)):
        return None
    body = induction.body
    timesteps = {}
    for place, result in enumerate(body.results):
        match unbroadcast(result):
            case Value(ops.Append(), (earlier, timestep, lengths)) if induction.is_step(lengths):
                if induction.place_of(unbroadcast(earlier)) == place:
                    timesteps[place] = timestep
    wanted = {each.op.index for each in function.users[value] if isinstance(each.op, ops.Get)}
    loop = _CountedLoop(value, induction, timesteps, wanted)
    carried, needed = loop.needed()
    inside = {each.op.dim.root for each in body.values if isinstance(each.op, ops.Bind)}
    keeps_dims = all(body.results[place].dims == value.operands[place].dims for place in carried) and not any(
        root in inside for each in needed for dim in (*each.dims, *each.op.named_dims()) for root in dim.roots
    )
    # The host takes part in any other effect, and in a further loop or a branch.
    needs_host = any(
        each.op.regions or (each.op.is_effect and not isinstance(each.op, ops.Check | ops.Bind)) for each in body.values
    )
    return loop if keeps_dims and not needs_host else None


class _CountLoops(Rewriter):
    """Rewrites the loops that can be counted, and the reads of their results."""

    def __init__(self, old: Block, loops: Mapping[Value, _CountedLoop]) -> None:
        super().__init__(old)
        self._loops: dict[Value, _CountedLoop] = {}
        for value, loop in loops.items():
            siblings = [each for each in self._loops.values() if old.home[each.value] is old.home[value]]
            self._loops[value] = next((each for each in siblings if each.absorb(loop)), loop)
        self._counts: dict[Value, Value] = {}
        self._gets: dict[Value, Mapping[int, ops.Get]] = {}

    def _control(self, value: Value) -> Value:
        if not (loop := self._loops.get(value)):
            return super()._control(value)
        return self._counted(loop) if loop.value is value else self.new(loop.value)

    def rewrite(self, value: Value) -> Value | None:
        if not (isinstance(value.op, ops.Get) and (loop := self._loops.get(value.operands[0]))):
            return super().rewrite(value)
        place = loop.repeats.get(value.operands[0], {}).get(value.op.index, value.op.index)
        if loop.is_derived(place):
            return self._derived(loop, place, self._counts[loop.value], value)
        element = self.emit(self._gets[loop.value][place], self.new(loop.value))
        if place not in loop.timesteps:
            return element
        (timesteps,) = value.type.without(element.dims)
        return self.emit(ops.Slice(element.dims[0], timesteps), element)

    def _count(self, induction: Induction) -> Value:
        count = self.new(induction.limit)
        for join in induction.joins:
            if isinstance(join.op, ops.Reduce):
                count = self.emit(join.op, self.broadcast(count, join.operands[0].dims))
            else:
                count = self.emit(join.op, self.new(join.operands[0]), count, self.constant(0, "int32"))
        return self.binary("max", count, 0)

    def _derived(self, loop: _CountedLoop, place: int, step: Value, get: Value) -> Value:
        """The state at a place that follows from the step's number."""
        if place in loop.induction.counters:
            return step
        limit = self.new(loop.induction.limit) if place else self._counts[loop.value]
        return self.broadcast(self.emit(ops.Compare("lt"), step, limit), get.dims)

    def _in_step(self, loop: _CountedLoop, values: Iterable[Value], step: Value, known: dict[Value, Value]) -> None:
        """Compute values of the body that are not yet `known`."""
        for value in (each for each in values if each not in known):
            self.location = value.location
            operands = [known.get(each) or self.replacements.get(each, each) for each in value.operands]
            if (place := loop.induction.place_of(value)) is not None:
                known[value] = self._derived(loop, place, step, value)
            elif isinstance(value.op, ops.Check):
                has_ended = self.emit(ops.Compare("ge"), step, self._counts[loop.value])
                self.emit(value.op, self.binary("or", operands[0], has_ended))
            else:
                known[value] = self.emit(value.op, *operands)

    def _counted(self, loop: _CountedLoop) -> Value:
        """Emit the loop with its number of steps, and with stacks of a fixed size."""
        count = self._count(loop.induction)
        self._counts[loop.value] = count
        if isinstance(count.op, ops.Constant):
            steps = DimExpr(int(count.op.value.array), name="steps")
        else:
            steps = self.dim_for("steps", count, lambda: DimExpr(name="steps"))
        if steps.is_dynamic():
            count = self.emit(ops.Length(steps))  # It stays within the stacks even after a check has failed.
        carried, needed = loop.needed()
        stacked = sorted(loop.wanted & {*loop.timesteps})
        prefetched, ahead = _prefetched(loop, needed)

        def read_ahead(step: Value) -> list[Value]:
            known: dict[Value, Value] = {}
            self._in_step(loop, ahead, step, known)
            return [self.broadcast(known[each], each.dims) for each in prefetched]

        zero = self.constant(0, "int32")
        first = [self.emit(ops.Compare("lt"), zero, count), zero]
        first += self.handed_on([loop.value.operands[place] for place in carried], loop.value)
        for timestep in (loop.timesteps[place] for place in stacked):
            first.append(self.broadcast(self.constant(0, timestep.dtype), [steps + 1, *timestep.dims]))
        first += read_ahead(zero)
        gets = [ops.Get(index, each.dims, each.dtype) for index, each in enumerate(first)]
        self._gets[loop.value] = dict(zip([*carried, *stacked], gets[2:], strict=False))
        with self.inside(Scope(is_loop=True)):
            argument = self.argument(TUPLE)
            _, step, *others = (self.emit(get, argument) for get in gets)
            state = dict(zip([*carried, *stacked], others, strict=False))
            known = dict(zip(prefetched, others[len(state) :], strict=True))
            known |= {each: state[at] for each in needed if (at := loop.induction.place_of(each)) in state}
            self._in_step(loop, needed, step, known)
            is_real = self.emit(ops.Compare("lt"), step, count)
            following = self.emit(ops.Select(), is_real, self.binary("add", step, 1), step)
            results = [self.emit(ops.Compare("lt"), following, count), following]
            for place, earlier in state.items():
                result = loop.timesteps[place] if place in stacked else loop.body.results[place]
                result = known.get(result) or self.new(result)
                if place in stacked:
                    results.append(self.emit(ops.Overwrite(steps + 1, ()), earlier, result, step))
                else:
                    results.append(self.broadcast(self.emit(ops.Select(), is_real, result, earlier), earlier.dims))
            body = self.finish([*results, *read_ahead(following)])
        self.location = loop.value.location
        return self.emit(ops.While(body, is_scan=True, steps=(steps,)), *first)


def _prefetched(loop: _CountedLoop, needed: Iterable[Value]) -> tuple[list[Value], list[Value]]:
    """The timesteps that a contraction reads, and all that they are made of.

    The step before reads them along with its own elementwise ops, which saves a launch.
    """
    home = loop.body.home
    by_step: dict[Value, None] = {}
    timesteps: dict[Value, None] = {}
    for value in needed:
        inner = [each for each in value.operands if each in home]
        is_timestep = isinstance(value.op, ops.Gather) and value.operands[0] not in home
        is_cheap = is_timestep or isinstance(value.op, ops.Elementwise) or value.op.has(Trait.VIEW)
        if loop.is_derived(loop.induction.place_of(value)) or (is_cheap and inner and by_step.keys() >= {*inner}):
            by_step[value] = None
        elif isinstance(value.op, ops.Contraction):
            timesteps |= dict.fromkeys(each for each in inner if each in by_step and each.dims)
    parts = {part for each in timesteps for part in postorder(each, lambda value: by_step.keys() & value.operands)}
    return [*timesteps], [each for each in by_step if each in parts]
