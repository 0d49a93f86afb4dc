"""Decides where each value of a program lies, before any of it is rewritten.

The rules cut the dims that they name. Cuts of static dims then spread: forwards through every op that keeps them, and
backwards into a value if all its users want them, or into a parameter if any does.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dimc.ir import ops
from dimc.ir.dims import Dim, with_outer_dims
from dimc.ir.graph import Block, Value
from dimc.ir.program import Program
from dimc.ir.traits import Trait
from dimc.passes.shard.layout import Layout, Placement, extended, tensors, within
from dimc.passes.shard.ways import Way, Ways
from dimc.runtime.mesh import Cut

# A loop or a branch, and the position of an element in its tuple.
Slot = tuple[Value, int]


class Placements:
    def __init__(self, program: Program, layout: Layout) -> None:
        self._layout, self._values = layout, list(tensors(program))
        self._aliases = {
            value.op.dim: value.operands[0].op.dim
            for value in self._values
            if isinstance(value.op, ops.Bind) and isinstance(value.operands[0].op, ops.Length)
        }
        self.ways = Ways(layout.mesh, self._original)
        self._owners: dict[Value, Value] = {}  # The loop or the branch of each tuple.
        self._members: dict[Slot, list[Value]] = defaultdict(list)
        self._whole_slots: set[Slot] = set()
        for body in program.functions.values():
            self._find_slots(body)
        self.parameters = {name: self._ruled(op.dims) for name, op in program.parameters().items()}
        self._of = {value: self._ruled(value.dims) for value in self._values}
        self._returned = {result for body in program.functions.values() for result in body.results}
        self._spread()
        self._cut_derived_dims()
        # For each value that any rank can work out for itself, the placements in which it is wanted.
        self.demands = self._find_demands()

    def _original(self, dim: Dim) -> Dim:
        return self._original(self._aliases[dim]) if dim in self._aliases else dim

    def _ruled(self, dims: Sequence[Dim]) -> Placement:
        chosen = [dim for dim in dims if dim.root] + [dim for dim in dims if dim.is_dynamic()]
        return extended({}, ((dim, self._layout.cut(dim)) for dim in chosen))

    def __getitem__(self, value: Value) -> Placement:
        if isinstance(value.op, ops.Parameter):
            return self.parameters[value.op.name]
        return {} if self._slot_of(value) in self._whole_slots else self._of[value]

    def way(self, value: Value) -> Way:
        if isinstance(value.op, ops.Store):
            return Way([self.parameters[value.op.name]], {})
        if isinstance(value.op, ops.Bind | ops.Check | ops.Print):
            return Way([{}], {})
        if value.op.regions:
            return Way(self.handed_on(value.operands, value if isinstance(value.op, ops.While) else None), {})
        if slot := self._slot_of(value):
            return Way([{}], self._in_slot(slot, value))
        return self.ways.choose(value, self[value], [self[operand] for operand in value.operands])

    def local_way(self, value: Value, wanted: Placement) -> Way:
        """The way of a value among `demands`. It needs no collective."""
        return self.ways.choose(value, wanted, [{} for _ in value.operands])

    def handed_on(self, values: Sequence[Value], control: Value | None) -> list[Placement]:
        """Where the elements of a tuple lie. What a function returns is whole."""
        return [self._in_slot((control, index), value) if control else {} for index, value in enumerate(values)]

    def _slot_of(self, value: Value) -> Slot | None:
        return (self._owners[value.operands[0]], value.op.index) if isinstance(value.op, ops.Get) else None

    def _find_slots(self, body: Block) -> None:
        """Each tuple's members, a region's result first. Lengths stay whole, as do axes that change their kind."""
        for control in (value for value in body.walk() if value.op.regions):
            sides = [region.results for region in control.op.regions]
            for side in [*sides, *[control.operands] * isinstance(control.op, ops.While)]:
                for index, member in enumerate(side):
                    self._members[control, index].append(member)
            for bundle in (control, *control.op.regions[0].arguments):
                self._owners[bundle] = control
                for get in body.users[bundle]:
                    if slot := self._slot_of(get):
                        self._members[slot].append(get)
                        if any(isinstance(user.op, ops.Bind) for user in body.users[get]):
                            self._whole_slots.add(slot)
        self._whole_slots.update(slot for slot, members in self._members.items() if len({*map(_nesting, members)}) > 1)

    def _in_slot(self, slot: Slot, member: Value) -> Placement:
        first = self._members[slot][0]
        if slot in self._whole_slots:
            return {}
        return {member.dims[first.dims.index(dim)]: cut for dim, cut in self[first].items()}

    def _add(self, value: Value, cuts: Iterable[tuple[Dim, Cut]]) -> bool:
        before = self[value]
        after = extended(before, ((dim, cut) for dim, cut in cuts if dim.is_static() and dim in value.dims))
        if isinstance(value.op, ops.Parameter):
            self.parameters[value.op.name] = after
        self._of[value] = after
        return len(self[value]) > len(before)

    def _offered(self, value: Value) -> Iterable[tuple[Dim, Cut]]:
        if isinstance(value.op, ops.Get):
            return self.way(value).result.items()
        if isinstance(value.op, ops.Rename) and value.op.old.root and self._layout.cut(value.op.old):
            held = {dim: cut for dim, cut in self[value.operands[0]].items() if dim != value.op.old}
            return self.ways.forward(value, held).items()  # An alias does not follow its original.
        placements = filter(None, (self[operand] for operand in value.operands))
        return [item for placement in placements for item in self.ways.forward(value, placement).items()]

    def _spread(self) -> None:
        changed = any(dim.is_static() for value in self._values for dim in self[value])
        while changed:
            changed = sum(self._add(value, self._offered(value)) for value in self._values) > 0
            wants: dict[Value, list[Placement]] = {value: [{}] * (value in self._returned) for value in self._values}
            for value in reversed(self._values):
                asked = [item for placement in wants[value] for item in placement.items()]
                if not isinstance(value.op, ops.Parameter):
                    asked = [item for item in asked if all(item in each.items() for each in wants[value])]
                changed |= self._add(value, asked)
                for operand, placement in () if isinstance(value.op, ops.Get) else self._needs(value):
                    wants[operand].append(placement)

    def _needs(self, value: Value) -> list[tuple[Value, Placement]]:
        needs = list(zip(value.operands, self.way(value).operands, strict=True))
        for region in value.op.regions:
            needs += zip(region.results, self.handed_on(region.results, value), strict=True)
        return needs

    def _cut_derived_dims(self) -> None:
        """A static dim such as `width//2` follows its root, unless it is reshaped, which has its own cuts."""
        reshaped = {value.op.attributes().get("whole") for value in self._values if value.op.has(Trait.RESHAPE)}
        for value in self._values:
            derived = [dim for dim in value.dims if not dim.root and dim not in reshaped]
            self._add(value, [(dim, cut) for dim in derived if (cut := self._layout.cut(dim))])

    def _find_demands(self) -> dict[Value, list[Placement]]:
        """Inputs, positions, lengths and the integers that follow from them are never worth sending."""
        demands: dict[Value, list[Placement]] = {}
        for value in self._values:
            is_cheap = value.op.has(Trait.REMATERIALIZABLE) or value.dtype in ("bool", "int32", "int64")
            is_cheap &= not value.op.has(Trait.NEVER_REMATERIALIZED) and value.dtype != "tuple"
            if is_cheap and all(operand in demands or not self[operand] for operand in value.operands):
                demands[value] = [{}] * (value in self._returned)
        for value in reversed(self._values):
            ways = (self.local_way(value, wanted) for wanted in demands.get(value, ()))
            needs = [pair for way in ways for pair in zip(value.operands, way.operands, strict=True)]
            for operand, placement in needs if value in demands else self._needs(value):
                if operand in demands and within(placement, operand.dims) not in demands[operand]:
                    demands[operand].append(within(placement, operand.dims))
        return demands


def _nesting(value: Value) -> tuple[frozenset[object], ...]:
    """For each axis, the axes or the other dims that its lengths range over."""
    place = {dim: value.dims.index(dim) if dim in value.dims else dim for dim in with_outer_dims(value.dims)}
    return tuple(frozenset(place[outer] for outer in dim.over) for dim in value.dims)
