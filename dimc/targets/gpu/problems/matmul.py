"""Linear layers and other products as a batched matrix product over strided operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

from dimc.format.dtypes import FLOAT8, HALVES
from dimc.format.panels import steps_per_line
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.ops.contraction import GROUP_SIZE
from dimc.ir.uses import layer_input_type
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.storage import StoredPanels
from dimc.targets.common.views import View, row_major
from dimc.targets.gpu.float8 import float8_copy
from dimc.targets.gpu.operands import Digit, Fields, Strided, narrow_view, output_view, stored_view
from dimc.targets.gpu.problems.common import MOST_BESIDE_EXTRAS, element_count
from dimc.targets.gpu.segments import Segments
from dimc.targets.iree.kernels.gathered import Windows, layer_rows
from dimc.targets.iree.lowering.functions import Lowering

if TYPE_CHECKING:
    from dimc.targets.gpu.backend import Backend

LARGE_WEIGHT = 2**16


@dataclass(frozen=True)
class _Grouped:
    """Dims of which the last is shared out among a layer's groups. A single group has no dim."""

    whole: Sequence[DimExpr]
    group: Sequence[DimExpr]
    own: Sequence[DimExpr]

    @classmethod
    def of(cls, dims: Sequence[DimExpr], count: int) -> Self:
        if count == 1:
            return cls(dims, (), dims)
        return cls(dims, [DimExpr(count, name="group")], [*dims[:-1], DimExpr(dims[-1].size // count, name="part")])

    def split(self, view: View) -> View:
        if not self.group or self.whole[-1] not in view.strides:
            return view
        return view.replaced(self.whole[-1], row_major([*self.group, self.own[-1]]))


def _of_panels(low: Lowering, stored: StoredPanels, groups: int) -> Strided:
    count, lines, width = stored.buffer.shape
    bits = stored.buffer.bits
    own = count // groups
    by_group = (Digit(groups, own * lines * width),) if groups > 1 else ()
    by_column = tuple(digit for digit in (Digit(width, 1), Digit(own, lines * width)) if digit.radix != 1)
    axes = by_group, (Digit(lines, width),), by_column
    matrix = Strided(low.load(stored.buffer), axes, (stored.offset,) if stored.offset else (), is_aligned=True)
    return replace(matrix.repeated(steps_per_line(bits)), fields=Fields(bits, 1)) if bits else matrix


def _left_factor(
    low: Lowering,
    op: ops.FusedLinear,
    value: Value,
    backend: "Backend",
    windows: Windows | None,
    rows: Sequence[DimExpr],
    depth: _Grouped,
) -> tuple[Strided, Strided | None]:
    """Return a layer's input in the narrowest copy that its kernel can read, and in float8 the scales of its rows."""
    source, weight, *_ = value.operands
    is_narrow = backend.stores_halves and op.operand_type in HALVES

    def as_matrices(view: View) -> Strided:
        return Strided.of_view(depth.split(view), depth.group, rows, depth.own)

    if op.operand_type == FLOAT8:
        assert backend.quantize_rows
        own_rows = [dim for dim in rows if dim in source.dims]
        levels, scales = float8_copy(low, source, own_rows, op.dims[0], backend.quantize_rows)
        return as_matrices(levels), Strided.of_view(scales, rows)
    if windows:
        narrowed = partial(narrow_view, dtype=op.operand_type, is_worth_a_copy=False)
        indirect = windows.by_strides(low, narrowed if is_narrow else stored_view)
        indirect = replace(indirect, view=depth.split(indirect.view))
        return Strided.of_indirect(low, indirect, depth.group, rows, depth.own), None
    if is_narrow:
        is_large = math.prod(dim.size for dim in weight.dims) >= LARGE_WEIGHT
        return as_matrices(narrow_view(low, source, op.operand_type, is_worth_a_copy=is_large)), None
    return as_matrices(stored_view(low, source)), None


@dataclass(frozen=True)
class MatmulProblem:
    """`out[entry, row, column] = epilogue(left[entry, row, :] . right[entry, :, column], captured...)`.

    `lengths` may cut each entry's rows, columns and depth short. If `by_group` holds scales and zero points, `right`
    stands for `(right - zero) * scale`. A kernel may also write the result in 16 bits, into `narrow`.

    `row_scales` multiply the product of a `left` in float8. A `twin` has the same `left` and sizes, and the epilogue
    takes its result as its second argument, so that it never reaches memory.

    With an argmax, `out` is [row, run, part]. It holds the key and column of the best result in each run of columns.

    With `segments`, an entry is a piece of a segment. Its expert and the rows that it lists then index the operands.
    """

    left: Strided
    right: Strided
    out: Strided
    entries: Size
    rows: Size
    columns: Size
    depth: Size
    op: ops.Dot | ops.FusedLinear | ops.RaggedMatmul
    epilogue: Block | None = None
    captured: Sequence[Strided] = ()
    lengths: Sequence[Strided | None] = (None, None, None)
    by_group: Sequence[Strided] = ()
    narrow: Strided | None = None
    is_of_weight: bool = False  # Whether `right` is a parameter that nothing writes.
    row_scales: Strided | None = None
    twin: "MatmulProblem | None" = None
    segments: Segments | None = None

    @property
    def most_terms(self) -> int:
        return most_terms(self.op.dims)

    @property
    def has_argmax(self) -> bool:
        return isinstance(self.op, ops.FusedLinear) and self.op.argmax

    def has_whole_blocks(self, k_block: int) -> bool:
        return isinstance(self.depth, int) and not self.depth % k_block and not self.lengths[2]

    @classmethod
    def of_linear(
        cls,
        low: Lowering,
        op: ops.FusedLinear,
        value: Value,
        backend: "Backend",
        twin: Value | None = None,
        segments: Segments | None = None,
    ) -> Self:
        """State a linear layer as a matrix product.

        Each of the layer's groups is an entry, or each piece of its `segments`.
        """
        source, weight, *_ = value.operands
        stores_halves = backend.stores_halves
        windows = Windows.of(low, source, op) if op.operand_type != FLOAT8 else None
        rows = windows.rows if windows else layer_rows(low, op, value)
        depth = _Grouped.of(op.dims, op.groups)
        columns = _Grouped.of(op.columns(weight.type), op.groups)
        blocks = op.experts or columns.group

        def like_result(view: View) -> Strided:
            return Strided.of_view(columns.split(view), blocks, rows, columns.own)

        left, row_scales = _left_factor(low, op, value, backend, windows, rows, depth)

        def matrix(operand: Value) -> Strided:
            if stored := low.module.storage.panels_for(value, operand):
                return _of_panels(low, stored, op.blocks)
            own_depth = [operand.dims[weight.dims.index(dim)] for dim in op.weight_dims]
            return Strided.of_view(columns.split(stored_view(low, operand)), blocks, own_depth, columns.own)

        right, *by_group = map(matrix, op.matrices(value.operands))
        has_spare_operand = len(value.operands) <= MOST_BESIDE_EXTRAS
        narrow = layer_input_type(low.body, value) if stores_halves and has_spare_operand and not op.argmax else None
        if op.argmax:
            run = backend.argmax_run(op, columns.own[0].size)
            runs, parts = (DimExpr(size) for size in (math.ceil(columns.own[0].size / run), 2))
            out = Strided.output(low.code, [*rows, runs, parts], "int32", rows, [runs], [parts])
        else:
            out = like_result(output_view(low.code, [*rows, *columns.whole], value.dtype))
        true_rows = Strided.of_true_size(low, rows) if has_spare_operand else None
        result, *others = op.epilogue.arguments
        read = sorted(zip(op.captured(value.operands), others, strict=True), key=lambda pair: pair[0] is not twin)
        return cls(
            left=left,
            right=right,
            out=out,
            entries=segments.pieces if segments else op.groups,
            rows=segments.most_rows if segments else element_count(low, rows),
            columns=element_count(low, columns.own),
            depth=element_count(low, depth.own),
            op=op,
            epilogue=replace(op.epilogue, arguments=(result, *(argument for _, argument in read))),
            captured=[like_result(stored_view(low, each)) for each, _ in read if each is not twin],
            lengths=[segments.counts if segments else true_rows, None, None],
            by_group=[each.repeated(GROUP_SIZE) for each in by_group],
            narrow=like_result(output_view(low.code, [*rows, *columns.whole], narrow)) if narrow else None,
            is_of_weight=low.module.storage.panels_for(value, weight) is not None,
            row_scales=row_scales,
            twin=cls.of_linear(low, twin.op, twin, backend) if twin and isinstance(twin.op, ops.FusedLinear) else None,
            segments=segments,
        )

    @classmethod
    def of_product(cls, low: Lowering, op: ops.Dot | ops.RaggedMatmul, value: Value) -> Self:
        """State a product of two computed tensors as a matrix product."""
        left, right, *counts = value.operands
        shared, rows, columns = ops.Dot(op.dims).groups(low[left].dims, low[right].dims)
        if all(dim.is_static() for dim in rows) and any(dim.is_dynamic() for dim in columns):
            left, right = right, left  # So that features stay last.
            rows, columns = columns, rows
        lengths = dict(zip(op.ragged, counts, strict=True)) if isinstance(op, ops.RaggedMatmul) else {}
        return cls(
            left=Strided.of(low, left, shared, rows, op.dims),
            right=Strided.of(low, right, shared, op.dims, columns),
            out=Strided.output(low.code, [*shared, *rows, *columns], value.dtype, shared, rows, columns),
            entries=element_count(low, shared),
            rows=element_count(low, rows),
            columns=element_count(low, columns),
            depth=product(map(low.code.size, op.dims)),
            op=op,
            lengths=[
                Strided.of(low, lengths[group[0]], shared) if group[0] in lengths else None
                for group in (rows, columns, op.dims)
            ],
        )
