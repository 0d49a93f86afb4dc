"""Launches decode attention, with a program for each group of queries.

If few rows have many keys, those programs would not fill the GPU. Each span of keys then gets its own program, and a
second launch joins the spans, as in Flash-Decoding.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import triton.language as tl

from dimc.format.dtypes import HALVES
from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import FULL_GRID, ceildiv, fitted
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.problems.attention import DecodeAttentionProblem
from dimc.targets.gpu.triton.compiler import HOPPER
from dimc.targets.gpu.triton.kernels.decode_attention import decode_attention, join_decoded
from dimc.targets.gpu.triton.kernels.paged_attention import SPAN_KEYS
from dimc.targets.gpu.triton.launch import Form, launch
from dimc.targets.gpu.triton.regions import RegionFunction
from dimc.targets.gpu.triton.tiles import MMA_SIDE
from dimc.targets.iree.lowering.functions import Lowering

_FEW_KEYS = 2 * SPAN_KEYS.value  # They do not repay a second launch.
_STATE_BESIDE_SUMS = 4  # The largest score, the total and the count of keys, padded to 16 bytes.
_WIDEST = 128


def launch_decode_attention(low: Lowering, problem: DecodeAttentionProblem, capabilities: Sequence[int]) -> SsaTensor:
    """Choose the blocks and the spans, and launch both kernels."""
    op = problem.op
    code = low.code
    key_features, value_features = (fitted(dim.size, _WIDEST, MMA_SIDE) for dim in (op.key_dim, op.value_dim))
    is_half = op.operand_type in HALVES

    def programs(block_queries: int) -> Size:
        in_group = math.ceil(problem.group / block_queries) * math.ceil(op.value_dim.size / value_features)
        return ceildiv(problem.queries, problem.group) * in_group

    def forms(kernel: Any, stages: int, arguments: dict[str, Any]) -> list[Form]:
        shared = {"GROUP": problem.group, "VALUE_DIM": op.value_dim.size, "BLOCK_VALUE_DIM": value_features} | arguments
        return [Form(kernel, each, 4, stages, shared | {"OVERLAPS": each == HOPPER}) for each in capabilities]

    def first_launch(spans: Size, states: Strided | None) -> list[SsaTensor]:
        arguments = {
            "query": problem.query,
            "key": problem.key,
            "value": problem.value,
            "out": problem.out,
            "states": states,
            "key_count": problem.key_count,
            "is_open": problem.is_open,
            "first_key": problem.first_key,
            "end_key": problem.end_key,
            "captured": problem.captured,
            "most_keys": problem.most_keys,
            "spans": spans,
            "SCORE": RegionFunction.of(op.score),
            "SCALE": op.scale,
            "OPERAND_TYPE": getattr(tl, op.operand_type),
            "KEY_DIM": op.key_dim.size,
            "BLOCK_QUERIES": MMA_SIDE,
            "BLOCK_KEYS": (64 if is_half else 32) // (2 if op.key_dim.size > _WIDEST else 1),
            "BLOCK_KEY_DIM": key_features,
        }
        outputs = [problem.out, states] if states else [problem.out]
        return launch(
            low, [programs(MMA_SIDE) * spans], outputs, forms(decode_attention, 3 if is_half else 2, arguments)
        )

    if most_terms([op.keys]) <= _FEW_KEYS:
        return first_launch(1, None)[0]
    keys = code.index(problem.most_keys)
    is_split = code.index(programs(MMA_SIDE)).compare("le", FULL_GRID) & keys.compare("gt", _FEW_KEYS)
    spans = is_split.select(keys.ceildiv(SPAN_KEYS.value), 1)
    lines = code.new_dim(is_split.select(spans * problem.queries, 1))
    state = DimExpr(op.value_dim.size + _STATE_BESIDE_SUMS)
    states = Strided.output(code, [lines, state], "float32", [lines], [state])
    out, states = (
        replace(old, tensor=new) for old, new in zip((problem.out, states), first_launch(spans, states), strict=True)
    )
    joined = fitted(problem.group, 8)
    second = forms(join_decoded, 1, {"states": states, "out": out, "spans": spans, "BLOCK_QUERIES": joined})
    return launch(low, [is_split.select(code.index(programs(joined)), 0)], [out], second)[0]
