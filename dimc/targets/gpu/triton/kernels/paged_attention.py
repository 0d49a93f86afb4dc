"""Attention to paged caches, in prompts and decoding alike. A tile's rows are tokens times the heads of a group.

`query` and `out` are [head, member, token, feature], `key` and `value` are [head, slot, feature], and `pages` holds the
block tables as [row, column]. A program takes one tile of one head:

    for each span of keys:
        for each block of the span:
            look up its slots in the row's block table
            weights = online softmax of SCORE(query @ key)
            sums = sums * decay + weights @ value
        join the span's sums to those of the earlier ones

Keys pass in spans, which begin at fixed positions of a stream. Each is summed on its own, and they are joined in order:
by the same program, or for few long rows by a second kernel. So a query's bits depend on no other query.
"""

import triton
import triton.language as tl

from dimc.format import caches
from dimc.targets.gpu.triton.kernels.attention import FIRST_MAXIMUM, decay_between, normalised, online_softmax
from dimc.targets.gpu.triton.kernels.matmul import multiply_add
from dimc.targets.gpu.triton.kernels.operands import StridedPointer, below, load, load_each, load_scalar, store
from dimc.targets.gpu.triton.kernels.overlap import start_long, start_short

PAGE_SIZE = tl.constexpr(caches.PAGE_SIZE)
SPAN_KEYS = tl.constexpr(256)
_ROWS_AT_ONCE = tl.constexpr(128)


@triton.jit
def no_keys(QUERIES: tl.constexpr, FEATURES: tl.constexpr) -> tl.tuple:
    """Return an online softmax's first state: the largest score, the total of the weights, and the sums."""
    largest = tl.full((QUERIES, 1), FIRST_MAXIMUM, tl.float32)
    return largest, tl.zeros((QUERIES, 1), tl.float32), tl.zeros((QUERIES, FEATURES), tl.float32)


@triton.jit
def with_span(earlier: tl.tuple, span: tl.tuple) -> tl.tuple:
    largest = tl.maximum(earlier[0], span[0])
    old = decay_between(earlier[0], largest, None)
    new = decay_between(span[0], largest, None)
    return largest, tl.fma(earlier[1], old, span[1] * new), tl.fma(earlier[2], old, span[2] * new)


@triton.jit
def _row_of(
    block: tl.tensor, starts: StridedPointer, row_count: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tuple:
    """A block's row, and its number in that. A row's first block is its own number plus the full blocks before it."""
    row = -1
    for first in range(0, row_count, _ROWS_AT_ONCE):
        rows = first + tl.arange(0, _ROWS_AT_ONCE)
        has_begun = load(starts, (rows,), rows < row_count) * GROUP // QUERIES + rows <= block
        row += tl.sum((has_begun & (rows < row_count)).to(tl.int32))
    return row, block - row - load_scalar(starts, (row,)) * GROUP // QUERIES


@triton.jit
def paged_attention(
    query: StridedPointer,
    key: StridedPointer,
    value: StridedPointer,
    out: StridedPointer,
    states: StridedPointer,
    rows: tl.tuple,
    pages: StridedPointer,
    columns: StridedPointer,
    first_key: StridedPointer | None,
    end_key: StridedPointer | None,
    captured: tl.tuple,
    row_count: tl.tensor,
    spans: tl.tensor,
    SCORE: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
    HEADS: tl.constexpr,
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
    start_long(OVERLAPS)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # A prompt's last queries take longest.
    head = program % HEADS
    own_span = program // HEADS % spans
    row, block = _row_of(program // HEADS // spans, rows[0], row_count, GROUP, BLOCK_QUERIES)
    query_count = load_scalar(rows[1], (row,)) * GROUP
    if block * BLOCK_QUERIES < query_count:
        number = block * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)[:, None]
        is_query = number < query_count
        member = number % GROUP
        position = number // GROUP
        token = load_scalar(rows[0], (row,)) + position
        key_start = load_scalar(rows[2], (row,))
        key_count = load_scalar(rows[3], (row,))
        ring = load_scalar(columns, ())
        lap = key_start // PAGE_SIZE // ring * ring  # A row's pages go round at most once.
        first = key_start
        end = key_start + key_count
        if first_key is not None:
            firsts = load(first_key, (row, head, member, position), is_query)
            first += tl.minimum(tl.maximum(tl.min(tl.where(is_query, firsts, key_count)), 0), key_count)
        if end_key is not None:
            ends = load(end_key, (row, head, member, position), is_query)
            end = key_start + tl.maximum(tl.minimum(tl.max(ends), key_count), 0)
        if spans > 1:
            first = tl.maximum(first, (key_start // SPAN_KEYS + own_span) * SPAN_KEYS)
            end = tl.minimum(end, (key_start // SPAN_KEYS + own_span + 1) * SPAN_KEYS)

        feature = tl.arange(0, BLOCK_KEY_DIM)[None, :]
        is_feature = below(feature, KEY_DIM, KEY_DIM == BLOCK_KEY_DIM)
        value_feature = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
        is_value_feature = below(value_feature, VALUE_DIM, VALUE_DIM == BLOCK_VALUE_DIM)
        queries = load(query, (head, member, token, feature), is_query & is_feature)
        state = no_keys(BLOCK_QUERIES, BLOCK_VALUE_DIM)
        for span in range(first // SPAN_KEYS * SPAN_KEYS, end, SPAN_KEYS):
            largest, total, sums = no_keys(BLOCK_QUERIES, BLOCK_VALUE_DIM)
            span_end = tl.minimum(span + SPAN_KEYS, end)
            for start in range(tl.maximum(span, first // BLOCK_KEYS * BLOCK_KEYS), span_end, BLOCK_KEYS):
                at = start + tl.arange(0, BLOCK_KEYS)
                is_key = (at >= first) & (at < end)
                column = at // PAGE_SIZE - lap
                page = load(pages, (row, tl.where(column < ring, column, column - ring)), is_key)
                timestep = (page * PAGE_SIZE + at % PAGE_SIZE)[:, None]
                keys = load(key, (head, timestep, feature), is_key[:, None] & is_feature)
                products = tl.zeros((BLOCK_QUERIES, BLOCK_KEYS), tl.float32)
                products = multiply_add(queries, keys.T, products, OPERAND_TYPE)
                own = (at - key_start)[None, :]
                masks = True, True, is_query, is_query, is_key[None, :]
                scores = SCORE((products * SCALE, own) + load_each(captured, (row, head, member, position, own), masks))
                scores = tl.where(is_key[None, :], scores, float("-inf"))
                weights, decay, largest, total = online_softmax(scores, largest, total, 1)
                values = load(value, (head, timestep, value_feature), is_key[:, None] & is_value_feature)
                sums = multiply_add(weights, values, sums * decay, OPERAND_TYPE)
            state = with_span(state, (largest, total, sums))
        if spans > 1:
            line = ((token * HEADS + head) * GROUP + member) * spans + own_span
            store(states, (line, value_feature), is_query & is_value_feature, state[2])
            store(states, (line, VALUE_DIM), is_query, state[0])
            store(states, (line, VALUE_DIM + 1), is_query, state[1])
        else:
            result = normalised(state[2], state[1], key_count)
            store(out, (head, member, token, value_feature), is_query & is_value_feature, result)


@triton.jit
def join_spans(
    states: StridedPointer,
    out: StridedPointer,
    rows: tl.tuple,
    row_count: tl.tensor,
    spans: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Join the spans that `paged_attention` has left in `states`."""
    start_short(OVERLAPS)
    head = tl.program_id(0) % HEADS
    row, block = _row_of(tl.program_id(0) // HEADS, rows[0], row_count, GROUP, BLOCK_QUERIES)
    number = block * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)[:, None]
    is_query = number < load_scalar(rows[1], (row,)) * GROUP
    token = load_scalar(rows[0], (row,)) + number // GROUP
    feature = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    is_sum = is_query & below(feature, VALUE_DIM, VALUE_DIM == BLOCK_VALUE_DIM)
    state = no_keys(BLOCK_QUERIES, BLOCK_VALUE_DIM)
    for span in tl.range(0, spans, loop_unroll_factor=4):
        line = ((token * HEADS + head) * GROUP + number % GROUP) * spans + span
        largest = load(states, (line, VALUE_DIM), is_query)
        total = load(states, (line, VALUE_DIM + 1), is_query)
        state = with_span(state, (largest, total, load(states, (line, feature), is_sum)))
    result = normalised(state[2], state[1], load_scalar(rows[3], (row,)))
    store(out, (head, number % GROUP, token, feature), is_sum, result)
