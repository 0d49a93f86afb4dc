"""The parameter table: which buffer holds each parameter, and in which layout."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from dimc.format.dtypes import FLOAT8, HALVES, stored_itemsize
from dimc.format.manifest import ParameterInfo
from dimc.format.mesh import DimShardings
from dimc.format.panels import Panels, panels_shape
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.program import Program
from dimc.support.lazy_weights import Weight, is_zero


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
    bits: int = 0  # The bits of each number in a word, if it holds words.


@dataclass(frozen=True)
class StoredPanels:
    buffer: Buffer
    offset: int  # In elements.


@dataclass(frozen=True)
class PanelRules:
    """What a target's linear kernel wants: a panel's width, and whether bfloat16s lie in pairs.

    The width is for a matrix with the given columns, depth and dtype. It may be a weight's scales.
    """

    width: Callable[[ops.FusedLinear, int, int, str], int]
    takes_pairs: Callable[[ops.FusedLinear], bool] = lambda _: False


@dataclass(frozen=True)
class _Cut:
    """The panels in which a layer wants the parameters that make up one of its matrices."""

    names: tuple[str, ...]
    layout: Panels
    groups: int


class Storage:
    """The table of where each parameter is stored.

    Each parameter is stored once. A read-only weight takes the layout of one linear kernel that reads it.
    """

    def __init__(
        self, program: Program, given: Mapping[str, Weight], rules: PanelRules, keeps_narrow: bool = True
    ) -> None:
        """Plan where each parameter is stored.

        With `keeps_narrow`, a read-only float32 parameter that is `given` in 16 or 8 bits stays that narrow.

        Without it, no buffer has a narrow type, and so integers in panels are packed into words.
        """
        self._rules = rules
        self._keeps_narrow = keeps_narrow
        self.parameters = program.parameters()
        self._given = given
        self.buffers: list[Buffer] = []
        self.places: dict[str, tuple[Buffer, Panels | None]] = {}
        self._groups: dict[Buffer, int] = {}  # How many groups or experts each buffer's panels were cut for.
        written = program.written_parameters()
        cuts = [
            self._cut(value, matrix)
            for value in program.values()
            if isinstance(value.op, ops.FusedLinear)
            for matrix in value.op.matrices(value.operands)
        ]
        # Merged layers go first, since a layer on its own can read its part of their panels.
        for cut in sorted(filter(None, cuts), key=lambda each: -len(each.names)):
            if len({name for name in cut.names if name not in self.places} - written) == len(cut.names):
                self._add_panels(cut)
        for name in self.parameters:
            if name not in self.places:
                shape = tuple(max(size, 1) for size in self.shape(name))
                self.places[name] = self._add_buffer((name,), shape, name in written), None

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.parameters[name].dims)

    def _given_dtype(self, names: Sequence[str]) -> str | None:
        dtype, *others = {self._given[name].dtype.name for name in names}
        return None if others else str(dtype)

    def _read_only_dtype(self, names: Sequence[str]) -> str:
        dtype = self.parameters[names[0]].dtype
        given = self._given_dtype(names)
        # A bias or a norm's scale would only be widened again at loading.
        stays_narrow = given == FLOAT8 or (given in HALVES and len(self.shape(names[0])) > 1)
        return given if given and stays_narrow and self._keeps_narrow and dtype == "float32" else dtype

    def _add_buffer(self, members: tuple[str, ...], shape: tuple[int, ...], mutable: bool, bits: int = 0) -> Buffer:
        dtype = self.parameters[members[0]].dtype if mutable else self._read_only_dtype(members)
        starts_at_zero = mutable and is_zero(self._given[members[0]])
        # IREE makes symbols of these names by replacing punctuation, so only the number keeps them apart.
        name = f"{len(self.buffers)}.{members[0]}"
        self.buffers.append(Buffer(name, shape, "int32" if bits else dtype, mutable, members, starts_at_zero, bits))
        return self.buffers[-1]

    def _cut(self, linear: Value, matrix: Value) -> _Cut | None:
        """Plan the panels of a layer's matrix, or return None if it cannot be stored in panels."""
        op = linear.op
        assert isinstance(op, ops.FusedLinear)
        weight = linear.operands[1]
        depth_axes = tuple(map(weight.dims.index, op.weight_dims))
        if not (names := _side_by_side(matrix, depth_axes)):
            return None
        if op.experts and weight.type.without(op.weight_dims)[:1] != op.experts:  # Their columns would interleave.
            return None
        columns = math.prod(dim.size for dim in op.columns(weight.type)) // op.groups
        depth = math.prod(matrix.dims[axis].size for axis in depth_axes)
        width = self._rules.width(op, columns, depth, self._given_dtype(names) or "float32")
        if op.blocks > 1 and columns % width:  # A panel would reach into the next block.
            return None
        bits = 0
        if self._given_dtype(names) == "int8":
            bits = 8 if not self._keeps_narrow or (matrix is weight and op.operand_type == "int8") else 0
            bits = 4 if matrix is weight and op.has_group_scales else bits
        elif self._read_only_dtype(names) == "bfloat16" and self._rules.takes_pairs(op):
            bits = 16
        return _Cut(names, Panels(width, depth_axes, 0, bits), op.blocks)

    def _add_panels(self, cut: _Cut) -> None:
        layout = cut.layout
        depth = math.prod(self.shape(cut.names[0])[axis] for axis in layout.depth_axes)
        columns = [math.prod(self.shape(name)) // depth for name in cut.names]
        shape = panels_shape([*map(self.shape, cut.names)], layout)
        buffer = self._add_buffer(cut.names, shape, mutable=False, bits=layout.bits)
        self._groups[buffer] = cut.groups
        for position, name in enumerate(cut.names):
            self.places[name] = buffer, replace(layout, first_column=sum(columns[:position]))

    def panels_for(self, linear: Value, matrix: Value) -> StoredPanels | None:
        """The panels that hold one of this layer's matrices just as its kernel wants it, if there are such."""
        if not (cut := self._cut(linear, matrix)):
            return None
        buffer, layout = self.places[cut.names[0]]
        if not layout or layout.first_column % layout.width or replace(layout, first_column=0) != cut.layout:
            return None
        members = buffer.members[buffer.members.index(cut.names[0]) :][: len(cut.names)]
        if (members, self._groups[buffer]) != (cut.names, cut.groups):
            return None
        return StoredPanels(buffer, layout.first_column * buffer.shape[1])

    def is_in_panels(self, parameter: Value) -> bool:
        assert isinstance(parameter.op, ops.ReadParameter)
        return self.places[parameter.op.name][1] is not None

    def is_read_in_panels(self, function: Block, value: Value) -> bool:
        """Whether only layers read the value, each from its stored panels. Then it needs no tensor of its own."""
        if not isinstance(value.op, ops.ReadParameter | ops.Concat) or value in function.returned:
            return False

        def needs_no_tensor(user: Value) -> bool:
            if not isinstance(user.op, ops.FusedLinear):
                return self.is_read_in_panels(function, user)
            is_matrix = value not in (user.operands[0], *user.op.captured(user.operands))
            return is_matrix and value in user.op.matrices(user.operands) and self.panels_for(user, value) is not None

        return all(map(needs_no_tensor, function.users[value]))

    def total_bytes(self) -> int:
        return sum(math.prod(each.shape) * stored_itemsize(each.dtype) for each in self.buffers)

    def table(self, weights: Mapping[str, Weight], cuts: Mapping[str, DimShardings]) -> Sequence[ParameterInfo]:
        return [
            ParameterInfo(
                name=name,
                dims=[_name_before_sharding(dim) for dim in self.parameters[name].dims],
                shape=weights[name].shape,
                dtype=_number_type(buffer),
                mutable=buffer.mutable,
                buffer=buffer.name,
                panels=panels,
                crc32=None,
                cuts=cuts.get(name) or [None] * len(weights[name].shape),
            )
            for name, (buffer, panels) in sorted(self.places.items())
        ]


def _number_type(buffer: Buffer) -> str:
    return {0: buffer.dtype, 16: "bfloat16"}.get(buffer.bits, "int8")


def _name_before_sharding(dim: DimExpr) -> str:
    origin = dim.root.origin if dim.root else None
    return origin.original if origin and origin.kind == "shard" else dim.name


def as_stored(value: Value) -> Value:
    """The value before it was renamed, or widened from 16 bits."""
    while isinstance(value.op, ops.Rename) or (value.op == ops.Cast("float32") and value.operands[0].dtype in HALVES):
        value = value.operands[0]
    return value


def _side_by_side(matrix: Value, depth_axes: tuple[int, ...]) -> tuple[str, ...]:
    """The parameters that make up a layer's matrix; none, if it is computed."""
    pieces = [weight := as_stored(matrix)]
    if isinstance(weight.op, ops.Concat) and len(weight.dims) > 1 and len(depth_axes) == 1:
        axis = 0 if depth_axes[0] else 1
        side_by_side = all(
            piece.dims[axis] == part for piece, part in zip(weight.operands, weight.op.parts, strict=True)
        )
        pieces = [as_stored(piece) for piece in weight.operands] if side_by_side else pieces
    names = tuple(piece.op.name for piece in pieces if isinstance(piece.op, ops.ReadParameter))
    return names if len(names) == len(pieces) else ()
