"""A batch of matrix products on tensor cores, and their epilogue."""

import triton
import triton.language as tl

from dimc.targets.gpu.triton.kernels.operands import StridedPointer, load, load_count, load_each, store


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
def matmul(
    left: StridedPointer,
    right: StridedPointer,
    by_group: tl.tuple,
    out: StridedPointer,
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
    SPAN: tl.constexpr,
) -> None:
    """Unless `SPAN` is None, each span of so much depth is summed on its own."""
    down = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    across = (columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    entry = tl.program_id(0) // across // down
    first_row = tl.program_id(0) // across % down * BLOCK_ROWS
    first_column = tl.program_id(0) % across * BLOCK_COLUMNS
    own_rows = load_count(lengths[0], (entry,), rows)
    own_columns = load_count(lengths[1], (entry,), columns)
    own_depth = load_count(lengths[2], (entry,), depth)
    if (first_row < own_rows) & (first_column < own_columns):
        row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
        is_row = row < own_rows
        is_column = column < own_columns
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        earlier = sums
        for block in range((own_depth + BLOCK_DEPTH - 1) // BLOCK_DEPTH):
            k = block * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
            lefts = load(left, (entry, row, k[None, :]), is_row & (k[None, :] < own_depth))
            at = (entry, k[:, None], column)
            is_right = (k[:, None] < own_depth) & is_column
            rights = load(right, at, is_right)
            if len(by_group) > 0:
                rights = (rights - load(by_group[1], at, is_right)).to(tl.float32) * load(by_group[0], at, is_right)
            sums = multiply_add(lefts, rights, sums, OPERAND_TYPE)
            if SPAN is not None and (block + 1) % (SPAN // BLOCK_DEPTH) == 0:
                earlier += sums
                sums = tl.zeros_like(sums)
        if SPAN is not None:
            sums += earlier
        if EPILOGUE is not None:
            sums = EPILOGUE((sums,) + load_each(captured, (entry, row, column), (True, is_row, is_column)))
        store(out, (entry, row, column), is_row & is_column, sums)
