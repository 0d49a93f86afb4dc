"""A linear layer whose weight has 8 or 4 bits.

The weight is the tensor cores' first operand: it is widened in registers, and a tile can have as few as 8 rows. So a
tile of sums is [column, row]. With several `PARTS`, each warp sums its own `PART_DEPTH` of the depth.

The operands lie as in `matmul`, but a 4-bit weight is three matrices: its words, its scales and its zero points.

    for each block of the part's depth: sums += widened weights @ inputs
    add up the parts, apply the epilogue, and store
"""

import triton
import triton.language as tl

from dimc.ir.ops.contraction import GROUP_SIZE
from dimc.targets.gpu.triton.kernels.formats import WORD, from_4_bits
from dimc.targets.gpu.triton.kernels.matmul import located, prefetch_weights, rounded, store_best, tile_at, with_twin
from dimc.targets.gpu.triton.kernels.operands import (
    StridedPointer,
    below,
    load,
    load_count,
    load_each,
    store_both,
)
from dimc.targets.gpu.triton.kernels.overlap import start_long

GROUP = tl.constexpr(GROUP_SIZE)


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """Split a float32 into its first 16 bits, as a bfloat16, and the remainder. That of an infinity is 0."""
    high = (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return high, tl.where(x == high.to(tl.float32), 0.0, x - high.to(tl.float32))


@triton.jit
def _multiply_add(weights: tl.tensor, inputs: tl.tensor, sums: tl.tensor, OPERAND_TYPE: tl.constexpr) -> tl.tensor:
    """Add the product of a narrow weight and an input to the sums.

    A weight is exact in bfloat16, and a float32 input is the sum of three of them.
    """
    if tl.float32 != OPERAND_TYPE:
        return tl.dot(rounded(weights, OPERAND_TYPE), rounded(inputs, OPERAND_TYPE), sums)
    else:
        levels = rounded(weights, tl.bfloat16)
        high, rest = _split(inputs.to(tl.float32))
        middle, rest = _split(rest)
        low, _ = _split(rest)
        return sums + tl.dot(levels, high, tl.dot(levels, middle, tl.dot(levels, low)))


@triton.jit
def _lines(
    matrix: StridedPointer, at: tl.tuple, block: tl.tuple, STEPS: tl.constexpr, BLOCK_DEPTH: tl.constexpr
) -> tl.tensor:
    """Load a block of a matrix that has one line for every `STEPS` steps of the depth.

    `block` is where it starts along the depth and, if that may cut it short, where its part ends.
    """
    entry, column, is_column = at
    line = block[0] // STEPS + tl.arange(0, BLOCK_DEPTH // STEPS)[None, :]
    is_line = tl.full(line.shape, True, tl.int1) if len(block) == 1 else line < block[1] // STEPS
    return load(matrix, (entry, line, column), is_column & is_line)


@triton.jit
def _weights(
    matrices: tl.tuple, at: tl.tuple, block: tl.tuple, OPERAND_TYPE: tl.constexpr, BLOCK_DEPTH: tl.constexpr
) -> tl.tensor:
    if len(matrices) == 1:
        return _lines(matrices[0], at, block, 1, BLOCK_DEPTH)
    else:
        words = _lines(matrices[0], at, block, WORD, BLOCK_DEPTH)
        scales = _lines(matrices[1], at, block, GROUP, BLOCK_DEPTH)
        return from_4_bits(words, scales, _lines(matrices[2], at, block, GROUP, BLOCK_DEPTH), OPERAND_TYPE)


@triton.jit
def _total(sums: tl.tensor) -> tl.tensor:
    """Add up the warps' sums. The four parts are added in pairs. A reduction's order would depend on the tile."""
    if len(sums.shape) == 2:
        return sums
    else:
        even, odd = tl.split(tl.reshape(tl.permute(sums, (1, 2, 0)), (sums.shape[1], sums.shape[2], 2, 2)))
        first, second = tl.split(even + odd)
        return first + second


@triton.jit
def narrow_matmul(
    left: StridedPointer,
    row_scales: StridedPointer | None,
    matrices: tl.tuple,
    twin_matrices: tl.tuple,
    out: StridedPointer,
    narrow: StridedPointer | None,
    captured: tl.tuple,
    twin_captured: tl.tuple,
    true_rows: StridedPointer | None,
    segments: tl.tuple,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TWIN: tl.constexpr,
    ARGMAX_RUN: tl.constexpr,
    OPERAND_TYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    PART_DEPTH: tl.constexpr,
    PREFETCH_BYTES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Compute one tile of a layer with a quantized weight.

    `matrices` are an 8-bit weight, or the words, scales and zero points of a 4-bit one. The rest is `matmul`'s.
    """
    LINES: tl.constexpr = DEPTH if len(matrices) == 1 else DEPTH // WORD
    ACROSS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    IS_WHOLE: tl.constexpr = PARTS * PART_DEPTH == DEPTH and PART_DEPTH % BLOCK_DEPTH == 0
    down = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    entry = tl.program_id(0) // (down * ACROSS)
    tile_row, tile_column = tile_at(tl.program_id(0) % (down * ACROSS), down, ACROSS)
    first_column = tile_column * BLOCK_COLUMNS
    if PREFETCH_BYTES > 0 and tile_row == 0:
        prefetch_weights(matrices, twin_matrices, first_column.to(tl.int64) * LINES, PREFETCH_BYTES)
    start_long(OVERLAPS)
    own_rows = load_count(true_rows, (entry,), rows)
    if tile_row * BLOCK_ROWS < own_rows:
        row = tile_row * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :]
        column = first_column + tl.arange(0, BLOCK_COLUMNS)[:, None]
        masks = (True, row < own_rows, below(column, COLUMNS, COLUMNS % BLOCK_COLUMNS == 0))
        entry, row = located(segments, entry, row, masks[1])
        at = (entry, column, masks[2])
        if PARTS == 1:
            first = 0
            sums = tl.zeros((BLOCK_COLUMNS, BLOCK_ROWS), tl.float32)
        else:
            first = tl.arange(0, PARTS)[:, None, None] * PART_DEPTH
            sums = tl.zeros((PARTS, BLOCK_COLUMNS, BLOCK_ROWS), tl.float32)
        end = tl.minimum(first + PART_DEPTH, DEPTH)
        twins = sums
        for start in range(0, PART_DEPTH, BLOCK_DEPTH):
            k = first + start + tl.arange(0, BLOCK_DEPTH)[:, None]
            inputs = load(left, (entry, row, k), masks[1] & below(k, end, IS_WHOLE))
            block = (first + start,) if IS_WHOLE else (first + start, end)
            weights = _weights(matrices, at, block, OPERAND_TYPE, BLOCK_DEPTH)
            sums = _multiply_add(weights, inputs, sums, OPERAND_TYPE)
            if TWIN is not None:
                weights = _weights(twin_matrices, at, block, OPERAND_TYPE, BLOCK_DEPTH)
                twins = _multiply_add(weights, inputs, twins, OPERAND_TYPE)
        indices = (entry, row, column)
        scales = 1.0 if row_scales is None else load(row_scales, (row,), masks[1])
        products = with_twin(_total(sums) * scales, _total(twins) * scales, twin_captured, indices, masks, TWIN)
        results = EPILOGUE(products + load_each(captured, indices, masks))
        if ARGMAX_RUN > 0:
            store_best(out, row.T, first_column, (masks[1].T, masks[2].T), results.T, ARGMAX_RUN)
        else:
            store_both(out, narrow, indices, masks[1] & masks[2], results)
