"""Reads contiguous features at indices, with a fill where conditions fail: a lookup, a window, or an unpacking.

IREE would look up each element on its own, and fill in a second pass.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op, Value
from dimc.targets.cpu.kernels.kernel import Kernel, Memory, floats
from dimc.targets.cpu.kernels.places import located
from dimc.targets.cpu.machine import Machine
from dimc.targets.emit.code import Ssa
from dimc.targets.emit.host import product
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.kernels.views import Extent, View, view_of
from dimc.targets.lowering.functions import Lowering
from dimc.targets.lowering.storage import as_stored
from dimc.targets.lowering.work import Amount
from dimc.targets.rules import RULES

# Below this, it gains more to let IREE fuse the gather with its neighbours.
_SHORTEST_SPAN = 32
_BLOCK_ELEMENTS = 16384


@dataclass(frozen=True)
class Gathered:
    """A value as a kernel reads it in place: `source` moved along each axis by an index, or else `fill`."""

    source: View
    axes: Sequence[tuple[DimExpr, Extent]] = ()  # With their strides.
    indices: Sequence[View] = ()
    conditions: Sequence[View] = ()
    fill: float = 0

    @classmethod
    def of(cls, low: Lowering, value: Value) -> "Gathered | None":
        """None unless the value is a gather, renamed or filled."""
        match value.op, value.operands:
            case ops.Gather(axes), (source, *indices) if value.dtype == "float32" and _lies_plainly(low, source):
                view = view_of(low, source)
                # An axis that is also a dim of the result moves with its index alone.
                kept = dataclasses.replace(view, strides={dim: view.strides[dim] for dim in source.type.without(axes)})
                return cls(
                    kept, [(axis, view.strides[axis]) for axis in axes], [view_of(low, each) for each in indices]
                )
            case ops.Select(), (condition, inner, Value(op=ops.Constant(fill, ()))) if found := cls.of(low, inner):
                # An empty source reads as 0.
                is_sure = not isinstance(inner.op, ops.Gather) or not inner.op.masked or not fill.array
                if is_sure and (not found.conditions or found.fill == fill.array):
                    conditions = [*found.conditions, view_of(low, condition)]
                    return dataclasses.replace(found, conditions=conditions, fill=float(fill.array))
            case ops.Broadcast(), (inner,) if len(inner.dims) == len(value.dims):
                return cls.of(low, inner)
            case ops.Rename(old, new), (inner,) if (found := cls.of(low, inner)) and old not in found.indexed:
                return dataclasses.replace(found, source=found.source.replaced(old, {new: 1}))
        return None

    @property
    def indexed(self) -> set[DimExpr]:
        return {dim for view in (*self.indices, *self.conditions) for dim in view.strides}

    def contiguous_dims(self) -> list[DimExpr]:
        """The static dims that lie together in memory, outermost first."""
        contiguous_dims: list[DimExpr] = []
        by_stride = {step: dim for dim, step in self.source.strides.items() if dim.is_static() and dim.size > 1}
        while (dim := by_stride.get(math.prod(each.size for each in contiguous_dims))) and dim not in self.indexed:
            contiguous_dims.insert(0, dim)
        return contiguous_dims

    def reader(self, kernel: Kernel, rows: Sequence[DimExpr], number: Ssa) -> "GatherReader":
        return GatherReader(kernel, self, located(kernel, [self.source, *self.indices, *self.conditions], rows, number))


@dataclass(frozen=True)
class GatherReader:
    kernel: Kernel
    gathered: Gathered
    places: Sequence[Memory]

    def start(self, further: Mapping[DimExpr, Ssa]) -> tuple[Memory, Ssa]:
        """Where the contiguous features begin at these further positions, and whether they are no fill."""
        kernel = self.kernel
        host = self.kernel.low.code
        gathered = self.gathered
        views = [gathered.source, *gathered.indices, *gathered.conditions]
        start, *scalars = (
            place + sum(at * kernel.stride(view.strides.get(dim, 0)) for dim, at in further.items())
            for place, view in zip(self.places, views, strict=True)
        )
        is_there = kernel.size(product(host.size(axis) for axis, _ in gathered.axes)).compare("gt", 0)
        for (axis, stride), place in zip(gathered.axes, scalars, strict=False):
            start += place.scalar().max(0).to_index().min(kernel.size(host.width(axis)) - 1) * kernel.stride(stride)
        for place in scalars[len(gathered.axes) :]:
            is_there &= place.scalar().compare("ne", 0)
        return start, is_there


def _lies_plainly(low: Lowering, source: Value) -> bool:
    if not isinstance(origin := as_stored(source).op, ops.ReadParameter):
        return True
    buffer, panels = low.module.storage.places[origin.name]
    return buffer.dtype == "float32" and not panels


def lower(machine: Machine, low: Lowering, op: Op, value: Value) -> SsaTensor | None:
    host = low.code
    gathered = Gathered.of(low, value)
    # A gather that others read too is made anyway.
    is_private = isinstance(op, ops.Gather) or len(low.body.users[value.operands[1]]) == 1
    if (
        not gathered
        or not is_private
        or (length := math.prod(dim.size for dim in gathered.contiguous_dims())) < _SHORTEST_SPAN
    ):
        return RULES[type(op)](low, op, value)
    rows = value.type.without(gathered.contiguous_dims())
    block = max(_BLOCK_ELEMENTS // length, 1)
    # A window's taps go next to the features, in the order in which a linear layer will take them.
    taps = [dim for dim in _contracted(low, value) if dim in rows]
    rows = (*sorted((dim for dim in rows if dim not in taps), key=DimExpr.is_static), *taps)
    count = host.index(product(map(host.width, rows)))

    kernel = Kernel(low, machine, "gather")
    out = kernel.output([*rows, *gathered.contiguous_dims()])
    first = kernel.workgroup(0) * block
    with kernel.loop(first, (first + block).min(kernel.size(count))) as number:
        start, is_there = gathered.reader(kernel, rows, number).start({})
        with kernel.loop(0, length, machine.lanes) as at:
            at = at.min(length - machine.lanes)  # The last vector overlaps the one before it.
            (out + number * length + at).set_vector(is_there.select((start + at).vector(), gathered.fill))
    return kernel.dispatch([count.ceildiv(block)], Amount(0, []), [floats(value.dims)])


def _contracted(low: Lowering, value: Value) -> Sequence[DimExpr]:
    match low.body.users[value]:
        case [Value(op=ops.FusedLinear(dims)), *_]:
            return dims
        case [Value(op=ops.Broadcast() | ops.Rename()) as user, *_]:
            return _contracted(low, user)
    return ()
