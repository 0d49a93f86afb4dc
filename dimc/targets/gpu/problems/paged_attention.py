"""Paged attention as a problem over strided operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.ops.attention import ROWS
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.summation import LONGEST_DEPTH, most_terms
from dimc.targets.common.views import View
from dimc.targets.gpu.operands import Strided
from dimc.targets.iree.lowering.functions import Lowering


@dataclass(frozen=True)
class PagedAttentionProblem:
    """Attention over a paged cache.

    `query` and `out` are [head, member, token, feature], where a `group` of members shares the head's keys.

    `key` and `value` are [head, timestep, feature], and `pages` is [row, column]. `rows` are the four vectors that say
    where each row's tokens lie. The key range is [row, head, member, query], and what is captured also has the key.
    """

    query: Strided
    key: Strided
    value: Strided
    out: Strided
    rows: Sequence[Strided]
    pages: Strided
    columns: Strided
    first_key: Strided | None
    end_key: Strided | None
    captured: Sequence[Strided]
    heads: int
    group: int
    tokens: Ssa
    row_count: Ssa
    most_keys: Ssa
    op: ops.PagedAttention

    @property
    def is_long(self) -> bool:
        return most_terms([self.op.padded[1]]) > LONGEST_DEPTH

    @classmethod
    def of(cls, low: Lowering, op: ops.PagedAttention, value: Value, factors: Sequence[View]) -> Self:
        host = low.code
        named = op.named(value.operands)
        batch = named["key_count"].dims
        heads, members = op.head_dims(value)
        by_query = batch, heads, members, op.padded[:1]

        def bound(name: str) -> Strided | None:
            return Strided.of(low, named[name], *by_query) if name in named else None

        return cls(
            query=Strided.of_view(factors[0], heads, members, [op.queries], [op.key_dim]),
            key=Strided.of_view(factors[1], heads, [op.keys], [op.key_dim]),
            value=Strided.of_view(factors[2], heads, [op.keys], [op.value_dim]),
            out=Strided.output(host, value.dims, value.dtype, heads, members, [op.queries], [op.value_dim]),
            rows=[Strided.of(low, named[name], batch) for name in ROWS],
            pages=Strided.of(low, named["pages"], batch, named["pages"].type.without(batch)),
            columns=Strided.of(low, named["columns"]),
            first_key=bound("first_key"),
            end_key=bound("end_key"),
            captured=[Strided.of(low, each, *by_query, op.padded[1:]) for each in op.captured(value.operands)],
            heads=math.prod(dim.size for dim in heads),
            group=math.prod(dim.size for dim in members),
            tokens=host.index(host.size(op.queries)),
            row_count=host.index(host.size(batch[0])),
            most_keys=host.index(host.size(op.padded[1])),
            op=op,
        )
