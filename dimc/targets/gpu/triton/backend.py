"""Chooses the tiles of the Triton kernels. What is smaller than a tensor core's tile goes to the MLIR kernels."""

import math
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from dimc.ir import ops
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.summation import depth_blocks, row_blocks
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import FULL_GRID, ceildiv, fitted, launch_matmul, repays_several_tiles
from dimc.targets.gpu.problems import DecodeAttentionProblem, FlashAttentionProblem, MatmulProblem, RowReductionProblem
from dimc.targets.gpu.tiled import TiledBackend
from dimc.targets.gpu.triton.kernels import attention, matmul, row_reduction
from dimc.targets.gpu.triton.launch import launch
from dimc.targets.gpu.triton.regions import RegionFunction
from dimc.targets.iree.lowering.functions import Lowering

_MMA_SIDE = 16
_ELEMENTS_PER_BLOCK = 2048  # Of the kernels that use no tensor cores.


@dataclass(frozen=True)
class _ProgramTile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 3
    fewest_blocks: int = FULL_GRID


# From many rows to a few. The float32 tiles have one depth, since the bits of tf32x3's sums depend on it. Triton lays
# all of their warps along the longer side, 16 rows or 8 columns to each.
_FLOAT32_TILES = (
    _ProgramTile(128, 64, 32, warps=8),
    _ProgramTile(128, 32, 32, warps=8, fewest_blocks=FULL_GRID // 2),
    _ProgramTile(16, 32, 32, warps=4, stages=4),
)
_HALF_TILES = (
    _ProgramTile(128, 128, 32, warps=8),
    _ProgramTile(64, 128, 64, warps=8, fewest_blocks=FULL_GRID // 3),
    _ProgramTile(16, 32, 128, warps=4),
)


def _is_small(*sizes: Size) -> bool:
    return any(isinstance(size, int) and size < _MMA_SIDE for size in sizes)


def _operand_type(op: ops.Contraction) -> Any:
    return getattr(tl, op.operand_type)


@dataclass(frozen=True)
class TritonBackend:
    capability: int

    def matmul(self, low: Lowering, problem: MatmulProblem) -> SsaTensor:
        columns = problem.columns
        depth = problem.depth
        if _is_small(columns, depth):
            return TiledBackend.matmul(low, problem)
        if repays_several_tiles(problem):
            tiles = [*(_FLOAT32_TILES if problem.op.operand_type == "float32" else _HALF_TILES)]
        else:
            sides = fitted(problem.rows, 64, _MMA_SIDE), fitted(columns, 64), fitted(depth, 32)
            tiles = [_ProgramTile(*sides, warps=4)]
        return launch_matmul(low, problem, tiles, self._matmul_tile)

    def _matmul_tile(self, low: Lowering, problem: MatmulProblem, tile: _ProgramTile, blocks: Size) -> SsaTensor:
        return launch(
            low,
            self.capability,
            matmul.matmul,
            blocks,
            warps=tile.warps,
            stages=tile.stages,
            left=problem.left,
            right=problem.right,
            by_group=problem.by_group,
            out=problem.out,
            captured=problem.captured,
            lengths=problem.lengths,
            rows=problem.rows,
            columns=problem.columns,
            depth=problem.depth,
            EPILOGUE=RegionFunction.of(problem.epilogue) if problem.epilogue else None,
            OPERAND_TYPE=_operand_type(problem.op),
            BLOCK_ROWS=tile.rows,
            BLOCK_COLUMNS=tile.columns,
            BLOCK_DEPTH=fitted(problem.depth, tile.depth),
            SPAN=next(iter(depth_blocks(problem.most_terms)), None),
        )

    def flash_attention(self, low: Lowering, problem: FlashAttentionProblem) -> SsaTensor:
        op = problem.op
        if _is_small(op.key_dim.size) and _is_small(op.value_dim.size):
            return TiledBackend.flash_attention(low, problem)
        # The three products of tf32x3 take about four times the registers of a 16-bit one.
        widest = 64 if op.operand_type == "float32" else 128
        key_features = fitted(op.key_dim.size, widest, _MMA_SIDE)
        value_features = fitted(op.value_dim.size, widest, _MMA_SIDE)
        keys = 16 if op.operand_type == "float32" else 32
        if max(key_features, value_features) < widest:
            keys *= 2
        queries = fitted(problem.most_queries, 64, _MMA_SIDE)
        blocks = ceildiv(problem.most_queries, queries)
        parts = math.ceil(op.value_dim.size / value_features)
        return launch(
            low,
            self.capability,
            attention.flash_attention,
            problem.row_count * blocks * (problem.heads * parts),
            warps=queries // _MMA_SIDE,
            stages=2,
            query=problem.query,
            key=problem.key,
            value=problem.value,
            out=problem.out,
            rows=problem.rows,
            first_key=problem.first_key,
            end_key=problem.end_key,
            captured=problem.captured,
            blocks=blocks,
            SCORE=RegionFunction.of(op.score),
            SCALE=op.scale,
            OPERAND_TYPE=_operand_type(op),
            HEADS=problem.heads,
            KEY_DIM=op.key_dim.size,
            VALUE_DIM=op.value_dim.size,
            BLOCK_QUERIES=queries,
            BLOCK_KEYS=keys,
            BLOCK_KEY_DIM=key_features,
            BLOCK_VALUE_DIM=value_features,
            IS_LONG=problem.is_long,
        )

    def decode_attention(self, low: Lowering, problem: DecodeAttentionProblem) -> SsaTensor:
        op = problem.op
        if _is_small(op.key_dim.size) and _is_small(op.value_dim.size):
            return TiledBackend.decode_attention(low, problem)
        key_features = fitted(op.key_dim.size, 128)
        value_features = fitted(op.value_dim.size, 128)
        return launch(
            low,
            self.capability,
            attention.decode_attention,
            problem.queries * math.ceil(op.value_dim.size / value_features),
            warps=4,
            stages=1,
            query=problem.query,
            key=problem.key,
            value=problem.value,
            out=problem.out,
            key_count=problem.key_count,
            first_key=problem.first_key,
            end_key=problem.end_key,
            captured=problem.captured,
            most_keys=problem.most_keys,
            SCORE=RegionFunction.of(op.score),
            SCALE=op.scale,
            OPERAND_TYPE=_operand_type(op),
            KEY_DIM=op.key_dim.size,
            VALUE_DIM=op.value_dim.size,
            BLOCK_KEYS=_ELEMENTS_PER_BLOCK // max(key_features, value_features),
            BLOCK_KEY_DIM=key_features,
            BLOCK_VALUE_DIM=value_features,
            IS_LONG=problem.is_long,
        )

    def row_reduction(self, low: Lowering, problem: RowReductionProblem) -> SsaTensor:
        if _is_small(problem.columns):
            return TiledBackend.row_reduction(low, problem)
        columns = fitted(problem.columns, _ELEMENTS_PER_BLOCK) if isinstance(problem.columns, int) else 128
        rows = fitted(problem.rows, max(_ELEMENTS_PER_BLOCK // 2 // columns, 1))
        known = [*problem.body.arguments]
        terms = []
        for _, step in problem.reductions:
            terms.append(RegionFunction([*known], step.operands[0]))
            known.append(step)
        return launch(
            low,
            self.capability,
            row_reduction.row_reduction,
            ceildiv(problem.rows, rows),
            warps=4,
            stages=1,
            operands=problem.operands,
            lengths=problem.lengths,
            out=problem.out,
            rows=problem.rows,
            columns=problem.columns,
            TERMS=terms,
            KINDS=[op.kind for op, _ in problem.reductions],
            IDENTITIES=[float(op.identity("float32")) for op, _ in problem.reductions],
            RESULT=RegionFunction(known, problem.body.results[0]),
            GIVES_ROWS=problem.gives_rows,
            BLOCK_ROWS=rows,
            BLOCK_COLUMNS=columns,
            SPAN=next(iter(row_blocks(problem.most_columns, columns)), None),
        )
