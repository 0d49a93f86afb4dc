"""Rewrites a function without ragged dims over capacities, and masks what lies beyond a true size where it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

from dimc.ir import ops
from dimc.ir.builder import Scope
from dimc.ir.dims import DimExpr, Root
from dimc.ir.formulas import Bound, Formula, Variable, greater, is_at_most, plus
from dimc.ir.graph import Block, Op, Value
from dimc.ir.ops.attention import ROWS
from dimc.ir.rewrite import Rewriter
from dimc.ir.types import TUPLE, Scalar
from dimc.passes.capacities.analysis import capacity_of

_KINDS = {"add": "add", "multiply": "mul", "divide": "div", "maximum": "max", "minimum": "min"}


class Capacities(Rewriter):
    """Rewrites a function so that each dynamic dim has a capacity.

    A subclass gives the arguments' dims their sizes in `enter`, and finds a bound for each other dim in `bind`.

    The program goes on after a check has failed. Every later size is then 0, so that it stays within its buffers.
    """

    def __init__(self, old: Block) -> None:
        super().__init__(old)
        self.messages: dict[str, int] = {}
        self.status = self.constant(0, "int32")  # Or the number of the first check that has failed.
        self.variables: dict[Variable, DimExpr] = {}
        self.bounds: dict[Root, Bound] = {}
        self.sizes: dict[Root, Value] = {}
        self._own: set[DimExpr] = set()
        # A cache's pool is never padded.
        self.exact = {value.op.slots for value in old.values if isinstance(value.op, ops.Overwrite)}
        self._loops: dict[Value, Value] = {}  # By the argument of the body.

    def enter(self) -> None:
        """Give the dims of the arguments their sizes and their bounds."""
        raise NotImplementedError

    def bind(self, dim: DimExpr, value: Value) -> None:
        """Give a dim its size and its bound, in place of the old function's `bind`."""
        raise NotImplementedError

    def leave(self, results: Sequence[Value]) -> list[Value]:
        """Return all that the new function gives: these results, and whatever reports the status and the sizes."""
        raise NotImplementedError

    def run(self) -> Block:
        for argument in self.old.arguments:
            self.location = argument.location
            self.replacements[argument] = self.argument(argument.type)
        self.enter()
        return self.finish(self.leave(self._values(self.old)))

    def _values(self, block: Block) -> list[Value]:
        for value in block.values:
            self.location = value.location
            if replacement := self.rewrite(value):
                self.replacements[value] = replacement
        return self.handed_on(block.results, None)

    # Dims.

    def adopt(self, dim: DimExpr, variable: Variable, size: Value) -> None:
        """Let a root stand for its own capacity, which bounds call `variable`. `size` is its true size."""
        self._own.add(dim)
        self.variables[variable] = dim
        self.bounds[dim.roots[0]] = variable
        self.sizes[dim.roots[0]] = size

    def bind_within(self, dim: DimExpr, size: Value, bound: Bound) -> None:
        self._own.discard(dim)  # Another region may have adopted it.
        self.bounds[dim.roots[0]] = bound
        self.sizes[dim.roots[0]] = size

    def size(self, dim: DimExpr) -> Value:
        number = partial(self.constant, dtype="int32")
        if dim.is_static():
            return number(dim.size)
        return dim.compute(
            lambda root: self.sizes[root] if root.size is None else number(root.size), number, self.binary
        )

    def is_padded(self, dim: DimExpr) -> bool:
        return dim.is_dynamic() and dim not in self.exact

    def capacity(self, dim: DimExpr) -> DimExpr:
        if dim.is_static() or dim in self._own:
            return dim
        return self.reserved(dim, capacity_of(dim, self.bounds))

    def reserved(self, like: DimExpr, bound: Bound) -> DimExpr:
        """Return a dim that is named as `like`, and whose size is the bound."""

        @cache
        def computed(part: Bound) -> Value:
            if isinstance(part, Formula):
                return self.binary(_KINDS[part.kind], computed(part.left), computed(part.right))
            if isinstance(part, Variable):
                return self.emit(ops.Length(self.variables[part]))
            return self.constant(part, "int32")

        return self.dim_for(like, computed(bound), lambda: DimExpr(name=like.name, max=like.max), ops.Reserve)

    def new_dims(self, dims: Sequence[DimExpr]) -> Sequence[DimExpr]:
        return [*map(self.capacity, dims)]

    def declare_sizes(self, dims: Sequence[DimExpr]) -> None:
        for dim in filter(self.is_padded, dims):
            declaration = ops.TrueSize(self.capacity(dim))
            if not self.has_emitted(declaration, self.size(dim)):
                self.emit(declaration, self.size(dim))

    def is_within(self, dim: DimExpr) -> Value:
        return self.emit(ops.Compare("lt"), self.emit(ops.Iota(self.capacity(dim))), self.size(dim))

    def masked(self, value: Value, dim: DimExpr, fill: Scalar) -> Value:
        if not self.is_padded(dim) or self.capacity(dim) not in value.dims:
            return value
        filled = self.emit(ops.Select(), self.is_within(dim), value, self.constant(fill, value.dtype))
        return self.broadcast(filled, value.dims)

    def resized(self, value: Value, old: DimExpr, has: Bound, dim: DimExpr, start: int = 0) -> Value:
        """Resize a value from `old`, whose capacity is `has`, to the capacity of `dim`.

        It is a copy only if that may be larger.
        """
        new = self.capacity(dim)
        needs = capacity_of(dim, self.bounds)
        if needs == has and not start:
            return self.emit(ops.Rename(old, new), value)
        fits = is_at_most(plus(needs, start), has)
        return self.emit(ops.Slice(old, new, start) if fits else ops.Resize(old, new, start), value)

    # The status.

    @property
    def may_have_failed(self) -> bool:
        return self.status is not self.constant(0, "int32")

    def unless_failed(self, value: Value) -> Value:
        """The value, or after a failed check 0."""
        if not self.may_have_failed:
            return value
        is_fine = self.emit(ops.Compare("eq"), self.status, self.constant(0, "int32"))
        return self.emit(ops.Select(), is_fine, value, self.constant(0, value.dtype))

    def check(self, holds: Value, message: str) -> None:
        number = self.constant(self.messages.setdefault(message, len(self.messages) + 1), "int32")
        own = self.emit(ops.Select(), holds, self.constant(0, "int32"), number)
        self.status = self.binary("add", self.status, self.unless_failed(own)) if self.may_have_failed else own

    def check_bound(self, dim: DimExpr, size: Value, bound: Bound, message: str | None = None) -> None:
        """Check at run time that a size keeps its bound.

        The bounds only size the buffers. With this check, no result depends on them.
        """
        limit = self.emit(ops.Length(self.reserved(dim, greater(bound, 1))))
        message = message or f"the size of {dim} exceeds the bound that the program gives it"
        self.check(self.emit(ops.Compare("le"), size, limit), message)

    def shared_status(self) -> Value:
        """The status that goes into or out of a loop or a branch. A subclass may share it among ranks."""
        return self.status

    # Ops.

    def rewrite(self, value: Value) -> Value | None:
        op = value.op
        operands = [*map(self.new, value.operands)]
        match op:
            case ops.Bind(dim):
                self.bind(dim, value)
                return None
            case ops.Check(message):
                self.check(operands[0], message)
                return None
            case ops.Length(dim):
                return self.size(dim)
            case ops.Rename(old, new) | ops.Slice(old, new) if old.is_dynamic() or new.is_dynamic():
                start = op.start if isinstance(op, ops.Slice) else 0
                return self.resized(operands[0], self.capacity(old), capacity_of(old, self.bounds), new, start)
            case ops.Append(axis, longer):
                has = plus(capacity_of(axis, self.bounds), 1)
                appended = ops.Append(self.capacity(axis), self.reserved(axis + 1, has))
                return self.resized(self.emit(appended, *operands), appended.longer, has, longer)
            case ops.While():
                return self._loop(op, value)
            case ops.Cond():
                return self._branch(op, operands[0])
            case ops.Get():
                return self.emit(self._get(op, value.operands[0]).map_dims(self.capacity), *operands)
            case ops.Gather():
                return self._gather(op, operands)
        for position, roles in enumerate(value.roles()):
            for dim, role in roles.items():
                if role.fill is not None:
                    operands[position] = self.masked(operands[position], dim, role.fill)
        result = self.emit(op.map_dims(self.capacity), *self._guarded(op, value, operands))
        return self.binary("min", result, self.size(op.dim)) if isinstance(op, ops.SearchSorted) else result

    def _gather(self, op: ops.Gather, operands: Sequence[Value]) -> Value:
        source, *indices = operands
        padded = [*filter(self.is_padded, op.axes)]
        for position, dim in enumerate(op.axes):
            if dim in padded:
                indices[position] = self.binary("min", indices[position], self.binary("sub", self.size(dim), 1))
        gathered = self.emit(op.map_dims(self.capacity), source, *indices)
        if not op.masked or not padded:
            return gathered
        smallest = reduce(partial(self.binary, "min"), map(self.size, padded))
        has_elements = self.emit(ops.Compare("gt"), smallest, self.constant(0, "int32"))
        return self.emit(ops.Select(), has_elements, gathered, self.constant(0, gathered.dtype))

    def _guarded(self, op: Op, value: Value, operands: list[Value]) -> list[Value]:
        """The operands of an op whose kernel trusts them, with nothing in their padding that would lead it astray."""
        match op:
            case ops.Overwrite():  # Padding goes to slot 0, which no stream owns. Racing threads all write zeros.
                operands[1] = self.unless_failed(reduce(partial(self.masked, fill=0), op.dims, operands[1]))
                operands[2] = self.unless_failed(operands[2])
            case ops.PackedAttention(queries=tokens):
                for name in ROWS[1::2]:
                    position = op.operand_names.index(name)
                    operands[position] = self._counts(value.operands[position])
                if isinstance(op, ops.PagedAttention):
                    position = op.operand_names.index("query_start")
                    operands[position] = self._ascending(value.operands[position], tokens)
            case ops.Sample():  # A row's options say where its edits lie.
                operands[1] = self.masked(operands[1], value.dims[0], 0)
            case ops.DecodeAttention():
                position = op.operand_names.index("key_count")
                operands[position] = self._counts(value.operands[position])
            case ops.SegmentReduce(tokens=tokens):
                operands[1] = self._ascending(value.operands[1], tokens)
                operands[2] = self._counts(value.operands[2])
            case ops.RaggedMatmul():
                for dim in (dim for dim in op.dims if dim not in op.ragged):
                    operands[:2] = [self.masked(each, dim, 0) for each in operands[:2]]
        return operands

    def _ascending(self, starts: Value, tokens: DimExpr) -> Value:
        """Return the rows' starts with their padding set to the end, so that they ascend and can be searched."""
        (batch,) = starts.dims
        return self.unless_failed(self.emit(ops.Select(), self.is_within(batch), self.new(starts), self.size(tokens)))

    def _counts(self, counts: Value) -> Value:
        return self.unless_failed(reduce(partial(self.masked, fill=0), counts.dims, self.new(counts)))

    # Loops and branches hand the status on as a further element of their tuple.

    def further_state(self, loop: Value, state: Sequence[Value]) -> Mapping[Value, Value]:
        """Return the extra state that a loop carries into the step that begins with the old `state`, by the value of
        the body that each element stands for.
        """
        return {}

    def carry(self, value: Value, carried: Value) -> None:
        """Note that `carried`, an element of the extra state, stands for `value` in the loop's body."""

    def _loop(self, op: ops.While, value: Value) -> Value:
        """Rewrite a loop so that it carries the status of its checks, and ends once one has failed."""

        def state(old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
            self.status = self.shared_status()
            status = [self.status] if _may_fail(op) else []
            return [self.unless_failed(new[0]), *new[1:], *self.further_state(value, old).values(), *status]

        first = state(value.operands, self.handed_on(value.operands, value))
        carried = [*self.further_state(value, value.operands)]
        self.declare_sizes(op.steps)
        before = self.status
        (argument,) = op.body.arguments
        self._loops[argument] = value
        with self.inside(Scope(is_loop=True)):
            self.replacements[argument] = self.argument(TUPLE)
            self.status = self.constant(0, "int32")  # Else there would be no step.
            if op.steps and _may_fail(op):  # A counted loop goes on all the same.
                self.status = self.emit(ops.Get(len(first) - 1, (), "int32"), self.new(argument))
            for index, each in enumerate(carried, len(value.operands)):
                self.carry(each, self.emit(ops.Get(index, (), "int32"), self.new(argument)))
            body = self.finish(state(op.body.results, self._values(op.body)))
        self.location = value.location
        loop = op.with_regions([body]).map_dims(self.capacity)
        return self._after(loop, first, before if not _may_fail(op) else None)

    def _branch(self, op: ops.Cond, flag: Value) -> Value:
        before = self.status
        location = self.location
        sides = []
        for region in op.regions:
            with self.inside(Scope()):
                self.status = before
                results = self._values(region)
                sides.append(self.finish([*results, self.shared_status()] if _may_fail(op) else results))
        self.location = location
        return self._after(op.with_regions(sides), [flag], before if not _may_fail(op) else None)

    def _after(self, op: ops.Control, operands: Sequence[Value], status: Value | None) -> Value:
        control = self.emit(op, *operands)
        self.status = status or self.emit(ops.Get(len(op.regions[0].results) - 1, (), "int32"), control)
        return control

    def _get(self, op: ops.Get, source: Value) -> ops.Get:
        control = self._loops.get(source, source)
        tuples = [region.results for region in control.op.regions]
        if isinstance(control.op, ops.While):
            tuples.append(control.operands)
        changing = (dim for at, dim in enumerate(op.dims) if any(each[op.index].dims[at] != dim for each in tuples))
        return replace(op, resized=tuple(dim for dim in changing if dim.is_dynamic()))


def _may_fail(op: ops.Control) -> bool:
    return any(isinstance(value.op, ops.Check | ops.Bind) for region in op.regions for value in region.walk())
