"""A batch of matrix products on tensor cores, and their epilogue.

`left` is [entry, row, depth], `right` is [entry, depth, column], and the others are [entry, row, column]. A program
sums one tile of the result over blocks of the depth, from first to last. `narrow` is a 16-bit copy of `out`, or None.
"""

import triton
import triton.language as tl

from dimc.targets.gpu.triton.kernels.operands import (
    StridedPointer,
    below,
    load,
    load_count,
    load_each,
    store,
    store_both,
)
from dimc.targets.gpu.triton.kernels.overlap import prefetch, start_long

BAND = tl.constexpr(8)


@triton.jit
def rounded(x: tl.tensor, OPERAND_TYPE: tl.constexpr) -> tl.tensor:
    """Not every pair of narrow types converts directly."""
    if x.dtype == OPERAND_TYPE:
        return x
    else:
        return x.to(tl.float32).to(OPERAND_TYPE)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor, OPERAND_TYPE: tl.constexpr) -> tl.tensor:
    """float32 takes three products of tf32 parts, which keeps its accuracy. Plain tf32 has only 11 bits."""
    return tl.dot(rounded(left, OPERAND_TYPE), rounded(right, OPERAND_TYPE), sums, input_precision="tf32x3")


@triton.jit
def _tile(number: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Tiles go down a band before they go across, so that neighbours share their factors in L2."""
    first = number // (BAND * across) * BAND
    height = tl.minimum(down - first, BAND)
    within = number % (BAND * across)
    return first + within % height, within // height


@triton.jit
def matmul(
    left: StridedPointer,
    right: StridedPointer,
    by_group: tl.tuple,
    out: StridedPointer,
    narrow: StridedPointer | None,
    captured: tl.tuple,
    lengths: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    EPILOGUE: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    WHOLE_COLUMNS: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    PREFETCH_BYTES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Unless `SPAN` is None, each span of so much depth is summed on its own. `WHOLE_` says that no tile is cut short.

    Of a weight whose columns lie one after another, the first tiles prefetch `PREFETCH_BYTES` each.
    """
    down = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    across = (columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    entry = tl.program_id(0) // (down * across)
    tile_row, tile_column = _tile(tl.program_id(0) % (down * across), down, across)
    first_row = tile_row * BLOCK_ROWS
    first_column = tile_column * BLOCK_COLUMNS
    if PREFETCH_BYTES > 0 and tile_row == 0:
        prefetch(right.pointer + first_column.to(tl.int64) * depth, tl.full((), PREFETCH_BYTES, tl.int32))
    start_long(OVERLAPS)
    own_rows = load_count(lengths[0], (entry,), rows)
    own_columns = load_count(lengths[1], (entry,), columns)
    own_depth = load_count(lengths[2], (entry,), depth)
    if (first_row < own_rows) & (first_column < own_columns):
        row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
        is_row = row < own_rows
        is_column = below(column, own_columns, WHOLE_COLUMNS)
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        earlier = sums
        for start in range(0, own_depth, BLOCK_DEPTH):
            k = start + tl.arange(0, BLOCK_DEPTH)
            lefts = load(left, (entry, row, k[None, :]), is_row & below(k[None, :], own_depth, WHOLE_DEPTH))
            at = (entry, k[:, None], column)
            is_right = below(k[:, None], own_depth, WHOLE_DEPTH) & is_column
            rights = load(right, at, is_right)
            if len(by_group) > 0:
                rights = (rights - load(by_group[1], at, is_right)).to(tl.float32) * load(by_group[0], at, is_right)
            sums = multiply_add(lefts, rights, sums, OPERAND_TYPE)
            if SPAN is not None and (start + BLOCK_DEPTH) % SPAN == 0:
                earlier += sums
                sums = tl.zeros_like(sums)
        if SPAN is not None:
            sums += earlier
        if EPILOGUE is not None:
            sums = EPILOGUE((sums,) + load_each(captured, (entry, row, column), (True, is_row, is_column)))
        store_both(out, narrow, (entry, row, column), is_row & is_column, sums)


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
    right: tl.tensor_descriptor,
    out: StridedPointer,
    described_out: tl.tensor_descriptor | None,
    narrow: StridedPointer | None,
    captured: tl.tuple,
    described: tl.tuple,
    true_rows: StridedPointer | None,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    HALVINGS: tl.constexpr,
) -> None:
    """One product of 16-bit matrices, for Hopper. `left` is [row, depth] and `right` is [column, depth].

    A tile is finished in slabs of its columns, which fit beside the factors in shared memory. They come from the
    `described` forms of the captured operands and go to `described_out`, where those are not None.
    """
    ACROSS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    SLAB: tl.constexpr = BLOCK_COLUMNS >> HALVINGS
    start_long(True)
    own_rows = load_count(true_rows, (0,), rows)
    down = (own_rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    for number in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        tile_row, tile_column = _tile(number, down, ACROSS)
        first_row = tile_row * BLOCK_ROWS
        first_column = tile_column * BLOCK_COLUMNS
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for block in range((DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH):
            start = block * BLOCK_DEPTH
            sums = tl.dot(left.load([first_row, start]), right.load([first_column, start]).T, sums)
        slabs = (sums,)
        for _ in tl.static_range(HALVINGS):
            slabs = _halved(slabs)
        row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        for slab in tl.static_range(len(slabs)):
            column = first_column + slab * SLAB + tl.arange(0, SLAB)[None, :]
            masks = (True, row < own_rows, below(column, COLUMNS, COLUMNS % BLOCK_COLUMNS == 0))
            corner = [first_row, first_column + slab * SLAB]
            arguments = (slabs[slab],)
            for each in tl.static_range(len(captured)):
                if described[each] is None:
                    arguments += load_each((captured[each],), (0, row, column), masks)
                else:
                    arguments += (described[each].load(corner),)
            results = slabs[slab] if EPILOGUE is None else EPILOGUE(arguments)
            if described_out is None:
                store(out, (0, row, column), masks[1] & masks[2], results)
            else:
                described_out.store(corner, results.to(described_out.dtype))
            if narrow is not None:
                store(narrow, (0, row, column), masks[1] & masks[2], results)
