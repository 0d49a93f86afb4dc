"""A GPU kernel's operands: tensors that are read in place, along a few axes that each stand for a group of dims."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from dimc.format.dtypes import FLOAT8, HALVES
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.patterns import is_lookup
from dimc.ir.traits import Trait
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.common.views import Extent, View, extent, view_of
from dimc.targets.iree.kernels.gathered import Indirect
from dimc.targets.iree.lowering.functions import Lowering

_DEEPEST_SEARCH = 8


class Digit(NamedTuple):
    """One digit of an index. An index along an axis is a number in mixed radix, and each of its digits has a stride."""

    radix: Extent
    stride: Extent


# From the lowest digit on. An operand that is the same all along an axis has no digits there.
Axis = tuple[Digit, ...]


class Frames(NamedTuple):
    """The indirection table of an operand.

    At an element's indices, `table` holds how many times `stride` further on it lies; with `has_gaps`, -1 for 0.

    With `last`, an entry is clamped to the frames from 0 to that one.
    """

    table: "Strided"
    stride: Extent
    has_gaps: bool
    last: int | None = None


class Fields(NamedTuple):
    """How narrow numbers are packed into words.

    The tensor holds words of numbers of `bits` bits each. Along the second axis, each serves `repeats` indices.
    """

    bits: int
    repeats: int


@dataclass(frozen=True)
class Strided:
    """A kernel's operand, with strides for each of its axes.

    `is_aligned` says that the tensor surely begins at a multiple of 16 bytes, as wide loads need.
    """

    tensor: SsaTensor
    axes: tuple[Axis, ...]
    offsets: tuple[Extent, ...] = ()
    is_aligned: bool = False
    frames: Frames | None = None
    fields: Fields | None = None

    @classmethod
    def of(cls, low: Lowering, value: Value, *groups: Sequence[DimExpr]) -> Self:
        return cls.of_view(stored_view(low, value), *groups)

    @classmethod
    def of_view(cls, view: View, *groups: Sequence[DimExpr]) -> Self:
        axes = tuple(_axis(view, group) for group in groups)
        return cls(view.tensor.backing or view.tensor, axes, view.offsets, view.is_aligned)

    @classmethod
    def of_indirect(cls, low: Lowering, indirect: Indirect, *groups: Sequence[DimExpr]) -> Self:
        table = cls.of_view(View.whole(indirect.table.generated(low)), *groups)
        frames = Frames(table, indirect.frame_stride, indirect.has_gaps)
        return replace(cls.of_view(indirect.view, *groups), frames=frames)

    @classmethod
    def of_lookup(cls, low: Lowering, value: Value, rows: Sequence[DimExpr], column: DimExpr) -> Self:
        """An operand along rows and columns. Rows of a parameter are read where they lie."""
        if not is_lookup(value) or low.module.storage.is_in_panels(value.operands[0]):
            return cls.of(low, value, rows, [column])
        table, index = value.operands
        (axis,) = value.op.named_dims()
        if not axis.size or column in index.dims or not set(index.dims).isdisjoint(table.dims):
            return cls.of(low, value, rows, [column])
        view = stored_view(low, table)
        frames = Frames(cls.of(low, index, rows, [column]), view.strides[axis], False, axis.size - 1)
        others = {dim: stride for dim, stride in view.strides.items() if dim != axis}
        return replace(cls.of_view(replace(view, strides=others), rows, [column]), frames=frames)

    @classmethod
    def of_true_size(cls, low: Lowering, dims: Sequence[DimExpr]) -> Self | None:
        """The number of positions that count along these dims, if it is less than their capacity."""
        return cls.of(low, low.true_sizes[dims[0]], ()) if len(dims) == 1 and dims[0] in low.true_sizes else None

    @classmethod
    def output(cls, code: TensorCode, dims: Sequence[DimExpr], dtype: str, *groups: Sequence[DimExpr]) -> Self:
        return cls.of_view(output_view(code, dims, dtype), *groups)

    def is_contiguous(self, axis: int) -> bool:
        return bool(self.axes[axis]) and self.axes[axis][0].stride == 1

    def repeated(self, count: int) -> Self:
        """Return this operand with each element standing for `count` indices along the second axis."""
        first, second, *others = self.axes
        fields = self.fields and Fields(self.fields.bits, self.fields.repeats * count)
        return replace(self, axes=(first, second and (Digit(count, 0), *second), *others), fields=fields)

    def unrepeated(self) -> Self:
        """Undo `repeated`, so that each element or word has one index along the second axis."""
        first, second, *others = self.axes
        return replace(self, axes=(first, second[1:], *others), fields=None)


def _axis(view: View, dims: Sequence[DimExpr]) -> Axis:
    digits: list[Digit] = []
    for dim in reversed(dims):
        radix = extent([dim])
        stride = view.strides.get(dim, 0)
        if digits and stride == digits[-1].radix * digits[-1].stride:
            digits[-1] = Digit(radix * digits[-1].radix, digits[-1].stride)
        elif radix != 1:
            digits.append(Digit(radix, stride))
    return tuple(digits) if any(digit.stride for digit in digits) else ()


def output_view(code: TensorCode, dims: Sequence[DimExpr], dtype: str) -> View:
    """Allocate a buffer of its own for a kernel's result.

    IREE would else have the kernel write straight into a concat, at any offset.
    """
    return replace(View.whole(code.allocate(dims, dtype)), is_aligned=True)


def stored_view(low: Lowering, value: Value) -> View:
    return view_of(low, value, _as_stored)


def keep_narrow_copy(low: Lowering, tensor: SsaTensor, copy: SsaTensor) -> None:
    low.copies[tensor.ssa, copy.dtype] = copy


def narrow_view(low: Lowering, value: Value, dtype: str, *, is_worth_a_copy: bool) -> View:
    """A view of the 16-bit copy that the value's kernel has stored. If there is none, IREE may make one."""

    def narrowed(low: Lowering, origin: Value) -> View:
        view = _as_stored(low, origin)
        tensor = view.tensor
        if tensor.dtype != "float32" or isinstance(origin.op, ops.ReadParameter | ops.Cast):
            return view
        if is_worth_a_copy and (tensor.ssa, dtype) not in low.copies:
            keep_narrow_copy(low, tensor, low.code.convert(tensor, dtype))
        copy = low.copies.get((tensor.ssa, dtype))
        return replace(View.whole(copy), is_aligned=True) if copy else view

    return view_of(low, value, narrowed)


def _as_stored(low: Lowering, value: Value) -> View:
    """Return the value before any widening from 16 bits.

    The kernels widen as they load, so a 16-bit tensor needs no float32 copy.
    """
    if value.op == ops.Cast("float32") and value.operands[0].dtype in HALVES:
        return stored_view(low, value.operands[0])
    tensor = low[value]
    if isinstance(value.op, ops.ReadParameter):
        buffer, panels = low.module.storage.places[value.op.name]
        if buffer.mutable or buffer.dtype == FLOAT8:
            return View.whole(tensor)
        if not panels:
            tensor = low.code.relabel(low.load(buffer), value.dims)
        return replace(View.whole(tensor), is_aligned=True)
    return replace(View.whole(tensor), is_aligned=bool(tensor.backing) or _is_aligned(low, value, _DEEPEST_SEARCH))


def _is_aligned(low: Lowering, value: Value, depth: int) -> bool:
    """Return whether a tensor surely begins at a multiple of 16 bytes.

    IREE reads a contiguous slice in place, at any offset, and an argument may be such a slice. It also drops ops that
    change nothing. So a result is surely aligned only if all that it could turn out to be is.
    """
    if isinstance(value.op, ops.ReadParameter):
        return not low.module.storage.places[value.op.name][0].mutable
    if value.op.has(Trait.FRESH_BUFFER):
        return True
    may_be_operand = value.op.has(Trait.KEEPS_ELEMENTS) or isinstance(value.op, ops.Elementwise)
    if not depth or not may_be_operand:
        return False
    sources = [each for each in value.operands if value.op.has(Trait.RESHAPE) or _rank(each) == _rank(value)]
    return all(_is_aligned(low, each, depth - 1) for each in sources)


def _rank(value: Value) -> int:
    return sum(dim.dimension != 1 for dim in value.dims)
