"""Chooses the kernel and its arguments for a matrix product.

A form is one variant of a launch, for one tile and one generation of GPUs. The artifact has them all, and the runtime
picks one by the device and the number of rows.
"""

import math
from dataclasses import replace
from typing import Any

import triton.language as tl

from dimc.format.dtypes import FLOAT8, FLOATS, HALVES, stored_itemsize
from dimc.format.panels import steps_per_line
from dimc.ir.ops.contraction import GROUP_SIZE
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.summation import depth_blocks
from dimc.targets.gpu.launching import fitted, power_of_two, repays_several_tiles
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.problems.matmul import MatmulProblem
from dimc.targets.gpu.segments import LONG_PIECE, SHORT_PIECE
from dimc.targets.gpu.triton import tiles
from dimc.targets.gpu.triton.compiler import HOPPER
from dimc.targets.gpu.triton.kernels import matmul, narrow_matmul
from dimc.targets.gpu.triton.launch import Described, Form
from dimc.targets.gpu.triton.regions import RegionFunction
from dimc.targets.gpu.triton.tiles import MMA_SIDE, ProgramTile

_ALIGNMENT = 16
_SLAB_BYTES = 2**16  # The shared memory that is left beside the factors.
_NARROWEST_SLAB = 16
_PREFETCHED_ROWS = 128  # With more, a layer waits for its arithmetic and not for its weight.
_PREFETCHED_BYTES = 2**24


def matmul_forms(problem: MatmulProblem, capability: int) -> list[Form]:
    """Return a form for each tile that the problem may need on this generation of GPUs."""
    is_narrow = _is_narrow(problem)
    by_pointers = _of_narrow_weight if is_narrow else _by_pointers
    # A twin doubles the sums of a tile, so tiles are chosen as if for twice the columns, and then halved.
    count = 2 if problem.twin else 1
    candidates = (_narrow_tiles if is_narrow else _tiles)(replace(problem, columns=count * problem.columns), capability)
    rows = problem.rows
    if isinstance(rows, int) and not isinstance(problem.entries, int) and rows >= candidates[-1].rows:
        candidates = [replace(candidates[-1], serves=(rows, rows))]  # The entries fill the GPU.
    if problem.segments and len(candidates) > 1:  # The experts' pieces fill it too, and have one of two lengths.
        candidates = [
            replace(candidates[0], serves=(0, SHORT_PIECE)),
            replace(candidates[-1], serves=(SHORT_PIECE + 1, LONG_PIECE)),
        ]
    forms = []
    for tile in (each for each in candidates if not isinstance(rows, int) or each.serves[0] <= rows <= each.serves[1]):
        least = tiles.WGMMA_SIDE if _has_float8_cores(problem, capability) else MMA_SIDE
        own = replace(tile, columns=max(tile.columns // count, min(tile.columns, least)))
        forms.append((_persistent if tile.is_persistent else by_pointers)(problem, own, capability))
    return forms


def _is_narrow(problem: MatmulProblem) -> bool:
    """Return whether the problem is for `narrow_matmul`, which widens a quantized weight in registers."""
    right = problem.right
    if problem.op.operand_type == FLOAT8:
        return True
    if problem.by_group:
        return right.fields is not None and problem.op.operand_type in HALVES and all(map(_is_int8, problem.by_group))
    return problem.is_of_weight and right.tensor.dtype in ("int8", FLOAT8)


def _is_int8(operand: Strided) -> bool:
    return operand.tensor.dtype == "int8"


def _has_float8_cores(problem: MatmulProblem, capability: int) -> bool:
    return problem.op.operand_type == FLOAT8 and capability == HOPPER


def _narrow_tiles(problem: MatmulProblem, capability: int) -> list[ProgramTile]:
    assert isinstance(problem.columns, int)
    if _has_float8_cores(problem, capability):
        candidates = tiles.hopper_float8_tiles(
            problem.columns, _suits_tma(problem) and problem.right.tensor.dtype == FLOAT8
        )
    else:
        candidates = tiles.narrow_tiles(problem.columns, problem.op.operand_type == "float32", bool(problem.by_group))
    return (
        candidates if repays_several_tiles(problem) else [replace(candidates[1], serves=(0, candidates[-1].serves[1]))]
    )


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
        return tiles.portable_tiles(columns, is_float32, loads_vectors)
    if is_float32:
        return tiles.hopper_float32_tiles(columns)
    return tiles.hopper_half_tiles(columns, depth, _suits_tma(problem))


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
    rights = [each.right for each in (problem, problem.twin) if each]
    return is_one and bool(_row_stride(problem.left, 1, 2)) and all(_row_stride(each, 2, 1) for each in rights)


def _matrices(problem: MatmulProblem | None) -> list[Strided]:
    return [problem.right, *problem.by_group] if problem else []


def _segments(problem: MatmulProblem) -> list[Strided]:
    segments = problem.segments
    return [segments.order, segments.experts, segments.starts] if segments else []


def _common_arguments(problem: MatmulProblem, tile: ProgramTile) -> dict[str, Any]:
    twin = problem.twin
    return {
        "out": problem.out,
        "narrow": problem.narrow,
        "captured": problem.captured,
        "twin_captured": twin.captured if twin else (),
        "rows": problem.rows,
        "TWIN": RegionFunction.of(twin.epilogue) if twin and twin.epilogue else None,
        "EPILOGUE": RegionFunction.of(problem.epilogue) if problem.epilogue else None,
        "ARGMAX_RUN": fitted(problem.columns, MMA_SIDE) if problem.has_argmax else 0,
        "BLOCK_ROWS": tile.rows,
        "BLOCK_COLUMNS": tile.columns,
        "BLOCK_DEPTH": fitted(problem.depth, tile.depth, 32 if problem.op.operand_type == FLOAT8 else 1),
    }


def _by_pointers(problem: MatmulProblem, tile: ProgramTile, capability: int) -> Form:
    """Return the form that loads its factors through pointers."""
    shared = _common_arguments(problem, tile)
    columns = problem.columns
    has_whole_columns = isinstance(columns, int) and not columns % tile.columns and not problem.lengths[1]
    # A layer's rounding to 16 bits outweighs that of one long sum.
    is_coarse = problem.op.operand_type in HALVES and isinstance(problem.depth, int)
    arguments = shared | {
        "left": problem.left,
        "matrices": _matrices(problem),
        "twin_matrices": _matrices(problem.twin),
        "lengths": problem.lengths,
        "segments": _segments(problem),
        "columns": columns,
        "depth": problem.depth,
        "OPERAND_TYPE": getattr(tl, problem.op.operand_type),
        "WHOLE_COLUMNS": has_whole_columns,
        "WHOLE_DEPTH": problem.has_whole_blocks(shared["BLOCK_DEPTH"]),
        "ONE_TAP": _has_one_tap(problem.left, shared["BLOCK_DEPTH"]),
        "SPAN": None if is_coarse else next(iter(depth_blocks(problem.most_terms)), None),
        "PREFETCH_BYTES": _prefetch_bytes(problem, tile, problem.right, problem.depth, capability),
        "OVERLAPS": capability == HOPPER,
    }
    return Form(matmul.matmul, capability, tile.warps, tile.stages, arguments, tile)


def _has_one_tap(left: Strided, block_depth: int) -> bool:
    match left.frames and left.frames.table.axes[2]:
        case ():
            return True
        case ((int(features), 0), *_):
            return not features % block_depth
    return False


def _of_narrow_weight(problem: MatmulProblem, tile: ProgramTile, capability: int) -> Form:
    """Choose the kernel for a quantized weight.

    Without tensor cores for float8, its values are multiplied as float16, which holds them all.
    """
    depth = problem.depth
    assert isinstance(depth, int)
    parts = 1 if _has_float8_cores(problem, capability) else tiles.PARTS
    part_depth = math.ceil(depth / parts / GROUP_SIZE) * GROUP_SIZE
    float8 = tl.float8e4nv if parts == 1 else tl.float16
    matrices, twin_matrices = (
        [matrix.unrepeated() if problem.by_group else matrix for matrix in _matrices(each)]
        for each in (problem, problem.twin)
    )
    lines = depth // steps_per_line(4) if problem.by_group else depth
    arguments = _common_arguments(problem, tile) | {
        "left": problem.left,
        "row_scales": problem.row_scales,
        "matrices": matrices,
        "twin_matrices": twin_matrices,
        "true_rows": problem.lengths[0],
        "segments": _segments(problem),
        "COLUMNS": problem.columns,
        "DEPTH": depth,
        "OPERAND_TYPE": float8 if problem.op.operand_type == FLOAT8 else getattr(tl, problem.op.operand_type),
        "BLOCK_DEPTH": fitted(part_depth, tile.depth),
        "PARTS": parts,
        "PART_DEPTH": part_depth,
        "PREFETCH_BYTES": _prefetch_bytes(problem, tile, matrices[0], lines, capability),
        "OVERLAPS": capability == HOPPER,
    }
    return Form(narrow_matmul.narrow_matmul, capability, tile.warps, tile.stages, arguments, tile)


def _prefetch_bytes(problem: MatmulProblem, tile: ProgramTile, weight: Strided, lines: Size, capability: int) -> int:
    """Return the bytes to prefetch for each tile across.

    Together they ask L2 for the start of the weight, while the kernel before still runs.
    """
    stride = _row_stride(weight, 2, 1)
    if capability != HOPPER or not problem.is_of_weight or tile.serves[0] > _PREFETCHED_ROWS or stride != lines:
        return 0
    assert isinstance(problem.columns, int)
    if not stride or problem.columns % tile.columns:
        return 0
    panels = problem.columns // tile.columns * (2 if problem.twin else 1)
    panel = tile.columns * stride * stored_itemsize(weight.tensor.dtype)
    return min(panel, _PREFETCHED_BYTES // panels) // _ALIGNMENT * _ALIGNMENT


def _persistent(problem: MatmulProblem, tile: ProgramTile, capability: int) -> Form:
    """Return Hopper's persistent form, which loads its factors by TMA."""
    columns = problem.columns
    depth = problem.depth
    assert isinstance(columns, int)
    assert isinstance(depth, int)
    shared = _common_arguments(problem, tile)
    block_depth = shared["BLOCK_DEPTH"]
    wide = [each for each in (problem.out, *problem.captured) if each.axes[1] and each.axes[2]]
    tile_bytes = tile.rows * tile.columns * sum(stored_itemsize(each.tensor.dtype) for each in wide)
    slabs = min(power_of_two(math.ceil(tile_bytes / _SLAB_BYTES)), tile.columns // _NARROWEST_SLAB)

    def described(operand: Strided, rows: int | None, size: int, block: tuple[int, int]) -> Described | None:
        stride = _row_stride(operand, *((2, 1) if rows else (1, 2)))
        is_float = operand.tensor.dtype in (*FLOATS, FLOAT8)
        return Described(operand, stride, rows, size, block) if stride and is_float else None

    out, *captured = (
        described(each, None, columns, (tile.rows, tile.columns // slabs)) for each in (problem.out, *problem.captured)
    )
    arguments = shared | {
        "left": described(problem.left, None, depth, (tile.rows, block_depth)),
        "right": described(problem.right, columns, depth, (tile.columns, block_depth)),
        "twin": problem.twin and described(problem.twin.right, columns, depth, (tile.columns, block_depth)),
        "row_scales": problem.row_scales,
        "described_out": out,
        "described": captured,
        "true_rows": problem.lengths[0],
        "COLUMNS": columns,
        "DEPTH": depth,
        "HALVINGS": slabs.bit_length() - 1,
    }
    return Form(matmul.persistent_matmul, capability, tile.warps, tile.stages, arguments, tile)
