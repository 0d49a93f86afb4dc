"""The kernel for normalisation and row reductions.

The operands and the result are [row, column]. A program takes a block of rows:

    for each reduction:
        for each block of columns: compute its terms, and combine
    for each block of columns: compute the result, and store it
"""

import triton
import triton.language as tl

from dimc.targets.gpu.triton.kernels.functions import maximum, minimum
from dimc.targets.gpu.triton.kernels.operands import StridedPointer, load, load_count, load_each, store, store_both
from dimc.targets.gpu.triton.kernels.overlap import start_short
from dimc.targets.gpu.triton.kernels.rounding import store_levels, store_scales


@triton.jit
def _combined(a: tl.tensor, b: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sum":
        return a + b
    else:
        return maximum(a, b) if KIND == "max" else minimum(a, b)


@triton.jit
def _across_columns(partial: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sum":
        return tl.sum(partial, 1, keep_dims=True)
    elif KIND == "max":
        return tl.reduce(partial, 1, maximum, keep_dims=True)
    else:
        return tl.reduce(partial, 1, minimum, keep_dims=True)


@triton.jit
def row_reduction(
    operands: tl.tuple,
    lengths: StridedPointer | None,
    out: StridedPointer,
    narrow: StridedPointer | None,
    float8: tl.tuple,
    true_rows: StridedPointer | None,
    rows: tl.tensor,
    columns: tl.tensor,
    TERMS: tl.tuple,
    KINDS: tl.tuple,
    IDENTITIES: tl.tuple,
    RESULT: tl.constexpr,
    GIVES_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    IS_ONE_BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Reduce a block of rows, and write the result.

    Each of `TERMS`, and then `RESULT`, is a function of the operands and of the reductions before it.

    Unless `SPAN` is None, each span of `SPAN` columns is reduced on its own. A row that is one block is loaded once.
    `float8` is empty, or the levels and the scales of a quantized copy, which takes one more pass.
    """
    start_short(OVERLAPS)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    is_row = row < load_count(true_rows, (0,), rows)
    own_columns = columns if lengths is None else load(lengths, (row,), is_row)
    lane = tl.arange(0, BLOCK_COLUMNS)[None, :]
    whole = load_each(operands, (row, lane), (is_row, lane < columns)) if IS_ONE_BLOCK else ()
    reduced = ()
    for step in tl.static_range(len(TERMS)):
        identity = tl.full((BLOCK_ROWS, BLOCK_COLUMNS), IDENTITIES[step], tl.float32)
        partial = identity
        earlier = identity
        for start in range(0, columns, BLOCK_COLUMNS):
            column = start + lane
            block = whole if IS_ONE_BLOCK else load_each(operands, (row, column), (is_row, column < columns))
            terms = tl.where(column < own_columns, TERMS[step](block + reduced), IDENTITIES[step])
            partial = _combined(partial, terms, KINDS[step])
            if SPAN is not None and (start + BLOCK_COLUMNS) % SPAN == 0:
                earlier = _combined(earlier, partial, KINDS[step])
                partial = identity
        if SPAN is not None:
            partial = _combined(earlier, partial, KINDS[step])
        reduced += (_across_columns(partial, KINDS[step]),)
    if GIVES_ROWS:
        sizes = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for start in range(0, columns, BLOCK_COLUMNS):
            column = start + lane
            block = whole if IS_ONE_BLOCK else load_each(operands, (row, column), (is_row, column < columns))
            results = RESULT(block + reduced)
            store_both(out, narrow, (row, column), is_row & (column < columns), results)
            if len(float8) > 0:
                sizes = maximum(sizes, tl.where(column < columns, tl.abs(results), 0.0))
        if len(float8) > 0:
            stretch = store_scales(float8[1], row, is_row, sizes)
            for start in range(0, columns, BLOCK_COLUMNS):
                column = start + lane
                block = whole if IS_ONE_BLOCK else load_each(operands, (row, column), (is_row, column < columns))
                store_levels(float8[0], (row, column), is_row & (column < columns), RESULT(block + reduced) * stretch)
    else:
        store(out, (row, 0), is_row, RESULT(load_each(operands, (row, 0), (is_row, False)) + reduced))
