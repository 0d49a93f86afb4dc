"""Launches paged attention, with a program for each tile of queries.

If few rows have many keys, those programs would not fill the GPU. Each span of keys then gets its own program, and a
second launch joins the spans, as in Flash-Decoding.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import triton.language as tl

from dimc.format.dtypes import HALVES
from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import FULL_GRID, fitted, power_of_two
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.problems.paged_attention import PagedAttentionProblem
from dimc.targets.gpu.triton.compiler import HOPPER
from dimc.targets.gpu.triton.kernels.paged_attention import SPAN_KEYS, join_spans, paged_attention
from dimc.targets.gpu.triton.launch import Form, launch
from dimc.targets.gpu.triton.regions import RegionFunction
from dimc.targets.gpu.triton.tiles import MMA_SIDE
from dimc.targets.iree.lowering.functions import Lowering

_MOST_SPLIT_TOKENS = 64  # Each takes memory for all of its spans.
_FEW_SPANS = 2  # They do not repay a second launch.
_STATE_BESIDE_SUMS = 4  # The largest score and the total, padded to 16 bytes.


def launch_paged_attention(low: Lowering, problem: PagedAttentionProblem, capabilities: Sequence[int]) -> SsaTensor:
    """Choose the blocks and the spans, and launch both kernels."""
    op = problem.op
    key_features, value_features = (max(power_of_two(dim.size), MMA_SIDE) for dim in (op.key_dim, op.value_dim))
    # The three products of tf32x3 take about four times the registers of a 16-bit one.
    is_half = op.operand_type in HALVES
    cost = max(key_features, value_features) * (1 if is_half else 4)
    queries = 64 if cost <= 128 else 32 if cost <= 256 else MMA_SIDE

    def programs(block_queries: int) -> Ssa:
        return (problem.tokens * problem.group // block_queries + problem.row_count) * problem.heads

    is_split = programs(queries).compare("le", 2 * FULL_GRID) & problem.tokens.compare("le", _MOST_SPLIT_TOKENS)
    is_split &= (problem.most_keys // SPAN_KEYS.value).compare("gt", _FEW_SPANS)
    spans = is_split.select(problem.most_keys.ceildiv(SPAN_KEYS.value) + 1, 1)  # A window may begin within one.
    lines = low.code.new_dim(is_split.select(problem.tokens * spans * (problem.heads * problem.group), 1))
    state = DimExpr(op.value_dim.size + _STATE_BESIDE_SUMS)
    shared: dict[str, Any] = {
        "out": problem.out,
        "states": Strided.output(low.code, [lines, state], "float32", [lines], [state]),
        "rows": problem.rows,
        "row_count": problem.row_count,
        "spans": spans,
        "HEADS": problem.heads,
        "GROUP": problem.group,
        "VALUE_DIM": op.value_dim.size,
        "BLOCK_VALUE_DIM": value_features,
    }
    arguments = shared | {
        "query": problem.query,
        "key": problem.key,
        "value": problem.value,
        "pages": problem.pages,
        "columns": problem.columns,
        "first_key": problem.first_key,
        "end_key": problem.end_key,
        "captured": problem.captured,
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
    first = forms(paged_attention, 3 if is_half else 2, arguments)  # The block table takes a stage of its own.
    written = launch(low, [programs(queries) * spans], [shared[name] for name in names], first)
    shared |= {name: replace(shared[name], tensor=each) for name, each in zip(names, written, strict=True)}
    joined = fitted(problem.group, 8)
    second = forms(join_spans, 1, shared | {"BLOCK_QUERIES": joined})
    return launch(low, [is_split.select(programs(joined), 0)], [shared["out"]], second)[0]
