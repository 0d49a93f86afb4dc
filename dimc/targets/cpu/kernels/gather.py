"""Reads contiguous features at indices, with a fill where conditions fail: a lookup, a window, or an unpacking.

The source is read in place through strides, and the result is [row, feature]. A workgroup takes a block of rows:

    for each row: find its start from its indices, and test its conditions
        for each vector of features: copy it, or store the fill

IREE would look up each element on its own, and fill in a second pass.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dimc.format.dtypes import stored_itemsize
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op, Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import Extent, View, view_of
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.places import contiguous_view, located, offsets
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.kernels.gathered import FrameTable, Gathered
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount
from dimc.targets.iree.rules import RULES

# With fewer contiguous features than this, it gains more to let IREE fuse the gather with its neighbours.
_SHORTEST_SPAN = 32
_BLOCK_ELEMENTS = 16384


@dataclass(frozen=True)
class GatheredViews:
    """A value as a kernel reads it in place: `source` moved along each axis by an index, or else `fill`."""

    source: View
    axes: Sequence[tuple[DimExpr, Extent]] = ()  # With their strides.
    indices: Sequence[View] = ()
    conditions: Sequence[View] = ()
    fill: float = 0

    @classmethod
    def of(cls, low: Lowering, value: Value) -> "GatheredViews | None":
        gathered = Gathered.of(low, value)
        if not gathered or value.dtype not in ("float32", "bfloat16"):
            return None
        view = view_of(low, gathered.source)
        return cls(
            replace(view, strides={name: view.strides[dim] for dim, name in gathered.kept.items()}),
            [(axis, view.strides[axis]) for axis in gathered.axes],
            [view_of(low, each) for each in gathered.indices],
            [view_of(low, each) for each in gathered.conditions],
            gathered.fill,
        )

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
    gathered: GatheredViews
    places: Sequence[Memory]

    def start(self, further: Mapping[DimExpr, Ssa]) -> tuple[Memory, Ssa]:
        """Return where the contiguous features begin, and whether they are read rather than filled.

        `further` has the positions along any dims that the reader's row leaves open, such as a window's taps.
        """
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
            start += place.scalar().max(0).to_index().min(kernel.size(host.extent(axis)) - 1) * kernel.stride(stride)
        for place in scalars[len(gathered.axes) :]:
            is_there &= place.scalar().compare("ne", 0)
        return start, is_there


def lower(machine: Machine, low: Lowering, op: Op, value: Value) -> SsaTensor | None:
    host = low.code
    gathered = GatheredViews.of(low, value)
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
    count = host.index(product(map(host.extent, rows)))

    kernel = Kernel(low, machine, "gather")
    out = kernel.output([*rows, *gathered.contiguous_dims()], value.dtype)
    first = kernel.workgroup(0) * block
    with kernel.loop(first, (first + block).min(kernel.size(count))) as number:
        start, is_there = gathered.reader(kernel, rows, number).start({})
        with kernel.loop(0, length, machine.lanes) as at:
            at = at.min(length - machine.lanes)  # The last vector overlaps the one before it.
            (out + number * length + at).set_vector(is_there.select((start + at).vector(), gathered.fill))
    return kernel.dispatch([count.ceildiv(block)], Amount(0, []), [Amount(stored_itemsize(value.dtype), value.dims)])


def tabulated(machine: Machine, low: Lowering, table: FrameTable) -> SsaTensor:
    """Compute an indirection table with a kernel. IREE's own code takes ten times as long for an entry."""
    host = low.code
    *outer, inner = table.dims
    views = [contiguous_view(low, each, inner) if inner in each.dims else view_of(low, each) for each in table.inputs]
    lines = host.index(product(map(host.extent, outer)))
    pieces = host.index(host.extent(inner)).ceildiv(_BLOCK_ELEMENTS)
    fewest = host.index(_BLOCK_ELEMENTS).ceildiv(host.extent(inner))

    kernel = Kernel(low, machine, "frames")
    out = kernel.output(table.dims, "int32")
    sizes = {dim: kernel.size(host.size(dim)) for dim in table.framing}
    width = kernel.size(host.extent(inner))
    share = share_of(kernel, lines * pieces, fewest, fewest)
    with kernel.loop(share.start, share.stop) as unit:
        line = unit // kernel.size(pieces)
        first = unit % kernel.size(pieces) * _BLOCK_ELEMENTS
        places = located(kernel, views, outer, line)
        positions = dict(zip(outer, offsets(kernel, [{dim: 1} for dim in outer], outer, line), strict=True))
        end = (first + _BLOCK_ELEMENTS).min(width)
        tail = end - (end - first) % machine.lanes
        is_along = [inner in view.strides for view in views]
        with kernel.loop(first, tail, machine.lanes) as at:
            given = [
                (each + at).vector() if along else each.scalar() for each, along in zip(places, is_along, strict=True)
            ]
            lanes = kernel.lane_numbers(at).to_index()
            entries = table.entry(lambda dim: kernel.index(positions.get(dim, lanes)), given, sizes)
            (out + line * width + at).set_vector(entries.spread(lanes.type))
        with kernel.loop(tail, end) as at:
            given = [(each + at * int(along)).scalar() for each, along in zip(places, is_along, strict=True)]
            entry = table.entry(lambda dim: kernel.index(positions.get(dim, at)), given, sizes)
            (out + line * width + at).set_scalar(entry)
    return kernel.dispatch([share.workgroups], Amount(0, []))


def _contracted(low: Lowering, value: Value) -> Sequence[DimExpr]:
    """Return the dims that the value's first user contracts, if that is a linear layer."""
    match low.body.users[value]:
        case [Value(op=ops.FusedLinear(dims)), *_]:
            return dims
        case [Value(op=ops.Broadcast() | ops.Rename()) as user, *_]:
            return _contracted(low, user)
    return ()
