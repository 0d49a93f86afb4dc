"""States paged attention as launches: one over tiles of queries, and for few long rows one that joins their spans."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import triton.language as tl

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.attention import KEY_RANGE, ROWS
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import FULL_GRID, fitted, power_of_two
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.cache_writes import prepare_factors
from dimc.targets.gpu.triton.compiler import HOPPER
from dimc.targets.gpu.triton.kernels.paged_attention import SPAN_KEYS, join_spans, paged_attention
from dimc.targets.gpu.triton.launch import Form, launch
from dimc.targets.gpu.triton.regions import RegionFunction
from dimc.targets.gpu.triton.tiles import MMA_SIDE
from dimc.targets.iree.lowering.functions import Lowering

_MOST_SPLIT_TOKENS = 64  # Each takes memory for all of its spans.
_STATE_BESIDE_SUMS = 4  # The largest score and the total, padded to 16 bytes.


def launch_paged_attention(
    low: Lowering, op: ops.PagedAttention, value: Value, capabilities: Sequence[int]
) -> SsaTensor:
    host = low.code
    named = op.named(value.operands)
    batch = named["key_count"].dims
    heads, members = op.head_dims(value)
    head_count, group = (math.prod(dim.size for dim in dims) for dims in (heads, members))
    key_features, value_features = (max(power_of_two(dim.size), MMA_SIDE) for dim in (op.key_dim, op.value_dim))
    # The three products of tf32x3 take about four times the registers of a 16-bit one.
    is_half = op.operand_type in HALVES
    cost = max(key_features, value_features) * (1 if is_half else 4)
    queries = 64 if cost <= 128 else 32 if cost <= 256 else MMA_SIDE
    tokens, row_count = (host.index(host.size(dim)) for dim in (op.queries, *batch))

    def programs(block_queries: int) -> Any:
        return (tokens * group // block_queries + row_count) * head_count

    most_keys = host.index(host.size(op.padded[1]))
    is_split = programs(queries).compare("le", 2 * FULL_GRID) & tokens.compare("le", _MOST_SPLIT_TOKENS)
    is_split &= most_keys.compare("gt", SPAN_KEYS.value)
    spans = is_split.select(most_keys.ceildiv(SPAN_KEYS.value) + 1, 1)  # A window may begin within one.
    lines = host.new_dim(is_split.select(tokens * spans * (head_count * group), 1))
    state = DimExpr(op.value_dim.size + _STATE_BESIDE_SUMS)
    query, keys, values = prepare_factors(low, op, value)
    by_query = batch, heads, members, op.padded[:1]
    shared = {
        "out": Strided.output(host, value.dims, value.dtype, heads, members, [op.queries], [op.value_dim]),
        "states": Strided.output(host, [lines, state], "float32", [lines], [state]),
        "rows": [Strided.of(low, named[name], batch) for name in ROWS],
        "row_count": row_count,
        "spans": spans,
        "HEADS": head_count,
        "GROUP": group,
        "VALUE_DIM": op.value_dim.size,
        "BLOCK_VALUE_DIM": value_features,
    }
    arguments = shared | {
        "query": Strided.of_view(query, heads, members, [op.queries], [op.key_dim]),
        "key": Strided.of_view(keys, heads, [op.keys], [op.key_dim]),
        "value": Strided.of_view(values, heads, [op.keys], [op.value_dim]),
        "pages": Strided.of(low, named["pages"], batch, named["pages"].type.without(batch)),
        "columns": Strided.of(low, named["columns"]),
        **{name: Strided.of(low, named[name], *by_query) if name in named else None for name in KEY_RANGE},
        "captured": [Strided.of(low, each, *by_query, op.padded[1:]) for each in op.captured(value.operands)],
        "SCORE": RegionFunction.of(op.score),
        "SCALE": op.scale,
        "OPERAND_TYPE": getattr(tl, op.operand_type),
        "KEY_DIM": op.key_dim.size,
        "BLOCK_QUERIES": queries,
        "BLOCK_KEYS": queries,
        "BLOCK_KEY_DIM": key_features,
    }

    def forms(kernel: Any, stages: int, arguments: dict[str, Any]) -> list[Form]:
        return [Form(kernel, each, 4, stages, arguments | {"OVERLAPS": each == HOPPER}) for each in capabilities]

    names = "out", "states"
    first = forms(paged_attention, 3 if is_half else 2, arguments)  # The page table takes a stage of its own.
    written = launch(low, [programs(queries) * spans], [shared[name] for name in names], first)
    shared |= {name: replace(shared[name], tensor=each) for name, each in zip(names, written, strict=True)}
    joined = fitted(group, 8)
    second = forms(join_spans, 1, shared | {"BLOCK_QUERIES": joined})
    return launch(low, [is_split.select(programs(joined), 0)], [shared["out"]], second)[0]
