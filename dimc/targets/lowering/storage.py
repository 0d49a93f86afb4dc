"""The parameter table: which buffer holds each parameter, and in which layout."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dimc.format.dtypes import HALVES, Array, numpy_dtype, stored_dtype, stored_itemsize
from dimc.format.manifest import Panels, ParameterInfo
from dimc.format.mesh import DimShardings
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.program import Program


@dataclass(frozen=True)
class Buffer:
    """A global of the artifact."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    mutable: bool
    members: tuple[str, ...]
    # Such state, an optimiser's above all, takes no space in the file.
    starts_at_zero: bool


class Storage:
    """Each parameter is stored once. A read-only weight takes the layout of the first linear kernel that reads it."""

    def __init__(
        self,
        program: Program,
        given: Mapping[str, Array],
        panel_width: Callable[[int], int] | None = None,
        keeps_narrow: bool = True,
    ) -> None:
        """With `keeps_narrow`, a read-only float32 parameter that is `given` in 16 bits stays that narrow."""
        self._keeps_narrow = keeps_narrow
        self.parameters = program.parameters()
        self._given = given
        self.buffers: list[Buffer] = []
        self.places: dict[str, tuple[Buffer, Panels | None]] = {}
        self._groups: dict[Buffer, int] = {}  # Those of the layer for which its panels were cut.
        written = program.written_parameters()
        for value in program.values():
            if panel_width and isinstance(value.op, ops.FusedLinear):
                names, depth_axes = matrix_of(value)
                if names and len(set(names) - written - set(self.places)) == len(names):
                    self._add_panels(names, depth_axes, value.op.groups, panel_width)
        for name in self.parameters:
            if name not in self.places:
                shape = tuple(max(size, 1) for size in self.shape(name))
                self.places[name] = self._add_buffer((name,), shape, name in written), None

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.parameters[name].dims)

    def _add_buffer(self, members: tuple[str, ...], shape: tuple[int, ...], mutable: bool) -> Buffer:
        dtype = self.parameters[members[0]].dtype
        given = {self._given[name].dtype.name for name in members}
        if self._keeps_narrow and not mutable and dtype == "float32" and given in ({"float16"}, {"bfloat16"}):
            dtype = str(given.pop())
        # IREE makes symbols of these names by replacing punctuation, so only the number keeps them apart.
        is_zero = mutable and not np.ascontiguousarray(self._given[members[0]]).view(np.uint8).any()
        self.buffers.append(Buffer(f"{len(self.buffers)}.{members[0]}", shape, dtype, mutable, members, is_zero))
        return self.buffers[-1]

    def _add_panels(
        self, names: tuple[str, ...], depth_axes: tuple[int, ...], groups: int, panel_width: Callable[[int], int]
    ) -> None:
        depth = math.prod(self.shape(names[0])[axis] for axis in depth_axes)
        columns = [math.prod(self.shape(name)) // depth for name in names]
        width = panel_width(sum(columns) // groups)
        if groups > 1 and sum(columns) // groups % width:  # A panel would reach into the next group.
            return
        buffer = self._add_buffer(names, (-(-sum(columns) // width), depth, width), mutable=False)
        self._groups[buffer] = groups
        for position, name in enumerate(names):
            self.places[name] = buffer, Panels(width, depth_axes, sum(columns[:position]))

    def panels_for(self, linear: Value) -> Buffer | None:
        """The buffer that holds this layer's weight just as its kernel wants it, if there is one."""
        names, depth_axes = matrix_of(linear)
        buffer, panels = self.places[names[0]] if names else (None, None)
        if not buffer or not panels or not isinstance(linear.op, ops.FusedLinear):
            return None
        is_alike = (buffer.members, panels.depth_axes, self._groups[buffer]) == (names, depth_axes, linear.op.groups)
        return buffer if is_alike else None

    def contents(self, buffer: Buffer, weights: Mapping[str, Array]) -> Array:
        dtype = numpy_dtype(stored_dtype(buffer.dtype))
        _, layout = self.places[buffer.members[0]]
        if not layout:
            value = weights[buffer.members[0]]
            return np.asarray(value if value.size else np.zeros(buffer.shape), dtype, order="C")
        count, depth, width = buffer.shape
        matrix = np.zeros((depth, count * width), dtype)
        for name in buffer.members:
            _, layout = self.places[name]
            assert layout
            piece = np.moveaxis(weights[name], layout.depth_axes, range(len(layout.depth_axes))).reshape(depth, -1)
            matrix[:, layout.first_column : layout.first_column + piece.shape[1]] = piece
        return np.ascontiguousarray(matrix.reshape(depth, count, width).swapaxes(0, 1))

    def total_bytes(self) -> int:
        return sum(math.prod(each.shape) * stored_itemsize(each.dtype) for each in self.buffers)

    def table(self, weights: Mapping[str, Array], cuts: Mapping[str, DimShardings]) -> Sequence[ParameterInfo]:
        return [
            ParameterInfo(
                name=name,
                dims=[_name_before_sharding(dim) for dim in self.parameters[name].dims],
                shape=weights[name].shape,
                dtype=buffer.dtype,
                mutable=buffer.mutable,
                buffer=buffer.name,
                panels=panels,
                crc32=zlib.crc32(np.asarray(weights[name], numpy_dtype(buffer.dtype)).tobytes()),
                cuts=cuts.get(name) or [None] * weights[name].ndim,
            )
            for name, (buffer, panels) in sorted(self.places.items())
        ]


def _name_before_sharding(dim: DimExpr) -> str:
    origin = dim.root.origin if dim.root else None
    return origin.original if origin and origin.kind == "shard" else dim.name


def as_stored(value: Value) -> Value:
    """The value before it was renamed, or widened from 16 bits."""
    while isinstance(value.op, ops.Rename) or (value.op == ops.Cast("float32") and value.operands[0].dtype in HALVES):
        value = value.operands[0]
    return value


def matrix_of(linear: Value) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The parameters that lie side by side in a layer's weight (none, if it is computed), and their contracted axes."""
    assert isinstance(linear.op, ops.FusedLinear)
    weight = linear.operands[1]
    depth_axes = tuple(map(weight.dims.index, linear.op.weight_dims))
    pieces = [weight := as_stored(weight)]
    if isinstance(weight.op, ops.Concat) and len(weight.dims) == 2 and depth_axes == (0,):
        side_by_side = all(piece.dims[1] == part for piece, part in zip(weight.operands, weight.op.parts, strict=True))
        pieces = [as_stored(piece) for piece in weight.operands] if side_by_side else pieces
    names = tuple(piece.op.name for piece in pieces if isinstance(piece.op, ops.ReadParameter))
    return (names if len(names) == len(pieces) else ()), depth_axes
