"""What a sharded program costs a rank, worked out from sizes alone.

Every row counts as full, and a loop as its first step. The lengths of dims are evaluated, so shards and halos have
their true sizes. Activations are counted before fusion, which makes their figure an upper bound.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dimc.format.dtypes import FLOATS, IR_DTYPES, numpy_dtype
from dimc.format.mesh import Mesh
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.evaluate import Evaluator
from dimc.ir.graph import Argument, Block, Location, Value
from dimc.ir.program import Program
from dimc.ir.traits import Trait
from dimc.ir.types import Named
from dimc.support.collectives import Rank, label, overlap

# A machine to compare layouts on: a CPU core, a fast link, and the fixed cost of a collective.
_FLOPS_PER_SECOND = 1e11
_BYTES_PER_SECOND = 1e10
_LATENCY = 2e-5


@dataclass(frozen=True)
class Transfer:
    """The traffic of one kind of collective.

    `bytes` are what a rank puts into an all-reduce, and what it receives in any other collective.
    """

    kind: str
    axes: Sequence[int]
    type: str
    values: int
    bytes: int
    location: Location | None
    is_in_loop: bool
    # For an all-gather: the op that needs the dim whole, or None for a function's result.
    needed_by: str | None

    def seconds(self, mesh: Mesh) -> float:
        ranks = math.prod(mesh.sizes[axis] for axis in self.axes)
        sent = self.bytes * (2 * (ranks - 1) / ranks if self.kind.startswith("all-reduce") else 1)
        return _LATENCY + sent / _BYTES_PER_SECOND


@dataclass(frozen=True)
class Cost:
    flops: int
    activation_bytes: int
    transfers: Sequence[Transfer]
    has_loop: bool

    def seconds(self, mesh: Mesh) -> float:
        return self.flops / _FLOPS_PER_SECOND + sum(each.seconds(mesh) for each in self.transfers)


def weight_bytes(program: Program) -> int:
    parameters = program.parameters().values()
    return sum(math.prod(dim.size for dim in each.dims) * numpy_dtype(each.dtype).itemsize for each in parameters)


def cost_of(function: Block, mesh: Mesh, size_of: Callable[[DimExpr], int]) -> Cost:
    """Estimate a function's cost for the busier of two ranks: the first, which has the largest shards, and an inner
    one, which has neighbours on both sides.
    """
    inner = int(np.ravel_multi_index([min(size - 1, 1) for size in mesh.sizes], mesh.sizes))
    first, second = (_Sizes(function, Rank(mesh, number, _NoTransport()), size_of).cost() for number in (0, inner))
    transfers = [max(pair, key=lambda each: each.bytes) for pair in zip(first.transfers, second.transfers, strict=True)]
    most = max(first.flops, second.flops), max(first.activation_bytes, second.activation_bytes)
    return Cost(*most, transfers, first.has_loop)


class _NoTransport:
    def swap(self, *_: object) -> list[np.ndarray]:
        raise NotImplementedError


class _Sizes:
    """Evaluates the sizes of a function's dims on one rank, and counts operations and bytes from them."""

    def __init__(self, function: Block, rank: Rank, size_of: Callable[[DimExpr], int]) -> None:
        self.function = function
        self.run = Evaluator({}, rank)
        self.size_of = size_of
        self._known: dict[Value, Named | None] = {}
        self._first_states = {
            each.op.body.arguments[0]: each for each in function.walk() if isinstance(each.op, ops.While)
        }
        # An argument has a dense dim for each ragged one, to which it is cut.
        slices = (op for each in function.values if isinstance(op := each.op, ops.Slice))
        ragged = {op.whole: op.part for op in slices if op.part.over and op.whole.stands_in_as("width")}
        for dim in dict.fromkeys(dim for argument in function.arguments for dim in argument.dims if dim.is_dynamic()):
            self.run.bind(dim, Named(np.array(size_of(ragged.get(dim, dim)), np.int32), ()))
        for value in function.walk():
            if isinstance(value.op, ops.Bind):
                self.run.bind(value.op.dim, self.lengths(value.op.dim, value.operands[0]))

    def lengths(self, dim: DimExpr, given: Value) -> Named:
        return self.known(given) or Named(
            np.full([*map(self.run.extent, dim.over)], self.size_of(dim), np.int32), dim.over
        )

    def known(self, value: Value) -> Named | None:
        """Evaluate a value if it follows from sizes alone, or else return None."""
        if value not in self._known:
            self._known[value] = None
            if isinstance(value.op, ops.Get) and (loop := self._first_states.get(value.operands[0])):
                first = self.known(loop.operands[value.op.index])
                self._known[value] = first and Named(first.aligned(loop.operands[value.op.index].dims), value.dims)
            elif not isinstance(value.op, Argument | ops.Collective | ops.Control | ops.ReadParameter):
                operands = [*filter(None, map(self.known, value.operands))]
                self._known[value] = (
                    self.run.apply(value.op, operands) if len(operands) == len(value.operands) else None
                )
        return self._known[value]

    def count(self, dims: Sequence[DimExpr]) -> int:
        return math.prod(map(self.run.extent, dims))

    def bytes(self, value: Value) -> int:
        return self.count(value.dims) * numpy_dtype(value.dtype).itemsize if value.dtype in IR_DTYPES else 0

    def cost(self) -> Cost:
        values = [*self.function.walk()]
        loops = self._first_states.values()
        in_loops = {value for loop in loops for value in loop.op.regions[0].walk()}
        transfers = [
            self.transfer(each.op, each, each in in_loops) for each in values if isinstance(each.op, ops.Collective)
        ]
        return Cost(sum(map(self.flops, values)), max(self.live_bytes(values), default=0), transfers, bool(loops))

    def flops(self, value: Value) -> int:
        if value.dtype not in FLOATS:
            return 0
        if isinstance(value.op, ops.Dot | ops.SegmentedDot):
            return 2 * self.count([*value.dims, *value.op.dims])
        if isinstance(value.op, ops.Cumulate | ops.Reduce | ops.Scatter):
            return self.count(value.operands[0].dims)
        return self.count(value.dims) if isinstance(value.op, ops.Binary | ops.Unary) else 0

    def live_bytes(self, values: Sequence[Value]) -> Iterator[int]:
        origin: dict[Value, Value] = {}
        last_use: dict[Value, int] = {}
        for position, value in enumerate(values):
            is_view = value.op.has(Trait.NO_ALLOCATION) and value.operands
            origin[value] = origin.get(value.operands[0], value.operands[0]) if is_view else value
            last_use |= {origin.get(each, each): position for each in (value, *value.operands)}
        last_use |= {origin.get(each, each): len(values) for each in self.function.returned}
        freed = [0] * (len(values) + 1)
        live = sum(map(self.bytes, self.function.arguments))
        for position, value in enumerate(values):
            size = 0 if value.op.has(Trait.NO_ALLOCATION) else self.bytes(value)
            freed[last_use.get(value, position)] += size
            live += size
            yield live
            live -= freed[position]

    def transfer(self, op: ops.Collective, value: Value, is_in_loop: bool) -> Transfer:
        count = self.count(value.dims)
        starts = [*filter(None, map(self.known, value.operands[1:]))]
        if op.old and len(starts) == len(value.operands) - 1:
            own = int(overlap(*op.boxes(value.operands[0].dims, starts, self.run))[1].prod())
            count = self.count(value.operands[0].dims) - own if op.kind in ("sum", "max", "min") else count - own
        needed_by = self.needed_by(value)
        itemsize = numpy_dtype("int32" if value.dtype == "bool" else value.dtype).itemsize
        kind = label(op.kind, bool(op.old))
        return Transfer(kind, op.axes, str(value.type), count, count * itemsize, value.location, is_in_loop, needed_by)

    def needed_by(self, value: Value) -> str | None:
        for user in self.function.users[value]:
            # The pass may put such ops between a collective and its user, but never a split.
            is_between = user.op.has(Trait.KEEPS_ELEMENTS) and not isinstance(user.op, ops.Split)
            if name := self.needed_by(user) if is_between else user.op.mnemonic:
                return name
        return "loop" if value in self.function.returned and value not in self.function.results else None
