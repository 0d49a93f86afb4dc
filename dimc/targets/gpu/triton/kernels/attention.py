"""Attention with an online softmax: FlashAttention on packed rows, and the form for one query at a time.

A head of any size passes in blocks of key features, and its value features are split among programs.
"""

import triton
import triton.language as tl

from dimc.targets.common import softmax
from dimc.targets.gpu.triton.kernels.functions import coarse_exp2
from dimc.targets.gpu.triton.kernels.matmul import multiply_add, rounded
from dimc.targets.gpu.triton.kernels.operands import (
    StridedPointer,
    below,
    load,
    load_count,
    load_each,
    load_scalar,
    store,
)
from dimc.targets.gpu.triton.kernels.overlap import start_long, start_short

FIRST_MAXIMUM = tl.constexpr(softmax.FIRST_MAXIMUM)
LOG2_E = tl.constexpr(softmax.LOG2_E)
KEY_SPAN = tl.constexpr(softmax.KEY_SPAN)


@triton.jit
def online_softmax(
    scores: tl.tensor, largest: tl.tensor, total: tl.tensor, KEY_AXIS: tl.constexpr, SCALE: tl.constexpr = None
) -> tl.tuple:
    """Takes in a block of scores. Gives their weights, the decay of earlier ones, and the new state.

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
    """The state of earlier spans of keys, with that of one more."""
    decay = decay_between(earlier[0], largest, SCALE)
    return largest, earlier[1] * decay + total, earlier[2] * decay + sums


@triton.jit
def normalised(sums: tl.tensor, total: tl.tensor, key_count: tl.tensor) -> tl.tensor:
    return sums * tl.where(key_count > 0, tl.div_rn(1.0, total), 0.0)


@triton.jit
def flash_attention(
    query: StridedPointer,
    key: StridedPointer,
    value: StridedPointer,
    out: StridedPointer,
    rows: tl.tuple,
    first_key: StridedPointer | None,
    end_key: StridedPointer | None,
    captured: tl.tuple,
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
    """Without `SCORE`, a score is the scaled product. With `PEELS`, only a row's last block of keys is masked."""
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

        feature = tl.arange(0, BLOCK_KEY_DIM)
        value_feature = part * BLOCK_VALUE_DIM + tl.arange(0, BLOCK_VALUE_DIM)[None, :]
        is_value_feature = below(value_feature, VALUE_DIM, VALUE_DIM % BLOCK_VALUE_DIM == 0)
        queries = load(query, (head, token, feature[None, :]), is_query & below(feature[None, :], KEY_DIM, WHOLE_KEYS))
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
                products = tl.zeros((BLOCK_QUERIES, BLOCK_KEYS), tl.float32)
                for first_feature in range(0, KEY_DIM, BLOCK_KEY_DIM):
                    own = first_feature + feature
                    if KEY_DIM > BLOCK_KEY_DIM:
                        lefts = load(
                            query, (head, token, own[None, :]), is_query & below(own[None, :], KEY_DIM, WHOLE_KEYS)
                        )
                    else:
                        lefts = queries
                    is_right = is_key & below(own[:, None], KEY_DIM, WHOLE_KEYS)
                    rights = load(key, (head, key_start + keys[None, :], own[:, None]), is_right)
                    products = multiply_add(lefts, rights, products, OPERAND_TYPE)
                if SCORE is not None:
                    others = load_each(captured, (row, head, position, keys[None, :]), (True, True, is_query, is_key))
                    products = SCORE((products * SCALE, keys[None, :]) + others)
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


@triton.jit
def _factor(x: tl.tensor, OPERAND_TYPE: tl.constexpr) -> tl.tensor:
    return rounded(x, OPERAND_TYPE).to(tl.float32)


@triton.jit
def decode_attention(
    query: StridedPointer,
    key: StridedPointer,
    value: StridedPointer,
    out: StridedPointer,
    key_count: StridedPointer,
    first_key: StridedPointer | None,
    end_key: StridedPointer | None,
    captured: tl.tuple,
    most_keys: tl.tensor,
    SCORE: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    IS_LONG: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """One query cannot fill a tensor core's tile, and the step waits for the cache's memory anyway."""
    start_short(OVERLAPS)
    PARTS: tl.constexpr = (VALUE_DIM + BLOCK_VALUE_DIM - 1) // BLOCK_VALUE_DIM
    number = tl.program_id(0) // PARTS
    value_feature = tl.program_id(0) % PARTS * BLOCK_VALUE_DIM + tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    count = load_count(key_count, (number,), most_keys)
    first = 0
    if first_key is not None:
        first = load_count(first_key, (number,), count)
    end = load_count(end_key, (number,), count)

    largest = tl.full((1, 1), FIRST_MAXIMUM, tl.float32)
    total = tl.zeros((1, 1), tl.float32)
    sums = tl.zeros((BLOCK_KEYS, BLOCK_VALUE_DIM), tl.float32)
    earlier = largest, total, sums
    for start in range(first, end, BLOCK_KEYS):
        keys = start + tl.arange(0, BLOCK_KEYS)[:, None]
        is_key = keys < end
        products = tl.zeros((BLOCK_KEYS, BLOCK_KEY_DIM), tl.float32)
        for first_feature in range(0, KEY_DIM, BLOCK_KEY_DIM):
            feature = first_feature + tl.arange(0, BLOCK_KEY_DIM)[None, :]
            lefts = load(query, (number, feature), feature < KEY_DIM)
            rights = load(key, (number, keys, feature), is_key & (feature < KEY_DIM))
            products += _factor(lefts, OPERAND_TYPE) * _factor(rights, OPERAND_TYPE)
        others = load_each(captured, (number, keys), (True, is_key))
        scores = SCORE((tl.sum(products, 1, keep_dims=True) * SCALE, keys) + others)
        weights, decay, largest, total = online_softmax(tl.where(is_key, scores, float("-inf")), largest, total, 0)
        values = load(value, (number, keys, value_feature), is_key & (value_feature < VALUE_DIM))
        sums = sums * decay + _factor(weights, OPERAND_TYPE) * _factor(values, OPERAND_TYPE)
        if IS_LONG and (start - first + BLOCK_KEYS) % (4 * KEY_SPAN) == 0:
            earlier = _joined(earlier, largest, total, sums)
            total = tl.zeros_like(total)
            sums = tl.zeros_like(sums)
    if IS_LONG:
        largest, total, sums = _joined(earlier, largest, total, sums)
    results = normalised(tl.sum(sums, 0, keep_dims=True), total, count)
    store(out, (number, value_feature), value_feature < VALUE_DIM, results)
