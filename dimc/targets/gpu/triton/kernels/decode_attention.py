"""Attention in a decoding step. A tile's rows are the queries that have the same keys, such as a beam or grouped heads.

`query` and `out` are [query, feature], and `key` and `value` [query, key, feature]. A program takes one tile:

    for each span of keys:
        for each block of the span:
            weights = online softmax of SCORE(query @ key)
            sums = sums * decay + weights @ value
        join the span's sums to those of the earlier ones

Keys pass in spans, which begin at fixed positions. Each is summed on its own, and they are joined in order: by the same
program, or for few long rows by a second kernel. So a query's bits do not depend on its batch.
"""

import triton
import triton.language as tl

from dimc.targets.gpu.triton.kernels.attention import feature_products, normalised, online_softmax
from dimc.targets.gpu.triton.kernels.matmul import multiply_add
from dimc.targets.gpu.triton.kernels.operands import StridedPointer, below, load, load_count, load_each, store
from dimc.targets.gpu.triton.kernels.overlap import start_short
from dimc.targets.gpu.triton.kernels.paged_attention import SPAN_KEYS, no_keys, with_span


@triton.jit
def _tile(
    tile: tl.tensor, GROUP: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, FEATURES: tl.constexpr
) -> tl.tuple:
    """Return the first query of a tile's group, the tile's queries and value features, and a mask for each of those."""
    PARTS: tl.constexpr = (VALUE_DIM + FEATURES - 1) // FEATURES
    BLOCKS: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    leader = tile // PARTS // BLOCKS * GROUP
    member = tile // PARTS % BLOCKS * QUERIES + tl.arange(0, QUERIES)[:, None]
    feature = tile % PARTS * FEATURES + tl.arange(0, FEATURES)[None, :]
    return leader, leader + member, feature, member < GROUP, below(feature, VALUE_DIM, VALUE_DIM % FEATURES == 0)


@triton.jit
def decode_attention(
    query: StridedPointer,
    key: StridedPointer,
    value: StridedPointer,
    out: StridedPointer,
    states: StridedPointer | None,
    key_count: StridedPointer,
    is_open: StridedPointer | None,
    first_key: StridedPointer | None,
    end_key: StridedPointer | None,
    captured: tl.tuple,
    most_keys: tl.tensor,
    spans: tl.tensor,
    SCORE: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Attend with a tile of queries that share their keys.

    If `spans` is above 1, a program takes one span of its row's keys, and leaves its partial result in `states`.
    """
    start_short(OVERLAPS)
    own_span = tl.program_id(0) % spans
    tile = tl.program_id(0) // spans
    leader, number, value_feature, is_query, is_feature = _tile(tile, GROUP, VALUE_DIM, BLOCK_QUERIES, BLOCK_VALUE_DIM)
    count = load_count(key_count, (leader,), most_keys)
    if is_open is not None:
        count = tl.where(tl.max(load(is_open, (number,), is_query)) != 0, count, 0)
    first = 0
    if first_key is not None:
        first = load_count(first_key, (leader,), count)
    end = load_count(end_key, (leader,), count)
    if spans > 1:
        first = tl.maximum(first, own_span * SPAN_KEYS)
        end = tl.minimum(end, (own_span + 1) * SPAN_KEYS)

    feature = tl.arange(0, BLOCK_KEY_DIM)[None, :]
    queries = load(query, (number, feature), is_query & below(feature, KEY_DIM, KEY_DIM % BLOCK_KEY_DIM == 0))
    state = no_keys(BLOCK_QUERIES, BLOCK_VALUE_DIM)
    largest, total, sums = state
    for start in range(first // BLOCK_KEYS * BLOCK_KEYS, end, BLOCK_KEYS):
        keys = start + tl.arange(0, BLOCK_KEYS)
        is_key = (keys >= first) & (keys < end)
        products = feature_products(
            queries, query, (number,), is_query, key, (leader, keys[None, :]), is_key[None, :], KEY_DIM, OPERAND_TYPE
        )
        others = load_each(captured, (number, keys[None, :]), (is_query, is_key[None, :]))
        scores = tl.where(is_key[None, :], SCORE((products * SCALE, keys[None, :]) + others), float("-inf"))
        weights, decay, largest, total = online_softmax(scores, largest, total, 1)
        values = load(value, (leader, keys[:, None], value_feature), is_key[:, None] & is_feature)
        sums = multiply_add(weights, values, sums * decay, OPERAND_TYPE)
        if states is not None and (start + BLOCK_KEYS) % SPAN_KEYS == 0:
            state = with_span(state, (largest, total, sums))
            largest, total, sums = no_keys(BLOCK_QUERIES, BLOCK_VALUE_DIM)
    if states is not None:
        largest, total, sums = with_span(state, (largest, total, sums))
    if states is not None and spans > 1:
        line = number * spans + own_span
        store(states, (line, value_feature), is_query & is_feature, sums)
        is_first_part = is_query & (tl.min(value_feature) == 0)
        store(states, (line, VALUE_DIM), is_first_part, largest)
        store(states, (line, VALUE_DIM + 1), is_first_part, total)
        store(states, (line, VALUE_DIM + 2), is_first_part, count.to(tl.float32))
    else:
        store(out, (number, value_feature), is_query & is_feature, normalised(sums, total, count))


@triton.jit
def join_decoded(
    states: StridedPointer,
    out: StridedPointer,
    spans: tl.tensor,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Join the spans that `decode_attention` has left in `states`."""
    start_short(OVERLAPS)
    _, number, feature, is_query, is_feature = _tile(tl.program_id(0), GROUP, VALUE_DIM, BLOCK_QUERIES, BLOCK_VALUE_DIM)
    state = no_keys(BLOCK_QUERIES, BLOCK_VALUE_DIM)
    for span in tl.range(0, spans, loop_unroll_factor=4):
        line = number * spans + span
        largest = load(states, (line, VALUE_DIM), is_query)
        total = load(states, (line, VALUE_DIM + 1), is_query)
        state = with_span(state, (largest, total, load(states, (line, feature), is_query & is_feature)))
    count = load(states, (number * spans, VALUE_DIM + 2), is_query)
    store(out, (number, feature), is_query & is_feature, normalised(state[2], state[1], count))
