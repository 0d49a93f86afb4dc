"""Quantizes a layer's input to float8, with a scale for each row.

`source` and `levels` are [row, column], and `scales` is [row]. A program takes a block of rows:

    for each block of columns: keep each row's largest magnitude
    store the scales
    for each block of columns: scale, convert and store
"""

import triton
import triton.language as tl

from dimc.ir.ops.contraction import LARGEST_FLOAT8, LEAST_RANGE
from dimc.targets.gpu.triton.kernels.formats import to_float8
from dimc.targets.gpu.triton.kernels.functions import maximum
from dimc.targets.gpu.triton.kernels.operands import StridedPointer, load, load_count, store
from dimc.targets.gpu.triton.kernels.overlap import start_short

LARGEST = tl.constexpr(float(LARGEST_FLOAT8))
LEAST = tl.constexpr(LEAST_RANGE)


@triton.jit
def quantize_rows(
    source: StridedPointer,
    levels: StridedPointer,
    scales: StridedPointer,
    true_rows: StridedPointer | None,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Quantize each row to float8. `source` and `levels` are [row, column]. A row that is one block is loaded once."""
    start_short(OVERLAPS)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    is_row = row < load_count(true_rows, (0,), rows)
    lane = tl.arange(0, BLOCK_COLUMNS)[None, :]
    first = load(source, (row, lane), is_row & (lane < COLUMNS)).to(tl.float32)
    sizes = tl.abs(first)
    for start in range(BLOCK_COLUMNS, COLUMNS, BLOCK_COLUMNS):
        sizes = maximum(sizes, tl.abs(load(source, (row, start + lane), is_row & (start + lane < COLUMNS))))
    stretch = store_scales(scales, row, is_row, sizes)
    store_levels(levels, (row, lane), is_row & (lane < COLUMNS), first * stretch)
    for start in range(BLOCK_COLUMNS, COLUMNS, BLOCK_COLUMNS):
        mask = is_row & (start + lane < COLUMNS)
        store_levels(levels, (row, start + lane), mask, load(source, (row, start + lane), mask) * stretch)


@triton.jit
def store_scales(scales: StridedPointer, row: tl.tensor, is_row: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    """Store each row's scale, and return its inverse.

    A row that is not finite gets NaN, which its levels need not hold.
    """
    largest = maximum(tl.reduce(sizes, 1, maximum, keep_dims=True), tl.full((), LEAST, tl.float32))
    store(scales, (row,), is_row, tl.where(largest < float("inf"), largest * (1 / LARGEST), float("nan")))
    return tl.div_rn(LARGEST, largest)


@triton.jit
def store_levels(levels: StridedPointer, indices: tl.tuple, mask: tl.tensor, stretched: tl.tensor) -> None:
    store(levels, indices, mask, to_float8(stretched, levels.pointer.dtype.element_ty))
