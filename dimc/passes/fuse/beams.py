"""Keeps a loop from copying its caches when each step reorders their rows, as beam search does.

Every timestep stays in the row in which it was written. An ancestry table says in which row each of a hypothesis's
timesteps lies, and only that table is reordered. Attention reads the cache through it. State that is the same in all
rows of a beam, such as an encoder's keys, leaves the loop altogether.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.kernels import KernelTable
from dimc.passes.fuse.fusion import Fusion, Refusal


@dataclass(frozen=True)
class _Ancestry:
    """What the caches that share a table have in common. The dims are those at the start of a step."""

    beam: DimExpr
    origin: Value  # For each row, the row that it continues.
    append: ops.Append
    lengths: Value
    first_axis: DimExpr  # What the growing dim is before the loop.

    def dims(self, axis: DimExpr) -> tuple[DimExpr, ...]:
        return (axis, *self.origin.dims)


def _beneath_transposes(value: Value) -> Value:
    while isinstance(value.op, ops.Broadcast) and len(value.dims) == len(value.operands[0].dims):
        value = value.operands[0]
    return value


def _reordering(body: Block, index: int) -> tuple[DimExpr, Value, Value] | None:
    """If a step ends by reordering the rows of this element, return along which dim, of what, and by which origins."""
    match _beneath_transposes(body.results[index]):
        case Value(ops.Gather((beam,)), (source, origin)) if beam.dimension and beam in origin.dims:
            if set(origin.dims) <= set(source.dims) and not any(beam in dim.over for dim in source.dims):
                return beam, _beneath_transposes(source), origin
    return None


def _element(body: Block, value: Value) -> int | None:
    """Which element of the state a value of the body is."""
    is_state = isinstance(value.op, ops.Get) and value.operands == body.arguments
    return value.op.index if is_state and isinstance(value.op, ops.Get) else None


def _is_alike_along(value: Value, beam: DimExpr) -> bool:
    while isinstance(value.op, ops.Broadcast) and beam in value.dims:
        value = value.operands[0]
    return beam not in value.dims


class ShareBeams(Fusion):
    """Rewrites each loop that reorders its caches, so that it reorders ancestry tables instead."""

    def __init__(self, old: Block, kernels: KernelTable, refusals: list[Refusal]) -> None:
        super().__init__(old, kernels, refusals)
        self._ancestries: dict[Value, dict[int, _Ancestry]] = {}  # Of each loop's caches.
        self._invariants: dict[Value, set[int]] = {}
        self._tables: dict[tuple[Value, _Ancestry], int] = {}  # Their places in each loop's state.
        self._loops = {each.op.body.arguments[0]: each for each in old.walk() if isinstance(each.op, ops.While)}
        self._appended: dict[Value, tuple[Value, Value]] = {}  # The cache and the table behind an old append.
        for loop in self._loops.values():
            self._plan(loop)

    @staticmethod
    def may_change(function: Block) -> bool:
        bodies = [value.op.body for value in function.walk() if isinstance(value.op, ops.While)]
        return any(_reordering(body, index) for body in bodies for index in range(len(body.results)))

    def _plan(self, loop: Value) -> None:
        """Find the elements of a loop's state that an ancestry table can stand for, and those that no beam changes."""
        (body,) = loop.op.regions
        self._ancestries[loop] = {}
        self._invariants[loop] = set()
        for index, first in enumerate(loop.operands):
            if not (found := _reordering(body, index)):
                continue
            beam, source, origin = found
            if _element(body, source) == index and source.dims == first.dims and _is_alike_along(first, beam):
                self._invariants[loop].add(index)
            elif isinstance(append := source.op, ops.Append) and self._is_cache(body, source, index):
                earlier, _, lengths = source.operands
                axis = earlier.dims.index(append.axis)
                is_steady = all(
                    old == new for old, new in zip(first.dims, earlier.dims, strict=True) if new != append.axis
                )
                if is_steady and append.axis not in origin.dims and set(lengths.dims) <= set(origin.dims) - {beam}:
                    ancestry = _Ancestry(beam, origin, append, lengths, first.dims[axis])
                    self._ancestries[loop][index] = ancestry
        for number, ancestry in enumerate(dict.fromkeys(self._ancestries[loop].values()), len(loop.operands)):
            self._tables[loop, ancestry] = number

    def _is_cache(self, body: Block, append: Value, index: int) -> bool:
        """Whether it extends the element, of which nothing else is read, and keeps the order of its dims."""
        earlier = append.operands[0]
        is_private = self.old.users[earlier] == [append] and earlier not in self.old.returned
        is_in_step = self.old.home[append] is body and body.results[index].dims == append.dims
        return _element(body, earlier) == index and is_private and is_in_step

    def handed_on(self, values: Sequence[Value], control: Value | None) -> list[Value]:
        """Return a loop's state, in which the tables are reordered in place of the caches."""
        if control not in self._ancestries:
            return super().handed_on(values, control)
        is_first = values is control.operands
        state = []
        tables: dict[_Ancestry, Value] = {}
        for index, value in enumerate(values):
            ancestry = self._ancestries[control].get(index)
            if index in self._invariants[control]:
                state.append(self.constant(False, "bool"))
            elif not ancestry or is_first:
                state += super().handed_on([value], control)
            if ancestry and is_first:
                tables[ancestry] = self.broadcast(
                    self.emit(ops.Iota(ancestry.beam)), ancestry.dims(ancestry.first_axis)
                )
            elif ancestry:
                cache, table = self._appended[_beneath_transposes(_beneath_transposes(value).operands[0])]
                state.append(self.broadcast(cache, value.dims))
                reordered = self.emit(ops.Gather((ancestry.beam,), masked=False), table, self.new(ancestry.origin))
                tables[ancestry] = self.broadcast(reordered, ancestry.dims(ancestry.append.longer))
        return [*state, *tables.values()]

    def rewrite(self, value: Value) -> Value | None:
        if isinstance(get := value.op, ops.Get):
            (state,) = value.operands
            loop = self._loops.get(state, state)
            if get.index in self._invariants.get(loop, ()):
                return self.new(loop.operands[get.index])
            ancestry = self._ancestries.get(loop, {}).get(get.index)
            if ancestry and state is loop:
                return self._after_loop(value, loop, ancestry)
        elif isinstance(value.op, ops.Append) and isinstance(get := value.operands[0].op, ops.Get):
            (state,) = value.operands[0].operands
            if state in self._loops and (ancestry := self._ancestries[self._loops[state]].get(get.index)):
                return self._extended(value, state, ancestry)
        return super().rewrite(value)

    def _table(self, loop: Value, state: Value, ancestry: _Ancestry, axis: DimExpr) -> Value:
        return self.emit(ops.Get(self._tables[loop, ancestry], ancestry.dims(axis), "int32"), self.new(state))

    def _in_order(self, cache: Value, table: Value, ancestry: _Ancestry) -> Value:
        return self.emit(ops.Gather((ancestry.beam,), masked=False), cache, table)

    def _extended(self, append: Value, state: Value, ancestry: _Ancestry) -> Value:
        """Extend the ancestry table by one step. A new timestep lies in its own row."""
        cache = self.emit(append.op, *map(self.new, append.operands))
        own_rows = self.broadcast(self.emit(ops.Iota(ancestry.beam)), ancestry.origin.dims)
        earlier = self._table(self._loops[state], state, ancestry, ancestry.append.axis)
        table = self.emit(ancestry.append, earlier, own_rows, self.new(ancestry.lengths))
        self._appended[append] = cache, table
        return self._in_order(cache, table, ancestry)

    def _after_loop(self, get: Value, loop: Value, ancestry: _Ancestry) -> Value:
        assert isinstance(get.op, ops.Get)
        axis = get.dims[loop.operands[get.op.index].dims.index(ancestry.first_axis)]
        return self._in_order(self.emit(get.op, self.new(loop)), self._table(loop, loop, ancestry, axis), ancestry)
