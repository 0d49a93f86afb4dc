"""The tiles of the matmul kernels, and the numbers of rows that each serves.

Hopper's were chosen from timings of transformers' layers on an H100, at up to 128 rows and from 2,048 on. In 16 bits
every tile gives the same bits, whichever instructions it uses. In float32 that takes one depth and one kind of
instruction. Triton lays a tile's warps along its longer side, 16 rows or 8 columns to each. The tiles for
narrow weights have not been timed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dimc.targets.gpu.launching import FULL_GRID

MMA_SIDE = 16
WGMMA_SIDE = 64
PARTS = 4  # Except on wgmma, every tile splits the depth of a narrow weight into this many parts.
_MULTIPROCESSORS = 132
_ENDLESS = 2**62
_LONG_DEPTH = 2048


@dataclass(frozen=True)
class ProgramTile:
    """The tile of one Triton program.

    `serves` is the least and the most rows. Among tiles that serve a call, the one whose waves cost least is used.

    A persistent tile reads its factors by TMA, and its blocks go from tile to tile.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 3
    is_persistent: bool = False
    serves: tuple[int, int] = (0, _ENDLESS)
    slowness: float = 1

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}_w{self.warps}_s{self.stages}"

    @property
    def wave_cost(self) -> float:
        return self.rows * self.columns * self.slowness

    def blocks(self, rows: int, columns: int) -> int:
        return math.ceil(rows / self.rows) * math.ceil(columns / self.columns)

    def most_rows(self, columns: int, blocks: int) -> int:
        """Return the most rows for which the tile takes at most `blocks` blocks."""
        return blocks // self.blocks(1, columns) * self.rows


_PORTABLE_FLOAT32 = ProgramTile(16, 32, 32, 4, 4), ProgramTile(128, 32, 32, 8), ProgramTile(128, 64, 32, 8)
_PORTABLE_HALF = ProgramTile(16, 32, 128, 4), ProgramTile(64, 128, 64, 8), ProgramTile(128, 128, 32, 8)


def _in_turn(steps: Sequence[tuple[ProgramTile, int]]) -> list[ProgramTile]:
    """Give each tile the rows that it serves: from where the one before it ends, up to its own number."""
    tiles: list[ProgramTile] = []
    for tile, group in itertools.groupby(steps, key=lambda step: step[0]):
        least = tiles[-1].serves[1] + 1 if tiles else 0
        if (most := max(rows for _, rows in group)) >= least:
            tiles.append(replace(tile, serves=(least, most)))
    return tiles


def portable_tiles(columns: int, is_float32: bool, loads_vectors: bool) -> list[ProgramTile]:
    """Return the tiles for cards before Hopper.

    A tile takes over once it has blocks for a large GPU. The last one also serves stock IREE.
    """
    few, some, many = _PORTABLE_FLOAT32 if is_float32 else _PORTABLE_HALF
    if is_float32 and not loads_vectors:  # With an address for each element, the largest tile would spill.
        many = some
    enough = FULL_GRID // (2 if is_float32 else 3)
    ends = max(some.most_rows(columns, enough - 1), few.rows), many.most_rows(columns, FULL_GRID - 1), _ENDLESS
    return _in_turn([*zip((few, some, many), ends, strict=True)])


def hopper_float32_tiles(columns: int) -> list[ProgramTile]:
    """Return Hopper's two tiles for float32. Both have rows enough for wgmma."""
    few = ProgramTile(64, 32, 32, 4, 4)
    return _in_turn(
        [(few, max(few.most_rows(columns, 2 * _MULTIPROCESSORS), few.rows)), (ProgramTile(128, 64, 32, 4), _ENDLESS)]
    )


def hopper_half_tiles(columns: int, depth: int, may_use_tma: bool) -> list[ProgramTile]:
    square = ProgramTile(64, 64, 64, 4, 6)
    steps = [(_for_one_row(columns, depth), MMA_SIDE)]
    steps += [
        (_for_one_wave(rows, columns, depth) or square, rows)
        for rows in ((64, 128) if depth >= _LONG_DEPTH else (128,))
    ]
    steps.append((square, square.most_rows(columns, 2 * _MULTIPROCESSORS)))
    if not may_use_tma:
        return _in_turn([*steps, (ProgramTile(128, 128, 64, 8), _ENDLESS)])
    return _with_persistent(steps, columns, 64)


def narrow_tiles(columns: int, is_float32: bool, is_4_bits: bool) -> list[ProgramTile]:
    """Return the tiles for quantized weights.

    Each warp has a part of the depth. All use mma.sync, since wgmma would take the levels in another order.
    """
    if is_float32:
        few = ProgramTile(8, 16, 64, PARTS, 8)
        return _in_turn([(few, 8), (ProgramTile(32, 32, 64, PARTS), _ENDLESS)])
    few = ProgramTile(8, 32 if columns >= 2 * 32 * _MULTIPROCESSORS else 16, 256, PARTS)
    some = ProgramTile(32, 32, 128, PARTS)
    end = max(some.most_rows(columns, 3 * _MULTIPROCESSORS), some.rows)
    # Triton reorders 4-bit levels within each 64, so a shallower tile would give other bits.
    many = ProgramTile(32, 64, 128, PARTS) if is_4_bits else ProgramTile(64, 64, 32, PARTS, 5)
    return _in_turn([(few, 8), (some, end), (many, _ENDLESS)])


def hopper_float8_tiles(columns: int, may_use_tma: bool) -> list[ProgramTile]:
    """Return Hopper's tiles for float8.

    All have 64 columns or more for wgmma, and none splits the depth. Other instructions would give other bits.
    """
    square = ProgramTile(64, 64, 256, 4, 4)
    steps = [(ProgramTile(16, 64, 256, 4, 8 if columns <= 64 * _MULTIPROCESSORS else 3), 16)]
    steps.append((square, max(square.most_rows(columns, _MULTIPROCESSORS), square.rows)))
    if not may_use_tma:
        return _in_turn([*steps, (ProgramTile(128, 128, 128, 8), _ENDLESS)])
    return _with_persistent(steps, columns, 128)


def _with_persistent(steps: Sequence[tuple[ProgramTile, int]], columns: int, depth: int) -> list[ProgramTile]:
    tiles = _in_turn([*steps, (ProgramTile(128, 128, depth, 4, 5, is_persistent=True, slowness=1.05), _ENDLESS)])
    wide = ProgramTile(128, 256, depth, 8, is_persistent=True, serves=tiles[-1].serves)
    return tiles if columns % wide.columns else [*tiles, wide]


def _for_one_row(columns: int, depth: int) -> ProgramTile:
    """Choose the tile for very few rows. The fewer blocks a layer has, the more of the weight each keeps in flight."""
    for block_depth, stages, most_columns in ((512, 4, 4096), (256, 5, 8192), (128, 6, math.inf)):
        if not depth % block_depth and columns <= most_columns:
            return ProgramTile(16, 16, block_depth, 2, stages)
    return ProgramTile(16, 16, 64, 2, 8)


def _for_one_wave(rows: int, columns: int, depth: int) -> ProgramTile | None:
    """Return the smallest tile with which each block has a multiprocessor of its own."""
    tiles = [ProgramTile(16, 32, 128, 4, 6), ProgramTile(64, 16, 256, 4, 4)]
    tiles += [ProgramTile(64, 32, 256, 4, 4)] if depth >= _LONG_DEPTH else []
    tiles = [*(tile for tile in tiles if not depth % tile.depth), ProgramTile(64, 32, 64, 4, 8)]
    return next((tile for tile in tiles if tile.blocks(rows, columns) <= _MULTIPROCESSORS), None)
