"""Each fused op as a problem over strided operands, with nothing left of its dims but their sizes on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, Self

from dimc.format.dtypes import FLOAT8, HALVES
from dimc.format.panels import steps_per_line
from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Block, Value
from dimc.ir.ops.attention import ROWS
from dimc.ir.ops.contraction import GROUP_SIZE
from dimc.ir.patterns import is_lookup
from dimc.ir.uses import layer_input_type
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.summation import LONGEST_DEPTH, most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.storage import PanelRules, StoredPanels
from dimc.targets.common.views import View, row_major
from dimc.targets.gpu.float8 import Float8Rows, QuantizeRows, float8_copy, quantizes_to_float8
from dimc.targets.gpu.operands import Digit, Fields, Strided, narrow_view, output_view, stored_view
from dimc.targets.gpu.paged_problem import PagedAttentionProblem
from dimc.targets.gpu.segments import Segments
from dimc.targets.gpu.statistics import statistics_of
from dimc.targets.gpu.sum_problem import AttentionSumProblem
from dimc.targets.iree.kernels.gathered import Gathered, Indirect, Windows, layer_rows
from dimc.targets.iree.lowering.functions import Lowering

LARGE_WEIGHT = 2**16
# A dispatch takes 16 buffers. With more operands, a kernel does without its true rows and its narrow copy.
MOST_BESIDE_EXTRAS = 12

# How attention reads what its scores capture, given the dims of the queries and the keys.
BiasViewer = Callable[[Lowering, Value, DimExpr, DimExpr], View]


def _count(low: Lowering, dims: Sequence[DimExpr]) -> Size:
    return product(map(low.code.extent, dims))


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


@dataclass(frozen=True)
class MatmulProblem:
    """`out[entry, row, column] = epilogue(left[entry, row, :] . right[entry, :, column], captured...)`.

    `lengths` may cut each entry's rows, columns and depth short. If `by_group` holds scales and zero points, `right`
    stands for `(right - zero) * scale`. A kernel may also write the result in 16 bits, into `narrow`.

    `row_scales` multiply the product of a `left` in float8. A `twin` has the same `left` and sizes, and the epilogue
    takes its result as its second argument, so that it never reaches memory.

    With an argmax, `out` is [row, run, part]. It holds the key and column of the best result in each run of columns.

    With `segments`, an entry is a piece of one. Its expert and the rows that it lists then index the operands.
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

        row_scales = None
        if op.operand_type == FLOAT8:
            assert backend.quantize_rows
            own_rows = [dim for dim in rows if dim in source.dims]
            levels, scales = float8_copy(low, source, own_rows, op.dims[0], backend.quantize_rows)
            left = Strided.of_view(depth.split(levels), depth.group, rows, depth.own)
            row_scales = Strided.of_view(scales, rows)
        elif windows:
            is_narrow = stores_halves and op.operand_type in HALVES
            narrowed = partial(narrow_view, dtype=op.operand_type, is_worth_a_copy=False)
            indirect = windows.by_strides(low, narrowed if is_narrow else stored_view)
            indirect = replace(indirect, view=depth.split(indirect.view))
            left = Strided.of_indirect(low, indirect, depth.group, rows, depth.own)
        elif stores_halves and op.operand_type in HALVES:
            is_large = math.prod(dim.size for dim in weight.dims) >= LARGE_WEIGHT
            view = narrow_view(low, source, op.operand_type, is_worth_a_copy=is_large)
            left = Strided.of_view(depth.split(view), depth.group, rows, depth.own)
        else:
            left = Strided.of_view(depth.split(stored_view(low, source)), depth.group, rows, depth.own)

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
            rows=segments.most_rows if segments else _count(low, rows),
            columns=_count(low, columns.own),
            depth=_count(low, depth.own),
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
            entries=_count(low, shared),
            rows=_count(low, rows),
            columns=_count(low, columns),
            depth=product(map(low.code.size, op.dims)),
            op=op,
            lengths=[
                Strided.of(low, lengths[group[0]], shared) if group[0] in lengths else None
                for group in (rows, columns, op.dims)
            ],
        )


@dataclass(frozen=True)
class DepthwiseProblem:
    """A depthwise convolution.

    `source` is [row, tap, channel], `weight` is [tap, channel], and the others are [row, channel].
    """

    source: Strided
    weight: Strided
    out: Strided
    captured: Sequence[Strided]
    rows: Size
    taps: Size
    op: ops.Depthwise

    @classmethod
    def of(cls, low: Lowering, op: ops.Depthwise, value: Value) -> Self:
        source, weight, *captured = value.operands
        channels = [op.channels]
        gathered = Gathered.of(low, source)
        if gathered and not gathered.fill and op.channels not in gathered.indexed:
            rows = [dim for dim in gathered.dims_in_order(low) if dim not in (*op.dims, op.channels)]
            indirect = Indirect.of(low, gathered, channels, stored_view)
            windows = Strided.of_indirect(low, indirect, rows, op.dims, channels)
        else:
            rows = [dim for dim in low[source].dims if dim not in (*op.dims, op.channels)]
            windows = Strided.of(low, source, rows, op.dims, channels)
        return cls(
            source=windows,
            weight=Strided.of_view(View.whole(low.code.arrange(low[weight], [*op.dims, *channels])), op.dims, channels),
            out=Strided.output(low.code, [*rows, *channels], value.dtype, rows, channels),
            captured=[Strided.of(low, each, rows, channels) for each in captured],
            rows=_count(low, rows),
            taps=_count(low, op.dims),
            op=op,
        )


class RelativeOperands(NamedTuple):
    """The operands of scores by relative position.

    `query` and `table` are [head, token or distance, feature]. `length` may cut the table's `most` entries short.
    """

    query: Strided
    table: Strided
    offset: Strided
    length: Strided | None
    most: Size

    @classmethod
    def of(cls, low: Lowering, op: ops.PackedAttention, value: Value) -> Self:
        named = op.named(value.operands)
        heads = value.dims[1:-1]
        return cls(
            Strided.of(low, named["relative_query"], heads, [op.queries], [op.key_dim]),
            Strided.of(low, named["relative_table"], heads, op.distances, [op.key_dim]),
            Strided.of(low, named["relative_offset"]),
            Strided.of_true_size(low, op.distances),
            low.code.size(*op.distances),
        )


@dataclass(frozen=True)
class FlashAttentionProblem:
    """Attention on packed rows.

    `query`, `key`, `value` and `out` are [head, token, feature], and `rows` the four vectors that say where each row's
    tokens lie. The key range is [row, head, query], and what is captured is [row, head, query, key].
    """

    query: Strided
    key: Strided
    value: Strided
    out: Strided
    rows: Sequence[Strided]
    first_key: Strided | None
    end_key: Strided | None
    captured: Sequence[Strided]
    row_count: Size
    heads: int
    most_queries: Size
    op: ops.PackedAttention
    relative: RelativeOperands | None = None
    statistics: Value | None = None  # Of the same softmax. A kernel may define them, which saves their launch.

    @property
    def is_long(self) -> bool:
        return most_terms([self.op.padded[1]]) > LONGEST_DEPTH

    @classmethod
    def of(cls, low: Lowering, op: ops.PackedAttention, value: Value, viewed: BiasViewer) -> Self:
        named = op.named(value.operands)
        batch = named["key_count"].dims
        heads = value.dims[1:-1]
        queries, keys = op.padded
        captured = [viewed(low, each, queries, keys) for each in op.captured(value.operands)]

        def bound(name: str) -> Strided | None:
            return Strided.of(low, named[name], batch, heads, [queries]) if name in named else None

        return cls(
            query=Strided.of(low, named["query"], heads, [op.queries], [op.key_dim]),
            key=Strided.of(low, named["key"], heads, [op.keys], [op.key_dim]),
            value=Strided.of(low, named["value"], heads, [op.keys], [op.value_dim]),
            out=Strided.output(low.code, value.dims, value.dtype, heads, [op.queries], [op.value_dim]),
            rows=[Strided.of(low, named[name], batch) for name in ROWS],
            first_key=bound("first_key"),
            end_key=bound("end_key"),
            captured=[Strided.of_view(view, batch, heads, [queries], [keys]) for view in captured],
            row_count=low.code.size(batch[0]),
            heads=math.prod(dim.size for dim in heads),
            most_queries=low.code.size(queries),
            op=op,
            relative=RelativeOperands.of(low, op, value) if op.distances else None,
            statistics=statistics_of(low, op, value),
        )


@dataclass(frozen=True)
class DecodeAttentionProblem:
    """Attention in a decoding step.

    The first axis of each operand counts the queries. Then come the keys and the features, where it has them.

    Each `group` of neighbouring queries has the same keys and values, and the same range of them.
    """

    query: Strided
    key: Strided
    value: Strided
    out: Strided
    key_count: Strided
    is_open: Strided | None
    first_key: Strided | None
    end_key: Strided | None
    captured: Sequence[Strided]
    queries: Size
    group: int
    most_keys: Size
    op: ops.DecodeAttention

    @property
    def is_long(self) -> bool:
        return most_terms([self.op.keys]) > LONGEST_DEPTH

    @classmethod
    def of(cls, low: Lowering, op: ops.DecodeAttention, value: Value) -> Self:
        named = op.named(value.operands)
        apart = {dim for name, each in named.items() if name not in ("query", "is_open") for dim in each.dims}
        group = [dim for dim in value.dims[:-1] if dim.dimension and dim not in apart]
        queries = [*(dim for dim in value.dims[:-1] if dim not in group), *group]

        def bound(name: str) -> Strided | None:
            return Strided.of(low, named[name], queries) if name in named else None

        def cached(name: str, features: DimExpr) -> Strided:
            if indirect := Indirect.of_frames(low, value, named[name], features, stored_view):
                return Strided.of_indirect(low, indirect, queries, [op.keys], [features])
            return Strided.of(low, named[name], queries, [op.keys], [features])

        return cls(
            query=Strided.of(low, named["query"], queries, [op.key_dim]),
            key=cached("key", op.key_dim),
            value=cached("value", op.value_dim),
            out=Strided.output(low.code, value.dims, value.dtype, queries, [op.value_dim]),
            key_count=Strided.of(low, named["key_count"], queries),
            is_open=bound("is_open"),
            first_key=bound("first_key"),
            end_key=bound("end_key"),
            captured=[Strided.of(low, each, queries, [op.keys]) for each in op.captured(value.operands)],
            queries=_count(low, queries),
            group=math.prod(dim.size for dim in group),
            most_keys=low.code.size(op.keys),
            op=op,
        )


@dataclass(frozen=True)
class RowReductionProblem:
    """Reductions along each row of a matrix.

    The operands and `out` are [row, column]. `lengths` may cut each row short.

    A kernel may leave out the rows from `true_rows` on, and may also write the result in 16 bits, into `narrow`,
    or else into `float8`.
    """

    operands: Sequence[Strided]
    lengths: Strided | None
    out: Strided
    rows: Size
    columns: Size
    most_columns: int
    body: Block
    true_rows: Strided | None = None
    narrow: Strided | None = None
    float8: Float8Rows | None = None

    @classmethod
    def of(cls, low: Lowering, op: ops.RowReduction, value: Value, stores_halves: bool) -> Self:
        *operands, lengths = value.operands
        widest = max(operands, key=lambda each: len(each.dims))
        rows = [dim for dim in unique([*low[widest].dims, *value.dims]) if dim != op.dim]
        columns = [op.dim] if op.dim in value.dims else []
        has_spare_operand = len(value.operands) + sum(map(is_lookup, operands)) <= MOST_BESIDE_EXTRAS
        narrow = layer_input_type(low.body, value) if stores_halves and has_spare_operand and columns else None
        is_whole = isinstance(lengths.op, ops.Constant) or lengths.op == ops.Length(op.dim)
        is_rounded = (
            has_spare_operand
            and not narrow
            and any(quantizes_to_float8(each, value, op.dim) for each in low.body.users[value])
        )
        return cls(
            operands=[
                Strided.of_lookup(low, each, rows, op.dim)
                if has_spare_operand
                else Strided.of(low, each, rows, [op.dim])
                for each in operands
            ],
            lengths=None if is_whole else Strided.of(low, lengths, rows),
            true_rows=Strided.of_true_size(low, rows) if has_spare_operand else None,
            narrow=Strided.output(low.code, [*rows, *columns], narrow, rows, columns) if narrow else None,
            float8=Float8Rows.allocated(low, rows, op.dim) if is_rounded else None,
            out=Strided.output(low.code, [*rows, *columns], value.dtype, rows, columns),
            rows=_count(low, rows),
            columns=low.code.size(op.dim),
            most_columns=most_terms([op.dim]),
            body=op.body,
        )

    @property
    def reductions(self) -> list[tuple[ops.Reduce, Value]]:
        return [(step.op, step) for step in self.body.values if isinstance(step.op, ops.Reduce)]

    @property
    def gives_rows(self) -> bool:
        """Whether the result has whole rows, and not one number for each."""
        return bool(self.body.results[0].dims)


class Backend(Protocol):
    """Writes and dispatches the kernel of each kind of problem, and returns the result."""

    @property
    def panels(self) -> PanelRules: ...

    @property
    def stores_halves(self) -> bool:
        """Whether its kernels store a 16-bit copy of a result that a layer rounds, beside the one in float32."""

    @property
    def quantize_rows(self) -> QuantizeRows | None:
        """The kernel that quantizes rows to float8, or None if the back end's layers take no float8."""

    @property
    def twin_sums(self) -> Callable[[Lowering, AttentionSumProblem, AttentionSumProblem], list[SsaTensor]] | None:
        """Launches an attention sum together with its twin. None, if each takes a launch of its own."""

    def argmax_run(self, op: ops.FusedLinear, columns: int) -> int:
        """Return of how many neighbouring columns the matmul kernel keeps the best."""

    def takes_twins(self, columns: int, depth: int) -> bool:
        """Whether its kernel for a layer of this size computes a `twin` too."""

    def matmul(self, low: Lowering, problem: MatmulProblem) -> SsaTensor: ...

    def flash_attention(self, low: Lowering, problem: FlashAttentionProblem) -> SsaTensor: ...

    def attention_sum(self, low: Lowering, problem: AttentionSumProblem) -> SsaTensor: ...

    def decode_attention(self, low: Lowering, problem: DecodeAttentionProblem) -> SsaTensor: ...

    def paged_attention(self, low: Lowering, problem: PagedAttentionProblem) -> SsaTensor: ...

    def row_reduction(self, low: Lowering, problem: RowReductionProblem) -> SsaTensor: ...
