"""Lets a kernel read a gather where its source lies, so that a convolution's windows never reach memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.mlir_types import I32
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.storage import as_stored
from dimc.targets.common.views import Extent, View, view_of
from dimc.targets.iree.lowering.functions import Lowering

Viewer = Callable[[Lowering, Value], View]

_FEW_FEATURES = 8  # They fill no wide load, so bringing them together gains nothing.


@dataclass(frozen=True)
class Gathered:
    """`source` at an index along each of `axes` where all conditions hold, and else `fill`."""

    source: Value
    axes: Sequence[DimExpr] = ()
    indices: Sequence[Value] = ()
    is_masked: bool = False  # Then an empty source reads as 0.
    conditions: Sequence[Value] = ()
    fill: float = 0
    # What the result calls each of the source's other dims.
    kept: Mapping[DimExpr, DimExpr] = field(default_factory=dict)

    @classmethod
    def of(cls, low: Lowering, value: Value) -> Gathered | None:
        """Match a gather that may be renamed or filled, or return None."""
        match value.op, value.operands:
            case ops.Gather(axes, masked), (source, *indices) if _lies_plainly(low, source):
                return cls(source, axes, indices, masked, kept={dim: dim for dim in source.type.without(axes)})
            case ops.Select(), (condition, inner, Value(op=ops.Constant(fill, ()))) if found := cls.of(low, inner):
                if not found.has_gaps or found.fill == fill.array:
                    return replace(found, conditions=[*found.conditions, condition], fill=float(fill.array))
            case ops.Broadcast(), (inner,) if len(inner.dims) == len(value.dims):
                return cls.of(low, inner)
            case ops.Rename(old, new), (inner,) if (found := cls.of(low, inner)) and old not in found.indexed:
                return replace(found, kept={dim: new if name == old else name for dim, name in found.kept.items()})
        return None

    @property
    def has_gaps(self) -> bool:
        return bool(self.conditions) or (self.is_masked and not all(axis.dimension for axis in self.axes))

    @property
    def indexed(self) -> Sequence[DimExpr]:
        return unique(dim for value in (*self.indices, *self.conditions) for dim in value.dims)

    def dims_in_order(self, low: Lowering) -> Sequence[DimExpr]:
        """The result's dims, with those of the indices in the place of their axes, as the source lies in memory."""
        indices = dict(zip(self.axes, self.indices, strict=True))
        groups = (indices[dim].dims if dim in indices else [self.kept[dim]] for dim in low[self.source].dims)
        return unique([*(dim for group in groups for dim in group), *self.indexed])


def _lies_plainly(low: Lowering, source: Value) -> bool:
    if not isinstance(origin := as_stored(source).op, ops.ReadParameter):
        return True
    buffer, panels = low.module.storage.places[origin.name]
    return buffer.dtype == source.dtype and not panels


@dataclass(frozen=True)
class FrameTable:
    """An indirection table over `dims`. It numbers the source's frames along `framing`, and holds -1 for the fill."""

    gathered: Gathered
    dims: Sequence[DimExpr]
    framing: Sequence[DimExpr]

    @property
    def inputs(self) -> Sequence[Value]:
        return [*self.gathered.indices, *self.gathered.conditions]

    def entry(self, position: Position, given: Sequence[Ssa], sizes: Mapping[DimExpr, Ssa]) -> Ssa:
        """Compute an entry from an element or a vector of each input, and the size of each framing dim."""
        gathered = self.gathered
        indices = dict(zip(gathered.axes, given, strict=False))
        number = given[0].code.constant(0, I32)
        for dim in self.framing:
            extent = sizes[dim].max(1).to_int32()
            at = indices[dim].max(0).min(extent - 1) if dim in indices else position(gathered.kept[dim]).to_int32()
            number = number * extent + at
        holds = [condition.compare("ne", 0) for condition in given[len(indices) :]]
        holds += [sizes[axis].compare("gt", 0) for axis in gathered.axes if gathered.is_masked]
        return reduce(Ssa.__and__, holds).select(number, -1) if holds else number

    def generated(self, low: Lowering) -> SsaTensor:
        code = low.code
        sizes = {dim: code.index(code.size(dim)) for dim in self.framing}
        return code.generate(self.dims, "int32", [low[each] for each in self.inputs], partial(self.entry, sizes=sizes))


@dataclass(frozen=True)
class Indirect:
    """An operand that is read through an indirection table.

    An element lies in the frame that `table` names, and there where `view` says.

    Frames are `frame_stride` apart. With `has_gaps`, the frame -1 stands for zeros.
    """

    view: View
    table: FrameTable
    frame_stride: Extent
    has_gaps: bool

    @classmethod
    def of(
        cls,
        low: Lowering,
        gathered: Gathered,
        features: Sequence[DimExpr],
        viewed: Viewer,
        tabled: Sequence[DimExpr] = (),
    ) -> Indirect:
        """`features` come out contiguous. The table accounts for all of the dims `tabled`, which come first in it."""
        in_source = {name: dim for dim, name in gathered.kept.items()}
        features = [in_source[dim] for dim in features]
        source = low[gathered.source]
        framing = [dim for dim in source.dims if dim in gathered.axes or gathered.kept[dim] in tabled]
        view = viewed(low, gathered.source)
        if not view.is_flat(framing) or not view.is_contiguous(features):
            others = [dim for dim in source.dims if dim not in (*framing, *features)]
            view = View.whole(low.code.arrange(source, [*others, *framing, *features]))
        table = FrameTable(gathered, unique([*tabled, *gathered.indexed]), framing)
        strides = {name: view.strides[dim] for dim, name in gathered.kept.items() if dim not in framing}
        return cls(replace(view, strides=strides), table, view.strides[framing[-1]], gathered.has_gaps)

    @classmethod
    def of_frames(
        cls, low: Lowering, attention: Value, operand: Value, features: DimExpr, viewed: Viewer = view_of
    ) -> Indirect | None:
        """Match keys or values of which each lies in a place of its own, as in a beam's cache. It has no gaps."""
        assert isinstance(attention.op, ops.DecodeAttention)
        gathered = Gathered.of(low, operand)
        # What is gathered before a loop is gathered once.
        if not gathered or gathered.has_gaps or low.body.home[operand] is not low.body.home[attention]:
            return None
        is_by_key = attention.op.keys in gathered.indexed and features not in gathered.indexed
        return cls.of(low, gathered, [features], viewed) if is_by_key else None


@dataclass(frozen=True)
class Windows:
    """The input of a convolution. Its contracted dims are `taps`, which are indexed, and then `features`."""

    gathered: Gathered
    rows: Sequence[DimExpr]
    taps: Sequence[DimExpr]
    features: Sequence[DimExpr]

    @classmethod
    def of(cls, low: Lowering, source: Value, op: ops.FusedLinear) -> Windows | None:
        """Match a convolution's input.

        Return None also if a tap has one feature, since the table would then be as large as the windows.
        """
        gathered = Gathered.of(low, source)
        if not gathered or gathered.fill or op.experts:
            return None
        taps = [dim for dim in op.dims if dim in gathered.indexed]
        features = op.dims[len(taps) :]
        if not taps or set(taps) & set(features) or all(dim.size == 1 for dim in features):
            return None
        if op.groups > 1 and len(features) > 1:
            return None
        return cls(gathered, [dim for dim in gathered.dims_in_order(low) if dim not in op.dims], taps, features)

    def indirect(self, low: Lowering, viewed: Viewer = view_of) -> Indirect:
        """Address the windows through a table of [taps, rows]."""
        return Indirect.of(low, self.gathered, self.features, viewed, [*self.taps, *self.rows])

    def by_strides(self, low: Lowering, viewed: Viewer) -> Indirect:
        """Address the windows for a kernel that takes any strides.

        Its table lacks rows that no index has, such as a batch of images.
        """
        rows = [dim for dim in self.rows if dim in self.gathered.indexed]
        is_narrow = math.prod(dim.size for dim in self.features) < _FEW_FEATURES
        return Indirect.of(low, self.gathered, () if is_narrow else self.features, viewed, [*self.taps, *rows])


def layer_rows(low: Lowering, op: ops.FusedLinear, layer: Value) -> list[DimExpr]:
    """The row dims of a layer that reads no windows: its input's as they lie, and then those of its index."""
    own = [dim for dim in low[layer.operands[0]].dims if dim not in op.dims]
    return [*own, *(dim for dim in layer.operands[-1].dims if op.experts and dim not in own)]
