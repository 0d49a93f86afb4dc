"""A sum of attention's backward pass on packed rows, or the statistics of its softmax.

The factors, the values and the result are [head, token, feature]. A program takes a block of one row's queries, in one
head and for some of the value's features:

    for each block of keys:
        scores = SCORE(query @ key, positions, second_query @ second_key, captured)
        sums += scores @ value

A twin is a second sum over the same products, with a score function, values and a result of its own.
No two programs add to the same result, so the bits are the same in every run.
"""

import triton
import triton.language as tl

from dimc.targets.gpu.triton.kernels.attention import FIRST_MAXIMUM, KEY_SPAN, online_softmax
from dimc.targets.gpu.triton.kernels.matmul import multiply_add
from dimc.targets.gpu.triton.kernels.operands import StridedPointer, below, load, load_each, load_scalar, store
from dimc.targets.gpu.triton.kernels.overlap import start_long


@triton.jit
def _features(
    factor: StridedPointer, tokens: tl.tuple, feature: tl.tensor, FEATURES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Load a block of features. `tokens` are the head, the tokens and their mask."""
    return load(factor, (tokens[0], tokens[1], feature), tokens[2] & below(feature, FEATURES, FEATURES % BLOCK == 0))


@triton.jit
def _products(
    factors: tl.tuple,
    first_queries: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
) -> tl.tensor:
    """Multiply a block of queries by a block of keys.

    `first_queries` are the queries' first block of features, which stay in registers if there is no other.
    """
    products = tl.zeros((queries[1].shape[0], keys[1].shape[1]), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        feature = first + tl.arange(0, BLOCK)
        lefts = _features(factors[0], queries, feature[None, :], FEATURES, BLOCK) if FEATURES > BLOCK else first_queries
        rights = _features(factors[1], keys, feature[:, None], FEATURES, BLOCK)
        products = multiply_add(lefts, rights, products, OPERAND_TYPE)
    return products


@triton.jit
def attention_sum(
    factors: tl.tuple,
    second_factors: tl.tuple,
    value: StridedPointer | None,
    out: StridedPointer,
    rows: tl.tuple,
    first_key: StridedPointer | None,
    end_key: StridedPointer | None,
    captured: tl.tuple,
    twin: tl.tuple,
    twin_captured: tl.tuple,
    blocks: tl.tensor,
    SCORE: tl.constexpr,
    TWIN_SCORE: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    SECOND_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_SECOND_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    IS_LONG: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Compute a sum of attention's weights for a block of queries.

    If it `IS_LONG`, each span of keys is summed on its own. `twin` is empty, or its values and its result.
    """
    start_long(OVERLAPS)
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
        end = load_scalar(rows[3], (row,))
        first = 0
        if first_key is not None:
            firsts = load(first_key, (row, head, position), is_query)
            first = tl.maximum(tl.min(tl.where(is_query, firsts, end)), 0)
        if end_key is not None:
            end = tl.minimum(tl.max(load(end_key, (row, head, position), is_query)), end)

        queries = (head, token, is_query)
        lefts = _features(factors[0], queries, tl.arange(0, BLOCK_KEY_DIM)[None, :], KEY_DIM, BLOCK_KEY_DIM)
        if SECOND_DIM > 0:
            second_feature = tl.arange(0, BLOCK_SECOND_DIM)[None, :]
            second_lefts = _features(second_factors[0], queries, second_feature, SECOND_DIM, BLOCK_SECOND_DIM)
        feature = part * BLOCK_VALUE_DIM + tl.arange(0, BLOCK_VALUE_DIM)[None, :]
        largest = tl.full((BLOCK_QUERIES, 1), FIRST_MAXIMUM, tl.float32)
        sums = tl.zeros((BLOCK_QUERIES, 1 if value is None else BLOCK_VALUE_DIM), tl.float32)
        earlier = sums
        twin_sums = sums
        twin_earlier = sums
        for start in range(first, end, BLOCK_KEYS):
            key = start + tl.arange(0, BLOCK_KEYS)
            is_key = key[None, :] < end
            keys = (head, key_start + key[None, :], is_key)
            products = _products(factors, lefts, queries, keys, KEY_DIM, BLOCK_KEY_DIM, OPERAND_TYPE)
            pairs = (products, key[None, :], position)
            arguments = pairs
            if SECOND_DIM > 0:
                arguments += (
                    _products(second_factors, second_lefts, queries, keys, SECOND_DIM, BLOCK_SECOND_DIM, OPERAND_TYPE),
                )
            at = (row, head, position, key[None, :])
            masks = (True, True, is_query, is_key)
            scores = tl.broadcast_to(SCORE(arguments + load_each(captured, at, masks)), products.shape)
            if len(twin) > 0:  # Triton merges the loads and steps that the two functions share.
                twin_scores = tl.broadcast_to(TWIN_SCORE(pairs + load_each(twin_captured, at, masks)), products.shape)
            if value is None:
                _, decay, largest, sums = online_softmax(tl.where(is_key, scores, float("-inf")), largest, sums, 1)
                earlier *= decay
            else:
                down = (head, key_start + key[:, None], key[:, None] < end)
                values = _features(value, down, feature, VALUE_DIM, BLOCK_VALUE_DIM)
                sums = multiply_add(tl.where(is_key, scores, 0.0), values, sums, OPERAND_TYPE)
                if len(twin) > 0:
                    twin_values = _features(twin[0], down, feature, VALUE_DIM, BLOCK_VALUE_DIM)
                    twin_sums = multiply_add(tl.where(is_key, twin_scores, 0.0), twin_values, twin_sums, OPERAND_TYPE)
            if IS_LONG and (start - first + BLOCK_KEYS) % KEY_SPAN == 0:
                earlier += sums
                sums = tl.zeros_like(sums)
                twin_earlier += twin_sums
                twin_sums = tl.zeros_like(sums)
        if IS_LONG:
            sums += earlier
            twin_sums += twin_earlier
        if value is None:
            sums = tl.where(feature == 0, largest, tl.div_rn(1.0, sums))
        exists = is_query & below(feature, VALUE_DIM, VALUE_DIM % BLOCK_VALUE_DIM == 0)
        store(out, (head, token, feature), exists, sums)
        if len(twin) > 0:
            store(twin[1], (head, token, feature), exists, twin_sums)
