"""Sharding propagation, which decides where each value of a program lies, before any of it is rewritten.

The layout shards the dims that it names. Shardings of static dims then propagate: forwards through every op that keeps
them, and backwards into a value if all its users want them, or into a parameter if any does.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dimc.format.mesh import DimSharding
from dimc.ir import ops
from dimc.ir.dims import DimExpr, with_outer_dims
from dimc.ir.graph import Argument, Block, Value
from dimc.ir.program import Program
from dimc.ir.traits import Trait
from dimc.passes.shard.layout import Layout, TensorSharding, extended, tensors, within
from dimc.passes.shard.rules import OpSharding, ShardingRules

# A loop or a branch, and the position of an element in its tuple.
TupleElement = tuple[Value, int]


class ShardingPropagation:
    """The sharding of each value of a program, which indexing by the value returns."""

    def __init__(self, program: Program, layout: Layout) -> None:
        self._layout = layout
        self._values = list(tensors(program))
        self._aliases = {
            value.op.dim: value.operands[0].op.dim
            for value in self._values
            if isinstance(value.op, ops.Bind) and isinstance(value.operands[0].op, ops.Length)
        }
        self.rules = ShardingRules(layout.mesh, self._original)
        self._owners: dict[Value, Value] = {}  # The loop or the branch of each tuple.
        self._members: dict[TupleElement, list[Value]] = defaultdict(list)
        self._whole_elements: set[TupleElement] = set()
        for body in program.functions.values():
            self._find_elements(body)
        self.parameters = {name: self._ruled(op.dims) for name, op in program.parameters().items()}
        self._of = {value: self._ruled(value.dims) for value in self._values}
        results = [result for body in program.functions.values() for result in body.results]
        # A cache's pool, as an argument and as a result, with the op that writes it. Each rank keeps its own part.
        writes = [each for each in results if isinstance(each.op, ops.Overwrite)]
        self._pools = {
            pool: each
            for each in writes
            if isinstance(each.operands[0].op, Argument)
            for pool in (each, each.operands[0])
        }
        self._returned = {*results} - self._pools.keys()
        self._spread()
        self._shard_derived_dims()
        # For each value that any rank can work out for itself, the shardings in which it is wanted.
        self.demands = self._find_demands()

    def _original(self, dim: DimExpr) -> DimExpr:
        return self._original(self._aliases[dim]) if dim in self._aliases else dim

    def _ruled(self, dims: Sequence[DimExpr]) -> TensorSharding:
        chosen = [dim for dim in dims if dim.root] + [dim for dim in dims if dim.is_dynamic()]
        return extended({}, ((dim, self._layout.dim_sharding(dim)) for dim in chosen))

    def __getitem__(self, value: Value) -> TensorSharding:
        if isinstance(value.op, ops.ReadParameter):
            return self.parameters[value.op.name]
        return {} if self._element_of(value) in self._whole_elements else self._of[value]

    def op_sharding(self, value: Value) -> OpSharding:
        if isinstance(value.op, ops.Store):
            return OpSharding([self.parameters[value.op.name]], {})
        if isinstance(value.op, ops.Bind | ops.Check | ops.Print):
            return OpSharding([{}], {})
        if value.op.regions:
            return OpSharding(self.handed_on(value.operands, value if isinstance(value.op, ops.While) else None), {})
        if element := self._element_of(value):
            return OpSharding([{}], self._in_element(element, value))
        return self.rules.choose(value, self[value], [self[operand] for operand in value.operands])

    def local_op_sharding(self, value: Value, wanted: TensorSharding) -> OpSharding:
        """The sharding of a value among `demands`. It needs no collective."""
        return self.rules.choose(value, wanted, [{} for _ in value.operands])

    def handed_on(self, values: Sequence[Value], control: Value | None) -> list[TensorSharding]:
        """Where the elements of a tuple lie, or without `control` a function's arguments or results."""
        if control:
            return [self._in_element((control, index), value) for index, value in enumerate(values)]
        return [self.op_sharding(self._pools[each]).result if each in self._pools else {} for each in values]

    def _element_of(self, value: Value) -> TupleElement | None:
        return (self._owners[value.operands[0]], value.op.index) if isinstance(value.op, ops.Get) else None

    def _find_elements(self, body: Block) -> None:
        """Collect the values that stand for each element of a loop's or a branch's tuple, a region's result first.

        An element stays whole if it holds lengths, or if those values differ in which axes are ragged.
        """
        for control in (value for value in body.walk() if value.op.regions):
            sides = [region.results for region in control.op.regions]
            if isinstance(control.op, ops.While):
                sides.append(control.operands)
            for side in sides:
                for index, member in enumerate(side):
                    self._members[control, index].append(member)
            for tuple_value in (control, *control.op.regions[0].arguments):
                self._owners[tuple_value] = control
                for get in body.users[tuple_value]:
                    if element := self._element_of(get):
                        self._members[element].append(get)
                        if any(isinstance(user.op, ops.Bind) for user in body.users[get]):
                            self._whole_elements.add(element)
        self._whole_elements.update(
            element for element, members in self._members.items() if len({*map(_nesting, members)}) > 1
        )

    def _in_element(self, element: TupleElement, member: Value) -> TensorSharding:
        first = self._members[element][0]
        if element in self._whole_elements:
            return {}
        return {member.dims[first.dims.index(dim)]: dim_sharding for dim, dim_sharding in self[first].items()}

    def _add(self, value: Value, dim_shardings: Iterable[tuple[DimExpr, DimSharding]]) -> bool:
        before = self[value]
        after = extended(
            before,
            ((dim, dim_sharding) for dim, dim_sharding in dim_shardings if dim.is_static() and dim in value.dims),
        )
        if isinstance(value.op, ops.ReadParameter):
            self.parameters[value.op.name] = after
        self._of[value] = after
        return len(self[value]) > len(before)

    def _offered(self, value: Value) -> Iterable[tuple[DimExpr, DimSharding]]:
        if isinstance(value.op, ops.Get):
            return self.op_sharding(value).result.items()
        if isinstance(value.op, ops.Rename) and value.op.old.root and self._layout.dim_sharding(value.op.old):
            held = {dim: dim_sharding for dim, dim_sharding in self[value.operands[0]].items() if dim != value.op.old}
            return self.rules.forward(value, held).items()  # An alias does not follow its original.
        shardings = filter(None, (self[operand] for operand in value.operands))
        return [item for sharding in shardings for item in self.rules.forward(value, sharding).items()]

    def _spread(self) -> None:
        changed = any(dim.is_static() for value in self._values for dim in self[value])
        while changed:
            changed = sum(self._add(value, self._offered(value)) for value in self._values) > 0
            wants: dict[Value, list[TensorSharding]] = {value: self._wanted_as_result(value) for value in self._values}
            for value in reversed(self._values):
                asked = [item for sharding in wants[value] for item in sharding.items()]
                if not isinstance(value.op, ops.ReadParameter):
                    asked = [item for item in asked if all(item in each.items() for each in wants[value])]
                changed |= self._add(value, asked)
                if not isinstance(value.op, ops.Get):
                    for operand, sharding in self._needs(value):
                        wants[operand].append(sharding)

    def _wanted_as_result(self, value: Value) -> list[TensorSharding]:
        """Ask for a value unsharded if a function returns it."""
        return [{}] if value in self._returned else []

    def _needs(self, value: Value) -> list[tuple[Value, TensorSharding]]:
        needs = list(zip(value.operands, self.op_sharding(value).operands, strict=True))
        for region in value.op.regions:
            needs += zip(region.results, self.handed_on(region.results, value), strict=True)
        return needs

    def _shard_derived_dims(self) -> None:
        """Shard each static dim such as `width//2` like its root, unless a reshape gives it a sharding of its own."""
        reshaped = {value.op.attributes().get("whole") for value in self._values if value.op.has(Trait.RESHAPE)}
        for value in self._values:
            derived = [dim for dim in value.dims if not dim.root and dim not in reshaped]
            self._add(
                value, [(dim, dim_sharding) for dim in derived if (dim_sharding := self._layout.dim_sharding(dim))]
            )

    def _find_demands(self) -> dict[Value, list[TensorSharding]]:
        """Find the values that each rank computes for itself, and the shardings in which they are needed.

        Inputs, positions, lengths and the integers that follow from them are never worth sending.
        """
        demands: dict[Value, list[TensorSharding]] = {}
        for value in self._values:
            is_cheap = value.op.has(Trait.REMATERIALIZABLE) or value.dtype in ("bool", "int32", "int64")
            is_cheap &= not value.op.has(Trait.NEVER_REMATERIALIZED) and value.dtype != "tuple"
            if is_cheap and all(operand in demands or not self[operand] for operand in value.operands):
                demands[value] = self._wanted_as_result(value)
        for value in reversed(self._values):
            rules = (self.local_op_sharding(value, wanted) for wanted in demands.get(value, ()))
            needs = [pair for op_sharding in rules for pair in zip(value.operands, op_sharding.operands, strict=True)]
            for operand, sharding in needs if value in demands else self._needs(value):
                if operand in demands and within(sharding, operand.dims) not in demands[operand]:
                    demands[operand].append(within(sharding, operand.dims))
        return demands


def _nesting(value: Value) -> tuple[frozenset[object], ...]:
    """Return, for each axis, the axes or the other dims that its lengths range over."""
    place = {dim: value.dims.index(dim) if dim in value.dims else dim for dim in with_outer_dims(value.dims)}
    return tuple(frozenset(place[outer] for outer in dim.over) for dim in value.dims)
