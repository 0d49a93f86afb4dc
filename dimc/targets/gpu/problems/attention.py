"""Attention on packed rows, and in a decoding step, as problems over strided operands."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.attention import ROWS
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.summation import LONGEST_DEPTH, most_terms
from dimc.targets.common.views import View
from dimc.targets.gpu.operands import Strided, stored_view
from dimc.targets.gpu.problems.common import element_count
from dimc.targets.gpu.statistics import statistics_of
from dimc.targets.iree.kernels.gathered import Indirect
from dimc.targets.iree.lowering.functions import Lowering

# How attention reads what its scores capture, given the dims of the queries and the keys.
BiasViewer = Callable[[Lowering, Value, DimExpr, DimExpr], View]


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
    statistics: Value | None = None  # The softmax's statistics. A kernel may define them, which saves a launch.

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
            queries=element_count(low, queries),
            group=math.prod(dim.size for dim in group),
            most_keys=low.code.size(op.keys),
            op=op,
        )
