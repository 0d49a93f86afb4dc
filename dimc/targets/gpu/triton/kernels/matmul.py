"""A batch of matrix products on tensor cores, and their epilogue.

`left` is [entry, row, depth], `right` is [entry, depth, column], and the others are [entry, row, column]. A program
takes one tile of the result:

    for each block of the depth, from first to last: sums += left @ right
    apply the epilogue, and store into `out`, and into its 16-bit copy `narrow` unless that is None

With a `TWIN`, the program also multiplies by a second right factor. That function finishes the second product with the
`twin_captured`, and the epilogue gets its result after the first product.

Unless `ARGMAX_RUN` is 0, only the best result of each run of that many columns is kept, and `out` is [row, run, part].

`segments` is empty, or the order of the rows by expert, and the expert and the start of each entry in that order.
"""

import triton
import triton.language as tl

from dimc.targets.gpu.triton.kernels.formats import from_float8, to_float8
from dimc.targets.gpu.triton.kernels.operands import (
    StridedPointer,
    below,
    load,
    load_count,
    load_each,
    load_in_frames,
    load_scalar,
    store,
    store_both,
)
from dimc.targets.gpu.triton.kernels.overlap import prefetch, start_long

BAND = tl.constexpr(8)
LAST_KEY = tl.constexpr(2**31 - 1)  # No score has it.
INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def rounded(x: tl.tensor, OPERAND_TYPE: tl.constexpr) -> tl.tensor:
    """Convert to the operand type. Not every pair of narrow types converts directly."""
    if x.dtype == OPERAND_TYPE:
        return x
    elif x.dtype == tl.uint8 or x.dtype == tl.float8e4nv:
        return from_float8(x).to(tl.float32).to(OPERAND_TYPE)
    elif tl.float8e4nv == OPERAND_TYPE:
        return to_float8(x.to(tl.float32), OPERAND_TYPE)
    elif x.dtype == tl.int8:
        return x.to(OPERAND_TYPE)
    else:
        return x.to(tl.float32).to(OPERAND_TYPE)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor, OPERAND_TYPE: tl.constexpr) -> tl.tensor:
    """Add a matrix product to the sums. float32 takes three products of tf32 parts, which keeps its accuracy.

    Plain tf32 has only 11 bits.
    """
    return tl.dot(rounded(left, OPERAND_TYPE), rounded(right, OPERAND_TYPE), sums, input_precision="tf32x3")


@triton.jit
def tile_at(number: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Return the row and the column of a program's tile.

    Tiles go down a band before they go across, so that neighbours share their factors in L2.
    """
    first = number // (BAND * across) * BAND
    height = tl.minimum(down - first, BAND)
    within = number % (BAND * across)
    return first + within % height, within // height


@triton.jit
def located(segments: tl.tuple, entry: tl.tensor, row: tl.tensor, is_row: tl.tensor) -> tl.tuple:
    """Return the entry and the rows to address. With `segments`, they are an expert and its listed rows."""
    if len(segments) == 0:
        return entry, row
    else:
        place = load_scalar(segments[2], (entry,)) + row
        return load_scalar(segments[1], (entry,)), load(segments[0], (place,), is_row)


@triton.jit
def prefetch_weights(matrices: tl.tuple, twin_matrices: tl.tuple, start: tl.tensor, BYTES: tl.constexpr) -> None:
    prefetch(matrices[0].pointer + start, tl.full((), BYTES, tl.int32))
    if len(twin_matrices) > 0:
        prefetch(twin_matrices[0].pointer + start, tl.full((), BYTES, tl.int32))


@triton.jit
def with_twin(
    sums: tl.tensor, twins: tl.tensor, twin_captured: tl.tuple, indices: tl.tuple, masks: tl.tuple, TWIN: tl.constexpr
) -> tl.tuple:
    """Return the epilogue's first arguments: the sums, and with a `TWIN` its finished product."""
    if TWIN is None:
        return (sums,)
    else:
        return sums, TWIN((twins,) + load_each(twin_captured, indices, masks))


@triton.jit
def store_best(
    out: StridedPointer, row: tl.tensor, first_column: tl.tensor, masks: tl.tuple, scores: tl.tensor, RUN: tl.constexpr
) -> None:
    """Store the key and the column of each run's first best score.

    Keys descend with the scores, and NaN is the best.
    """
    RUNS: tl.constexpr = scores.shape[1] // RUN
    bits = scores.to(tl.float32).to(tl.int32, bitcast=True)
    size = bits & LAST_KEY
    keys = ~tl.where(size > INFINITY, LAST_KEY, tl.where(bits < 0, -size, size))
    keys = tl.reshape(tl.where(masks[1], keys, LAST_KEY), (scores.shape[0], RUNS, RUN))
    best, place = tl.min(keys, 2, return_indices=True)
    run = first_column // RUN + tl.arange(0, RUNS)[None, :]
    mask = masks[0] & (best < LAST_KEY)
    store(out, (row, run, 0), mask, best)
    store(out, (row, run, 1), mask, run * RUN + place)


@triton.jit
def _right_block(matrices: tl.tuple, at: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """Load a block of the right factor. `matrices` are the factor, and any scales and zero points."""
    block = load(matrices[0], at, mask)
    if len(matrices) > 1:
        block = (block - load(matrices[2], at, mask)).to(tl.float32) * load(matrices[1], at, mask)
    return block


@triton.jit
def matmul(
    left: StridedPointer,
    matrices: tl.tuple,
    twin_matrices: tl.tuple,
    out: StridedPointer,
    narrow: StridedPointer | None,
    captured: tl.tuple,
    twin_captured: tl.tuple,
    lengths: tl.tuple,
    segments: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    EPILOGUE: tl.constexpr,
    TWIN: tl.constexpr,
    ARGMAX_RUN: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    WHOLE_COLUMNS: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    ONE_TAP: tl.constexpr,
    SPAN: tl.constexpr,
    PREFETCH_BYTES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Compute one tile of a matrix product.

    Unless `SPAN` is None, each span of that much depth is summed on its own. `WHOLE_` says that no tile is cut short.

    With `ONE_TAP`, `left` is windows, and each block of the depth lies within one of their taps.
    Of a weight whose columns lie one after another, the first tiles prefetch `PREFETCH_BYTES` each.
    """
    down = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    across = (columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    entry = tl.program_id(0) // (down * across)
    tile_row, tile_column = tile_at(tl.program_id(0) % (down * across), down, across)
    first_row = tile_row * BLOCK_ROWS
    first_column = tile_column * BLOCK_COLUMNS
    if PREFETCH_BYTES > 0 and tile_row == 0:
        prefetch_weights(matrices, twin_matrices, first_column.to(tl.int64) * depth, PREFETCH_BYTES)
    start_long(OVERLAPS)
    own_rows = load_count(lengths[0], (entry,), rows)
    own_columns = load_count(lengths[1], (entry,), columns)
    own_depth = load_count(lengths[2], (entry,), depth)
    if (first_row < own_rows) & (first_column < own_columns):
        row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
        is_row = row < own_rows
        entry, row = located(segments, entry, row, is_row)
        is_column = below(column, own_columns, WHOLE_COLUMNS)
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        earlier = sums
        twins = sums
        earlier_twins = sums
        for start in range(0, own_depth, BLOCK_DEPTH):
            k = start + tl.arange(0, BLOCK_DEPTH)
            is_left = is_row & below(k[None, :], own_depth, WHOLE_DEPTH)
            if ONE_TAP:
                lefts = load_in_frames(left, (entry, row, k[None, :]), is_left, (entry, row, start), is_row)
            else:
                lefts = load(left, (entry, row, k[None, :]), is_left)
            at = (entry, k[:, None], column)
            is_right = below(k[:, None], own_depth, WHOLE_DEPTH) & is_column
            sums = multiply_add(lefts, _right_block(matrices, at, is_right), sums, OPERAND_TYPE)
            if TWIN is not None:
                twins = multiply_add(lefts, _right_block(twin_matrices, at, is_right), twins, OPERAND_TYPE)
            if SPAN is not None and (start + BLOCK_DEPTH) % SPAN == 0:
                earlier += sums
                earlier_twins += twins
                sums = tl.zeros_like(sums)
                twins = sums
        if SPAN is not None:
            sums += earlier
            twins += earlier_twins
        indices = (entry, row, column)
        masks = (True, is_row, is_column)
        if EPILOGUE is not None:
            products = with_twin(sums, twins, twin_captured, indices, masks, TWIN)
            sums = EPILOGUE(products + load_each(captured, indices, masks))
        if ARGMAX_RUN > 0:
            store_best(out, row, first_column, (is_row, is_column), sums, ARGMAX_RUN)
        else:
            store_both(out, narrow, indices, is_row & is_column, sums)


@triton.jit
def _halved(slabs: tl.tuple) -> tl.tuple:
    halves = ()
    for number in tl.static_range(len(slabs)):
        slab = slabs[number]
        first, second = tl.split(tl.permute(tl.reshape(slab, (slab.shape[0], 2, slab.shape[1] // 2)), (0, 2, 1)))
        halves += (first, second)
    return halves


@triton.jit
def persistent_matmul(
    left: tl.tensor_descriptor,
    row_scales: StridedPointer | None,
    right: tl.tensor_descriptor,
    twin: tl.tensor_descriptor | None,
    out: StridedPointer,
    described_out: tl.tensor_descriptor | None,
    narrow: StridedPointer | None,
    captured: tl.tuple,
    twin_captured: tl.tuple,
    described: tl.tuple,
    true_rows: StridedPointer | None,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TWIN: tl.constexpr,
    ARGMAX_RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    HALVINGS: tl.constexpr,
) -> None:
    """One product in 16 bits or float8, for Hopper. `left` is [row, depth] and `right` is [column, depth].

    A tile is finished in slabs of its columns, which fit beside the factors in shared memory. They come from the
    `described` forms of the captured operands and go to `described_out`, where those are not None.
    """
    ACROSS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    SLAB: tl.constexpr = BLOCK_COLUMNS >> HALVINGS
    start_long(True)
    own_rows = load_count(true_rows, (0,), rows)
    down = (own_rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    # In a flattened loop, ptxas would make each wgmma of two accumulators wait for the one before it.
    for number in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=TWIN is None):
        tile_row, tile_column = tile_at(number, down, ACROSS)
        first_row = tile_row * BLOCK_ROWS
        first_column = tile_column * BLOCK_COLUMNS
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        twins = sums
        for block in range((DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH):
            start = block * BLOCK_DEPTH
            lefts = left.load([first_row, start])
            sums = tl.dot(lefts, right.load([first_column, start]).T, sums)
            if twin is not None:
                twins = tl.dot(lefts, twin.load([first_column, start]).T, twins)
        row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        if row_scales is not None:
            scales = load(row_scales, (row,), row < own_rows)
            sums *= scales
            twins *= scales
        slabs = (sums,)
        twin_slabs = (twins,)
        for _ in tl.static_range(HALVINGS):
            slabs = _halved(slabs)
            twin_slabs = _halved(twin_slabs)
        for slab in tl.static_range(len(slabs)):
            column = first_column + slab * SLAB + tl.arange(0, SLAB)[None, :]
            masks = (True, row < own_rows, below(column, COLUMNS, COLUMNS % BLOCK_COLUMNS == 0))
            corner = [first_row, first_column + slab * SLAB]
            arguments = with_twin(slabs[slab], twin_slabs[slab], twin_captured, (0, row, column), masks, TWIN)
            for each in tl.static_range(len(captured)):
                if described[each] is None:
                    arguments += load_each((captured[each],), (0, row, column), masks)
                else:
                    arguments += (described[each].load(corner),)
            results = slabs[slab] if EPILOGUE is None else EPILOGUE(arguments)
            if ARGMAX_RUN > 0:
                store_best(out, row, first_column + slab * SLAB, (masks[1], masks[2]), results, ARGMAX_RUN)
            elif described_out is None:
                store(out, (0, row, column), masks[1] & masks[2], results)
            else:
                described_out.store(corner, results.to(described_out.dtype))
            if narrow is not None:
                store(narrow, (0, row, column), masks[1] & masks[2], results)
