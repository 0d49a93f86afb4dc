"""Chooses the tiles of a sum of attention's backward pass, and launches its kernel."""

import math
from collections.abc import Sequence

import triton.language as tl

from dimc.format.dtypes import HALVES
from dimc.targets.common.emit.summation import LONGEST_DEPTH, most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import ceildiv, fitted
from dimc.targets.gpu.problems.attention_sum import AttentionSumProblem
from dimc.targets.gpu.triton.compiler import HOPPER
from dimc.targets.gpu.triton.kernels.attention_sum import attention_sum
from dimc.targets.gpu.triton.launch import Form, launch
from dimc.targets.gpu.triton.regions import RegionFunction
from dimc.targets.gpu.triton.tiles import MMA_SIDE
from dimc.targets.iree.lowering.functions import Lowering


def launch_attention_sum(
    low: Lowering, problem: AttentionSumProblem, twin: AttentionSumProblem | None, capabilities: Sequence[int]
) -> list[SsaTensor]:
    """Return the sum, and that of any twin."""
    op = problem.op
    first, *seconds = problem.products
    # The three products of tf32x3 take about four times the registers of a 16-bit one.
    is_half = op.operand_type in HALVES
    widest = 128 if is_half else 64
    second_dim = sum(each.features for each in seconds)
    key_features, second_features = (fitted(each, widest, MMA_SIDE) for each in (first.features, second_dim))
    value_features = fitted(op.value_dim.size, widest, MMA_SIDE if problem.value else 1)
    keys = 32 if is_half else 16
    if max(key_features, second_features, value_features) < widest:
        keys *= 2
    queries = fitted(problem.most_queries, 64, MMA_SIDE)
    blocks = ceildiv(problem.most_queries, queries)
    arguments = {
        "factors": (first.query, first.key),
        "second_factors": [factor for each in seconds for factor in (each.query, each.key)],
        "value": problem.value,
        "out": problem.out,
        "rows": problem.rows,
        "first_key": problem.first_key,
        "end_key": problem.end_key,
        "captured": problem.captured,
        "twin": (twin.value, twin.out) if twin else (),
        "twin_captured": twin.captured if twin else (),
        "blocks": blocks,
        "SCORE": _score(problem),
        "TWIN_SCORE": twin and _score(twin),
        "OPERAND_TYPE": getattr(tl, op.operand_type),
        "HEADS": problem.heads,
        "KEY_DIM": first.features,
        "SECOND_DIM": second_dim,
        "VALUE_DIM": op.value_dim.size,
        "BLOCK_QUERIES": queries,
        "BLOCK_KEYS": keys,
        "BLOCK_KEY_DIM": key_features,
        "BLOCK_SECOND_DIM": second_features,
        "BLOCK_VALUE_DIM": value_features,
        "IS_LONG": most_terms([op.padded[1]]) > LONGEST_DEPTH,
    }
    forms = [
        Form(attention_sum, each, queries // MMA_SIDE, 2, arguments | {"OVERLAPS": each == HOPPER})
        for each in capabilities
    ]
    programs = problem.row_count * blocks * (problem.heads * math.ceil(op.value_dim.size / value_features))
    return launch(low, [programs], [each.out for each in (problem, twin) if each], forms)


def _score(problem: AttentionSumProblem) -> RegionFunction:
    score = problem.op.score
    return RegionFunction(score.arguments, score.results[0], has_coarse_exp=True)
