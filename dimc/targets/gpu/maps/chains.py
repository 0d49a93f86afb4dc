"""Which ops a map kernel computes on the way to a result, and in which order it lays that out."""

import math
from collections import deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Value
from dimc.ir.kernels import Computes
from dimc.ir.ops.contraction import PRECISIONS
from dimc.ir.traits import Trait
from dimc.ir.types import TensorType
from dimc.targets.common.emit.summation import LONGEST_CHAIN
from dimc.targets.gpu.long_products import factors, is_long
from dimc.targets.gpu.tiled.elements import is_source
from dimc.targets.iree.kernels.gathered import Gathered
from dimc.targets.iree.lowering.functions import Lowering

DTYPES = (*PRECISIONS, "int32", "bool")
# A dispatch takes 16 buffers, and 32 sizes and offsets.
_MOST_LEAVES = 11
_MOST_DYNAMIC_DIMS = 7
_MOST_STEPS = 64
_MOST_PLACES = 8


class Chains:
    """The chains of one function. A step is an op that a map kernel can compute."""

    def __init__(self, low: Lowering, computes: Computes) -> None:
        self._body = low.body
        self._steps: set[Value] = set()
        self._constants: set[Value] = set()  # IREE computes these once, when the artifact is loaded.
        for value in low.body.walk():
            if _is_constant_if_its_operands_are(low, value) and self._constants.issuperset(value.operands):
                self._constants.add(value)
            if _is_step(low, value, computes) and not (self.is_constant(value) and value.dtype in PRECISIONS):
                self._steps.add(value)
        # Nothing but steps reads these, and each of those reads an element once.
        self._passing: set[Value] = set()
        long = (each for each in low.body.walk() if isinstance(each.op, ops.Dot) and is_long(each.op, each))
        read = {each: factors(each)[0] for each in long}
        stored = {factor for own in read.values() for factor in own}
        for value in reversed([*low.body.walk()]):
            is_inside = value in self._steps and value not in low.body.returned and value not in stored
            if is_inside and all(user in read or self._takes_in(user, value) for user in low.body.users[value]):
                self._passing.add(value)

    @staticmethod
    def of(low: Lowering, computes: Computes) -> "Chains":
        if low not in _CHAINS:
            _CHAINS[low] = Chains(low, computes)
        return _CHAINS[low]

    def _takes_in(self, user: Value, value: Value) -> bool:
        if not is_reduced_by_kernel(user) and (user not in self._steps or user.dtype not in PRECISIONS):
            return False
        if self._body.home[user] is not self._body.home[value]:
            return False
        if _is_view(user) and user not in self._passing:  # Its readers look through it.
            return False
        is_repeated = isinstance(user.op, ops.Elementwise | ops.Broadcast) and len(user.dims) > len(value.dims)
        return _moves(value) or not (is_repeated or isinstance(user.op, ops.Gather))

    def is_step(self, value: Value) -> bool:
        return value in self._steps

    def is_constant(self, value: Value) -> bool:
        return value in self._constants

    def towards(self, low: Lowering, reader: Value, operand: Value) -> set[Value]:
        """The steps that the reader's kernel computes for an operand: none, if that reaches memory anyway."""
        return self.behind(low, reader, operand) if self._is_cheap(operand) else set()

    def _is_cheap(self, value: Value) -> bool:
        return value in self._passing or _moves(value) or value.dtype not in PRECISIONS

    def ends_at(self, value: Value) -> bool:
        """Whether the value is a step whose floats reach memory."""
        return value in self._steps and value not in self._passing and value.dtype in PRECISIONS and bool(value.dims)

    def behind(self, low: Lowering, reader: Value, *roots: Value) -> set[Value]:
        """The steps that the reader's kernel computes for the roots: the nearest ones, up to a dispatch's limits."""
        inlined: list[Value] = []
        leaves = set(roots)
        dims: set[DimExpr] = set()
        home = self._body.home.get(reader)
        pending = deque(roots)
        while pending and len(inlined) < _MOST_STEPS:
            value = pending.popleft()
            if value in inlined or value not in self._steps or self._body.home[value] is not home:
                continue
            operands = [each for each in value.operands if each not in inlined and not is_source(each)]
            more = {dim for each in (value, *value.operands) for dim in _dims_named(each) if dim.is_dynamic()}
            fits = len({*leaves, *operands} - {value}) <= _MOST_LEAVES and len(dims | more) <= _MOST_DYNAMIC_DIMS
            is_cheap = value in roots or self._is_cheap(value)
            if fits and is_cheap and all(low.has(each) or self._is_ahead(low, value, each) for each in operands):
                inlined.append(value)
                leaves = {*leaves, *operands} - {value}
                dims |= more
                pending += operands
        while self._rereads_too_often(inlined):
            inlined.pop()
        return set(inlined)

    def _rereads_too_often(self, inlined: Sequence[Value]) -> bool:
        """Return whether inlining would repeat too much work.

        A step is computed anew at each place where it is read, and each stencil in a chain multiplies those.
        """
        places: dict[Value, set[object]] = {}
        for value in sorted(inlined, key=self._body.position.__getitem__, reverse=True):
            own = places.setdefault(value, {None})
            if len(own) > (1 if isinstance(value.op, ops.SearchSorted) else _MOST_PLACES):
                return True
            for number, operand in enumerate(value.operands):
                is_index = isinstance(value.op, ops.Gather | ops.SearchSorted) and number > 0
                stays = is_index or isinstance(value.op, ops.Elementwise | ops.Broadcast)
                if operand.dims:
                    places.setdefault(operand, set()).update(own if stays else {(place, value) for place in own})
        return False

    def _is_ahead(self, low: Lowering, value: Value, operand: Value) -> bool:
        """Whether both are floats of a chain that is yet to be lowered, such as the timestep of a later append."""
        return not low.has(value) and operand in self._steps and {value.dtype, operand.dtype} <= {*PRECISIONS}


_CHAINS: WeakKeyDictionary[Lowering, Chains] = WeakKeyDictionary()


def is_reduced_by_kernel(value: Value) -> bool:
    if not isinstance(value.op, ops.Reduce) or value.dtype not in DTYPES:
        return False
    return bool(value.op.dims) and all(dim.dimension != 0 for dim in value.operands[0].dims)


def _dims_named(value: Value) -> Sequence[DimExpr]:
    return [*value.dims, *value.op.named_dims()] if is_source(value) else value.dims


def _is_view(value: Value) -> bool:
    return value.op.has(Trait.VIEW)


def _moves(value: Value) -> bool:
    """Whether it costs no more to compute than to load."""
    return _is_view(value) or isinstance(value.op, ops.Gather)


def _is_constant_if_its_operands_are(low: Lowering, value: Value) -> bool:
    if isinstance(value.op, ops.ReadParameter):
        return not low.module.storage.places[value.op.name][0].mutable
    is_static = all(dim.is_static() for dim in (*value.dims, *value.op.named_dims()))
    return is_static and not value.op.regions


def _is_step(low: Lowering, value: Value, computes: Computes) -> bool:
    """Return whether a map kernel can compute this value on the way to another."""
    tensors = (value, *value.operands)
    if any(each.dtype not in DTYPES or any(dim.dimension == 0 for dim in each.dims) for each in tensors):
        return False
    match value.op:
        case ops.Gather():
            # A pool is overwritten in place, so it is read in its turn.
            return Gathered.of(low, value) is not None and value.operands[0] not in low.pools
        case ops.Broadcast() | ops.Rename() | ops.Slice():
            return True
        case ops.SearchSorted():
            return value.operands[0].dtype == "int32" and len(value.dims) == 1
        case ops.Merge() | ops.Split() | ops.Concat():
            return all(dim.dimension for dim in value.op.named_dims())
        case ops.Reduce(dims=dims):
            is_short = math.prod(dim.dimension or math.inf for dim in dims) <= LONGEST_CHAIN
            return value.dtype == "float32" and is_short and _is_of_windows(low, value.operands[0], dims)
    return isinstance(value.op, ops.Elementwise) and computes(value)


def _is_of_windows(low: Lowering, source: Value, taps: Sequence[DimExpr]) -> bool:
    gathered = Gathered.of(low, source)
    return gathered is not None and set(taps) <= set(gathered.indexed)


def natural_order(low: Lowering, value: Value, inlined: set[Value]) -> Sequence[DimExpr]:
    """The order of its dims in which neighbouring elements come from neighbouring places in memory."""
    orders: dict[Value, Sequence[DimExpr]] = {}

    def order(each: Value) -> Sequence[DimExpr]:
        if each not in orders:
            orders[each] = of_step(each) if each in inlined else low[each].dims if low.has(each) else each.dims
        return orders[each]

    def of_step(step: Value) -> Sequence[DimExpr]:
        first = step.operands[0]
        match step.op:
            case ops.Elementwise():
                ranked = sorted(step.operands, key=lambda each: (-len(each.dims), each.dtype not in PRECISIONS))
                return unique(dim for each in ranked for dim in order(each))
            case ops.Gather(axes):
                indices = dict(zip(axes, step.operands[1:], strict=True))
                return unique(own for dim in order(first) for own in (order(indices[dim]) if dim in axes else [dim]))
            case ops.SearchSorted():
                return step.dims
            case ops.Broadcast():
                return [*step.type.without(first.dims), *order(first)]
        # What is new takes the place of the last dim that goes.
        gone = [dim for dim in order(first) if dim not in step.dims]
        kept = TensorType(tuple(dim for dim in order(first) if dim not in gone[:-1]), step.dtype)
        new = step.op.parts if isinstance(step.op, ops.Split) else step.type.without(first.dims)
        return kept.replace(gone[-1:], new).dims if gone else unique([*kept.dims, *new])

    return order(value)
