"""The forms of a matrix product's launch: one for each tile, on each generation of GPUs."""

import math
from typing import Any

import triton.language as tl

from dimc.format.dtypes import FLOATS, HALVES, stored_itemsize
from dimc.targets.common.emit.summation import depth_blocks
from dimc.targets.gpu.launching import fitted, power_of_two, repays_several_tiles
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.problems import MatmulProblem
from dimc.targets.gpu.triton import tiles
from dimc.targets.gpu.triton.compiler import HOPPER
from dimc.targets.gpu.triton.kernels import matmul
from dimc.targets.gpu.triton.launch import Described, Form
from dimc.targets.gpu.triton.regions import RegionFunction
from dimc.targets.gpu.triton.tiles import MMA_SIDE, ProgramTile

_ALIGNMENT = 16
_SLAB_BYTES = 2**16  # So much shared memory is left beside the factors.
_NARROWEST_SLAB = 16
_PREFETCHED_ROWS = 128  # With more, a layer waits for its arithmetic and not for its weight.
_PREFETCHED_BYTES = 2**24


def matmul_forms(problem: MatmulProblem, capability: int) -> list[Form]:
    return [
        (_persistent if tile.is_persistent else _by_pointers)(problem, tile, capability)
        for tile in _tiles(problem, capability)
    ]


def _tiles(problem: MatmulProblem, capability: int) -> list[ProgramTile]:
    rows = problem.rows
    columns = problem.columns
    depth = problem.depth
    if not (repays_several_tiles(problem) and isinstance(columns, int) and isinstance(depth, int)):
        return [ProgramTile(fitted(rows, 64, MMA_SIDE), fitted(columns, 64), fitted(depth, 32), warps=4)]
    is_float32 = problem.op.operand_type == "float32"
    # Only floats that the tensor cores take as they lie have been timed on Hopper.
    is_plain = all(each.tensor.dtype == problem.op.operand_type for each in (problem.left, problem.right))
    if capability != HOPPER or not (is_plain or is_float32):
        loads_vectors = bool(_row_stride(problem.left, 1, 2) or _row_stride(problem.right, 2, 1))
        found = tiles.portable_tiles(columns, is_float32, loads_vectors)
    elif is_float32:
        found = tiles.hopper_float32_tiles(columns)
    else:
        found = tiles.hopper_half_tiles(columns, depth, _suits_tma(problem))
    return [tile for tile in found if not isinstance(rows, int) or tile.serves[0] <= rows <= tile.serves[1]]


def _row_stride(operand: Strided, rows: int, columns: int) -> int | None:
    """The stride along the axis `rows`, if the operand is a matrix that is contiguous along `columns` and aligned."""
    match operand.axes[0], operand.axes[rows], operand.axes[columns]:
        case (), ((_, int(stride)),), ((_, 1),) if operand.is_aligned and not (operand.frames or operand.fields):
            size = stored_itemsize(operand.tensor.dtype)
            steps = (stride, *operand.offsets)
            return stride if all(isinstance(each, int) and not each * size % _ALIGNMENT for each in steps) else None
    return None


def _suits_tma(problem: MatmulProblem) -> bool:
    is_one = isinstance(problem.entries, int) and problem.entries == 1 and not any(problem.lengths[1:])
    return is_one and bool(_row_stride(problem.left, 1, 2) and _row_stride(problem.right, 2, 1))


def _shared(problem: MatmulProblem, tile: ProgramTile) -> dict[str, Any]:
    return {
        "out": problem.out,
        "narrow": problem.narrow,
        "captured": problem.captured,
        "rows": problem.rows,
        "EPILOGUE": RegionFunction.of(problem.epilogue) if problem.epilogue else None,
        "BLOCK_ROWS": tile.rows,
        "BLOCK_COLUMNS": tile.columns,
        "BLOCK_DEPTH": fitted(problem.depth, tile.depth),
    }


def _by_pointers(problem: MatmulProblem, tile: ProgramTile, capability: int) -> Form:
    shared = _shared(problem, tile)
    columns = problem.columns
    has_whole_columns = isinstance(columns, int) and not columns % tile.columns and not problem.lengths[1]
    # A layer's rounding to 16 bits outweighs that of one long sum.
    is_coarse = problem.op.operand_type in HALVES and isinstance(problem.depth, int)
    arguments = shared | {
        "left": problem.left,
        "right": problem.right,
        "by_group": problem.by_group,
        "lengths": problem.lengths,
        "columns": columns,
        "depth": problem.depth,
        "OPERAND_TYPE": getattr(tl, problem.op.operand_type),
        "WHOLE_COLUMNS": has_whole_columns,
        "WHOLE_DEPTH": problem.has_whole_blocks(shared["BLOCK_DEPTH"]),
        "SPAN": None if is_coarse else next(iter(depth_blocks(problem.most_terms)), None),
        "PREFETCH_BYTES": _prefetch_bytes(problem, tile) if capability == HOPPER and has_whole_columns else 0,
        "OVERLAPS": capability == HOPPER,
    }
    return Form(matmul.matmul, capability, tile.warps, tile.stages, arguments, tile)


def _prefetch_bytes(problem: MatmulProblem, tile: ProgramTile) -> int:
    """For each tile across. Together they ask L2 for the start of the weight, while the kernel before still runs."""
    depth = _row_stride(problem.right, 2, 1)
    if not problem.is_of_weight or tile.serves[0] > _PREFETCHED_ROWS or not depth or depth != problem.depth:
        return 0
    assert isinstance(problem.columns, int)
    panel = tile.columns * depth * stored_itemsize(problem.right.tensor.dtype)
    return min(panel, _PREFETCHED_BYTES // (problem.columns // tile.columns)) // _ALIGNMENT * _ALIGNMENT


def _persistent(problem: MatmulProblem, tile: ProgramTile, capability: int) -> Form:
    columns = problem.columns
    depth = problem.depth
    assert isinstance(columns, int)
    assert isinstance(depth, int)
    shared = _shared(problem, tile)
    block_depth = shared["BLOCK_DEPTH"]
    wide = [each for each in (problem.out, *problem.captured) if each.axes[1] and each.axes[2]]
    tile_bytes = tile.rows * tile.columns * sum(stored_itemsize(each.tensor.dtype) for each in wide)
    slabs = min(power_of_two(math.ceil(tile_bytes / _SLAB_BYTES)), tile.columns // _NARROWEST_SLAB)

    def described(operand: Strided, rows: int | None, size: int, block: tuple[int, int]) -> Described | None:
        stride = _row_stride(operand, *((2, 1) if rows else (1, 2)))
        return Described(operand, stride, rows, size, block) if stride and operand.tensor.dtype in FLOATS else None

    out, *captured = (
        described(each, None, columns, (tile.rows, tile.columns // slabs)) for each in (problem.out, *problem.captured)
    )
    arguments = shared | {
        "left": described(problem.left, None, depth, (tile.rows, block_depth)),
        "right": described(problem.right, columns, depth, (tile.columns, block_depth)),
        "described_out": out,
        "described": captured,
        "true_rows": problem.lengths[0],
        "COLUMNS": columns,
        "DEPTH": depth,
        "HALVINGS": slabs.bit_length() - 1,
    }
    return Form(matmul.persistent_matmul, capability, tile.warps, tile.stages, arguments, tile)
