"""Each fused op as a problem over strided operands, with nothing left of its dims but their sizes on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Block, Value
from dimc.ir.ops.attention import ROWS
from dimc.ir.types import TensorType
from dimc.targets.emit.code import Size
from dimc.targets.emit.host import product
from dimc.targets.emit.summation import LONGEST_DEPTH, most_terms
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.gpu.operands import Digit, Strided
from dimc.targets.lowering.functions import Lowering


def _count(low: Lowering, dims: Sequence[DimExpr]) -> Size:
    return product(map(low.code.width, dims))


@dataclass(frozen=True)
class MatmulProblem:
    """`out[entry, row, column] = epilogue(left[entry, row, :] . right[entry, :, column], captured...)`.

    `lengths` may cut each entry's rows, columns and depth short.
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

    @property
    def most_terms(self) -> int:
        return most_terms(self.op.dims)

    def has_whole_blocks(self, k_block: int) -> bool:
        return isinstance(self.depth, int) and not self.depth % k_block and not self.lengths[2]

    @classmethod
    def of_linear(cls, low: Lowering, op: ops.FusedLinear, value: Value) -> Self:
        source, weight, *captured = value.operands
        rows = [dim for dim in low[source].dims if dim not in op.dims]
        columns = weight.type.without(op.weight_dims)
        if buffer := low.module.storage.panels_for(value):
            count, depth, width = buffer.shape
            by_column = (Digit(width, 1), Digit(count, depth * width)) if count > 1 else (Digit(width, 1),)
            right = Strided(low.load(buffer), ((), (Digit(depth, width),), by_column), is_aligned=True)
        else:
            right = Strided.of(low, weight, (), op.weight_dims, columns)
        return cls(
            left=Strided.of(low, source, (), rows, op.dims),
            right=right,
            out=Strided.output(low.code, [*rows, *columns], value.dtype, (), rows, columns),
            entries=1,
            rows=_count(low, rows),
            columns=_count(low, columns),
            depth=_count(low, op.dims),
            op=op,
            epilogue=op.epilogue,
            captured=[Strided.of(low, each, (), rows, columns) for each in captured],
        )

    @classmethod
    def of_product(cls, low: Lowering, op: ops.Dot | ops.RaggedMatmul, value: Value) -> Self:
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
class FlashAttentionProblem:
    """`query`, `key`, `value` and `out` are [head, token, feature], and `rows` the four vectors that say where each
    row's tokens lie. The key range is [row, head, query], and what is captured is [row, head, query, key]."""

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

    @property
    def is_long(self) -> bool:
        return most_terms([self.op.padded[1]]) > LONGEST_DEPTH

    @classmethod
    def of(cls, low: Lowering, op: ops.PackedAttention, value: Value) -> Self:
        named = op.named(value.operands)
        batch = named["key_count"].dims
        heads = value.dims[1:-1]
        queries, keys = op.padded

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
            captured=[Strided.of(low, each, batch, heads, [queries], [keys]) for each in op.captured(value.operands)],
            row_count=low.code.size(batch[0]),
            heads=math.prod(dim.size for dim in heads),
            most_queries=low.code.size(queries),
            op=op,
        )


@dataclass(frozen=True)
class DecodeAttentionProblem:
    """The first axis of each operand counts the queries. Then come the keys and the features, where it has them."""

    query: Strided
    key: Strided
    value: Strided
    out: Strided
    key_count: Strided
    first_key: Strided | None
    end_key: Strided | None
    captured: Sequence[Strided]
    queries: Size
    most_keys: Size
    op: ops.DecodeAttention

    @property
    def is_long(self) -> bool:
        return most_terms([self.op.keys]) > LONGEST_DEPTH

    @classmethod
    def of(cls, low: Lowering, op: ops.DecodeAttention, value: Value) -> Self:
        named = op.named(value.operands)
        queries = value.dims[:-1]

        def bound(name: str) -> Strided | None:
            return Strided.of(low, named[name], queries) if name in named else None

        return cls(
            query=Strided.of(low, named["query"], queries, [op.key_dim]),
            key=Strided.of(low, named["key"], queries, [op.keys], [op.key_dim]),
            value=Strided.of(low, named["value"], queries, [op.keys], [op.value_dim]),
            out=Strided.output(low.code, value.dims, value.dtype, queries, [op.value_dim]),
            key_count=Strided.of(low, named["key_count"], queries),
            first_key=bound("first_key"),
            end_key=bound("end_key"),
            captured=[Strided.of(low, each, queries, [op.keys]) for each in op.captured(value.operands)],
            queries=_count(low, queries),
            most_keys=low.code.size(op.keys),
            op=op,
        )


@dataclass(frozen=True)
class RowReductionProblem:
    """The operands and `out` are [row, column]. `lengths` may cut each row short."""

    operands: Sequence[Strided]
    lengths: Strided | None
    out: Strided
    rows: Size
    columns: Size
    most_columns: int
    body: Block

    @classmethod
    def of(cls, low: Lowering, op: ops.RowReduction, value: Value) -> Self:
        *operands, lengths = value.operands
        widest = max(operands, key=lambda each: len(each.dims))
        rows = [dim for dim in unique([*low[widest].dims, *value.dims]) if dim != op.dim]
        columns = [op.dim] if op.dim in value.dims else []
        return cls(
            operands=[Strided.of(low, each, rows, [op.dim]) for each in operands],
            lengths=Strided.of(low, lengths, rows) if lengths.dims else None,
            out=Strided.output(low.code, [*rows, *columns], value.dtype, rows, columns),
            rows=_count(low, rows),
            columns=low.code.size(op.dim),
            most_columns=most_terms([op.dim]),
            body=op.body,
        )

    @classmethod
    def of_reduce(cls, low: Lowering, op: ops.Reduce, value: Value) -> Self:
        (source,) = value.operands
        columns = [dim for dim in low[source].dims if dim in op.dims]
        rows = [dim for dim in low[source].dims if dim not in op.dims]
        builder = Builder()
        along = (DimExpr(1, name="row"),)
        result = builder.emit(ops.Reduce(op.kind, along), builder.argument(TensorType(along, source.dtype)))
        return cls(
            operands=[Strided.of(low, source, rows, columns)],
            lengths=None,
            out=Strided.output(low.code, rows, value.dtype, rows, ()),
            rows=_count(low, rows),
            columns=product(map(low.code.size, columns)),
            most_columns=most_terms(columns),
            body=builder.finish([result]),
        )

    @property
    def reductions(self) -> list[tuple[ops.Reduce, Value]]:
        return [(step.op, step) for step in self.body.values if isinstance(step.op, ops.Reduce)]

    @property
    def gives_rows(self) -> bool:
        """If not, it gives one number for each row."""
        return bool(self.body.results[0].dims)


class Backend(Protocol):
    """Writes and dispatches the kernel of each kind of problem, and returns the result."""

    def matmul(self, low: Lowering, problem: MatmulProblem) -> SsaTensor: ...

    def flash_attention(self, low: Lowering, problem: FlashAttentionProblem) -> SsaTensor: ...

    def decode_attention(self, low: Lowering, problem: DecodeAttentionProblem) -> SsaTensor: ...

    def row_reduction(self, low: Lowering, problem: RowReductionProblem) -> SsaTensor: ...
