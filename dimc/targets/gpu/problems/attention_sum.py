"""A sum of attention's backward pass as a problem over strided operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.attention import KEY_RANGE, ROWS, SECOND
from dimc.targets.common.emit.code import Size
from dimc.targets.gpu.operands import Strided
from dimc.targets.iree.lowering.functions import Lowering


class Factors(NamedTuple):
    query: Strided
    key: Strided
    features: int


def sum_output(low: Lowering, value: Value) -> Strided:
    """Allocate a buffer for a sum's result, as [head, token, feature]."""
    tokens, *heads, features = value.dims
    return Strided.output(low.code, value.dims, value.dtype, heads, [tokens], [features])


@dataclass(frozen=True)
class AttentionSumProblem:
    """One of the sums that make up attention's backward pass, or without `value` the statistics of its softmax.

    A score is a function of one or two `products`. Their factors, `value` and `out` are [head, token, feature].

    `rows` are the four vectors that say where each row's tokens lie. The key range is [row, head, query], and what is
    captured is [row, head, query, key].
    """

    products: Sequence[Factors]
    value: Strided | None
    out: Strided
    rows: Sequence[Strided]
    first_key: Strided | None
    end_key: Strided | None
    captured: Sequence[Strided]
    row_count: Size
    heads: int
    most_queries: Size
    op: ops.PackedAttentionSum

    @classmethod
    def of(cls, low: Lowering, op: ops.PackedAttentionSum, value: Value) -> Self:
        named = op.named(value.operands)
        batch = named["key_count"].dims
        heads = value.dims[1:-1]
        queries, keys = op.padded

        def factor(name: str, tokens: DimExpr, features: DimExpr) -> Strided:
            return Strided.of(low, named[name], heads, [tokens], [features])

        pairs = zip((("query", "key"), SECOND), [op.key_dim, *op.second_dim], strict=False)
        bounds = [
            Strided.of(low, named[name], batch, heads, [queries]) if name in named else None for name in KEY_RANGE
        ]
        return cls(
            products=[
                Factors(factor(query, op.queries, dim), factor(key, op.keys, dim), dim.size)
                for (query, key), dim in pairs
            ],
            value=None if op.gives_statistics else factor("value", op.keys, op.value_dim),
            out=sum_output(low, value),
            rows=[Strided.of(low, named[name], batch) for name in ROWS],
            first_key=bounds[0],
            end_key=bounds[1],
            captured=[Strided.of(low, each, batch, heads, [queries], [keys]) for each in op.captured(value.operands)],
            row_count=low.code.size(batch[0]),
            heads=math.prod(dim.size for dim in heads),
            most_queries=low.code.size(queries),
            op=op,
        )
