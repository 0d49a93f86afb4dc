"""Attention with an online softmax: FlashAttention on packed rows.

`query`, `key`, `value` and `out` are [head, token, feature]. A program takes a block of one row's queries in one head:

    for each block of keys:
        for each block of key features: products += query @ key
        weights = online softmax of SCORE(products)
        sums = sums * decay + weights @ value
    store sums / total

So a head may have any size. Its value features are split among programs.
"""

import triton
import triton.language as tl

from dimc.targets.common import softmax
from dimc.targets.gpu.triton.kernels.functions import coarse_exp2
from dimc.targets.gpu.triton.kernels.matmul import multiply_add
from dimc.targets.gpu.triton.kernels.operands import (
    StridedPointer,
    below,
    load,
    load_count,
    load_each,
    load_scalar,
    store,
)
from dimc.targets.gpu.triton.kernels.overlap import start_long

FIRST_MAXIMUM = tl.constexpr(softmax.FIRST_MAXIMUM)
LOG2_E = tl.constexpr(softmax.LOG2_E)
KEY_SPAN = tl.constexpr(softmax.KEY_SPAN)


@triton.jit
def online_softmax(
    scores: tl.tensor, largest: tl.tensor, total: tl.tensor, KEY_AXIS: tl.constexpr, SCALE: tl.constexpr = None
) -> tl.tuple:
    """Take in a block of scores. Return their weights, the decay of earlier ones, and the new state.

    With a `SCALE`, the scores are bare products, and a weight costs one multiply-add and a power. Any others are turned
    to base 2 only after the subtraction, since a mask may be as low as a float can be.
    """
    new_largest = tl.maximum(largest, tl.max(scores, KEY_AXIS, keep_dims=True))
    decay = decay_between(largest, new_largest, SCALE)
    if SCALE is None:
        weights = coarse_exp2((scores - new_largest) * LOG2_E)
    else:
        weights = coarse_exp2(scores * (SCALE * LOG2_E) - new_largest * (SCALE * LOG2_E))
    return weights, decay, new_largest, total * decay + tl.sum(weights, KEY_AXIS, keep_dims=True)


@triton.jit
def decay_between(earlier: tl.tensor, largest: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    return coarse_exp2((earlier - largest) * (LOG2_E if SCALE is None else SCALE * LOG2_E))


@triton.jit
def _joined(
    earlier: tl.tuple, largest: tl.tensor, total: tl.tensor, sums: tl.tensor, SCALE: tl.constexpr = None
) -> tl.tuple:
    """Merge one more span of keys into the softmax state and the sums of the earlier spans."""
    decay = decay_between(earlier[0], largest, SCALE)
    return largest, earlier[1] * decay + total, earlier[2] * decay + sums


@triton.jit
def normalised(sums: tl.tensor, total: tl.tensor, key_count: tl.tensor) -> tl.tensor:
    return sums * tl.where(key_count > 0, tl.div_rn(1.0, total), 0.0)


@triton.jit
def feature_products(
    loaded: tl.tensor,
    left: StridedPointer,
    rows: tl.tuple,
    is_row: tl.tensor,
    right: StridedPointer,
    columns: tl.tuple,
    is_column: tl.tensor,
    FEATURES: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
) -> tl.tensor:
    """Multiply two operands whose last axis is the features. `loaded` is the first block of the left one."""
    BLOCK: tl.constexpr = loaded.shape[1]
    products = tl.zeros((loaded.shape[0], is_column.shape[1]), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        feature = first + tl.arange(0, BLOCK)
        is_feature = below(feature, FEATURES, FEATURES % BLOCK == 0)
        lefts = load(left, rows + (feature[None, :],), is_row & is_feature[None, :]) if FEATURES > BLOCK else loaded
        rights = load(right, columns + (feature[:, None],), is_column & is_feature[:, None])
        products = multiply_add(lefts, rights, products, OPERAND_TYPE)
    return products


@triton.jit
def _by_distance(
    relative: tl.tuple,
    loaded: tl.tensor,
    own: tl.tuple,
    is_query: tl.tensor,
    nearest: tl.tensor,
    KEY_DIM: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
) -> tl.tensor:
    """Compute a square tile of relative terms: a block of queries by the distances from the `nearest` on."""
    query, table, offset, length, most = relative
    last = load_count(length, (0,), most) - 1
    entry = load_scalar(offset, ()) + nearest + tl.arange(0, loaded.shape[0])[None, :]
    entry = tl.minimum(tl.maximum(entry, 0), last)
    return feature_products(loaded, query, own, is_query, table, (own[0], entry), entry >= 0, KEY_DIM, OPERAND_TYPE)


@triton.jit
def _skewed(nearer: tl.tensor, farther: tl.tensor) -> tl.tensor:
    """Rearrange two tiles of relative terms by distance into one by key.

    A query takes the end of its line in one tile, and the start in the next.
    """
    SIDE: tl.constexpr = nearer.shape[0]
    query = tl.arange(0, SIDE)[:, None]
    column = tl.arange(0, SIDE)[None, :]
    # A flat gather passes through shared memory. One along an axis would shuffle, with far more registers.
    lines = tl.ravel(tl.where(query + column >= SIDE - 1, nearer, farther))
    return tl.reshape(tl.gather(lines, tl.ravel(query * SIDE + (column - query + SIDE - 1) % SIDE), 0), (SIDE, SIDE))


@triton.jit
def flash_attention(
    query: StridedPointer,
    key: StridedPointer,
    value: StridedPointer,
    out: StridedPointer,
    statistics: StridedPointer | None,
    rows: tl.tuple,
    first_key: StridedPointer | None,
    end_key: StridedPointer | None,
    captured: tl.tuple,
    relative: tl.tuple,
    blocks: tl.tensor,
    SCORE: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    IS_LONG: tl.constexpr,
    PEELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Compute attention for a block of queries.

    Without `SCORE`, a score is the scaled product. With `PEELS`, only a row's last block of keys is masked.

    `relative` is empty, or the operands of a relative term. Blocks of queries and of keys then have one size.
    `statistics` gets each query's largest score and the inverse of its weights' sum, for a backward pass.
    """
    start_long(OVERLAPS)
    BARE: tl.constexpr = SCALE if SCORE is None else None
    WHOLE_KEYS: tl.constexpr = KEY_DIM % BLOCK_KEY_DIM == 0
    PARTS: tl.constexpr = (VALUE_DIM + BLOCK_VALUE_DIM - 1) // BLOCK_VALUE_DIM
    top = tl.program_id(0) % blocks * BLOCK_QUERIES
    part = tl.program_id(0) // blocks % PARTS
    head = tl.program_id(0) // blocks // PARTS % HEADS
    row = tl.program_id(0) // blocks // PARTS // HEADS
    query_count = load_scalar(rows[1], (row,))
    if top < query_count:
        position = top + tl.arange(0, BLOCK_QUERIES)[:, None]
        is_query = position < query_count
        token = load_scalar(rows[0], (row,)) + position
        key_start = load_scalar(rows[2], (row,))
        key_count = load_scalar(rows[3], (row,))
        first = 0
        end = key_count
        if first_key is not None:
            firsts = load(first_key, (row, head, position), is_query)
            first = tl.maximum(tl.min(tl.where(is_query, firsts, key_count)), 0)
        if end_key is not None:
            end = tl.minimum(tl.max(load(end_key, (row, head, position), is_query)), key_count)

        feature = tl.arange(0, BLOCK_KEY_DIM)[None, :]
        value_feature = part * BLOCK_VALUE_DIM + tl.arange(0, BLOCK_VALUE_DIM)[None, :]
        is_value_feature = below(value_feature, VALUE_DIM, VALUE_DIM % BLOCK_VALUE_DIM == 0)
        own = (head, token)
        is_factor = is_query & below(feature, KEY_DIM, WHOLE_KEYS)
        queries = load(query, own + (feature,), is_factor)
        if len(relative) > 0:
            shifted = load(relative[0], own + (feature,), is_factor)
            nearer = _by_distance(relative, shifted, own, is_query, first - top + 1 - BLOCK_KEYS, KEY_DIM, OPERAND_TYPE)
        largest = tl.full((BLOCK_QUERIES, 1), FIRST_MAXIMUM, tl.float32)
        total = tl.zeros((BLOCK_QUERIES, 1), tl.float32)
        sums = tl.zeros((BLOCK_QUERIES, BLOCK_VALUE_DIM), tl.float32)
        earlier = largest, total, sums
        middle = first + tl.maximum(end - first, 0) // BLOCK_KEYS * BLOCK_KEYS if PEELS else first
        for is_last in tl.static_range(0 if PEELS else 1, 2):
            # The last block of a peeled loop has no next one to fetch.
            for start in tl.range(
                middle if is_last else first,
                end if is_last else middle,
                BLOCK_KEYS,
                num_stages=1 if PEELS and is_last else None,
            ):
                keys = start + tl.arange(0, BLOCK_KEYS)
                is_key = below(keys[None, :], end, is_last == 0)
                at = (head, key_start + keys[None, :])
                products = feature_products(queries, query, own, is_query, key, at, is_key, KEY_DIM, OPERAND_TYPE)
                terms = ()
                if len(relative) > 0:
                    farther = _by_distance(relative, shifted, own, is_query, start - top + 1, KEY_DIM, OPERAND_TYPE)
                    terms = (_skewed(nearer, farther),)
                    nearer = farther
                if SCORE is not None:
                    others = load_each(captured, (row, head, position, keys[None, :]), (True, True, is_query, is_key))
                    products = SCORE((products * SCALE, keys[None, :]) + terms + others)
                scores = tl.where(is_key, products, float("-inf"))
                weights, decay, largest, total = online_softmax(scores, largest, total, 1, BARE)
                is_value = below(keys[:, None], end, is_last == 0) & is_value_feature
                values = load(value, (head, key_start + keys[:, None], value_feature), is_value)
                sums = multiply_add(weights, values, sums * decay, OPERAND_TYPE)
                if IS_LONG and (start - first + BLOCK_KEYS) % KEY_SPAN == 0:
                    earlier = _joined(earlier, largest, total, sums, BARE)
                    total = tl.zeros_like(total)
                    sums = tl.zeros_like(sums)
        if IS_LONG:
            largest, total, sums = _joined(earlier, largest, total, sums, BARE)
        store(out, (head, token, value_feature), is_query & is_value_feature, normalised(sums, total, key_count))
        if statistics is not None:
            is_first = is_query & (part == 0)
            store(statistics, (head, token, 0), is_first, largest if BARE is None else largest * SCALE)
            store(statistics, (head, token, 1), is_first, tl.div_rn(1.0, total))
