"""The host's side of a GPU kernel: which of its tiles to launch, how many blocks, and the dispatch itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from dimc.targets.common.emit.code import Size, Ssa, listed
from dimc.targets.common.emit.mlir_types import I1
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.gpu.problems.matmul import LARGE_WEIGHT, MatmulProblem
from dimc.targets.iree.lowering.functions import Lowering

# About as many as a large GPU has multiprocessors.
FULL_GRID = 96


class MatmulTile(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...

    @property
    def fewest_blocks(self) -> int:
        """The fewest blocks for which a tile is chosen. With fewer, the next smaller one keeps more of the GPU busy."""


TileT = TypeVar("TileT", bound=MatmulTile)


def ceildiv(size: Size, step: int) -> Size:
    return size.ceildiv(step) if isinstance(size, Ssa) else -(-size // step)


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def fitted(size: Size, most: int, least: int = 1) -> int:
    """A tile's side: a power of two, and no larger than a static size needs."""
    return max(min(power_of_two(size), most), least) if isinstance(size, int) else most


def repays_several_tiles(problem: MatmulProblem) -> bool:
    """Return whether a layer is large enough for several tiles. Each tile is a kernel to compile."""
    columns = problem.columns
    depth = problem.depth
    return isinstance(columns, int) and isinstance(depth, int) and columns >= 64 and columns * depth >= LARGE_WEIGHT


def launch_matmul(
    low: Lowering,
    problem: MatmulProblem,
    tiles: Sequence[TileT],
    launch: Callable[[Lowering, MatmulProblem, TileT, Size], SsaTensor],
) -> SsaTensor:
    """Launch with the first of the tiles that gives enough blocks, or else with the last.

    Where that depends on the call, each is dispatched and all but one get no blocks. A branch on the host would end
    IREE's batch of work.
    """
    for tile, blocks in _choices(low.code, problem, tiles):
        problem = replace(problem, out=replace(problem.out, tensor=launch(low, problem, tile, blocks)))
    return problem.out.tensor


def _choices(code: TensorCode, problem: MatmulProblem, tiles: Sequence[TileT]) -> Iterator[tuple[TileT, Size]]:
    """Yield each tile that may be launched with its number of blocks, which is 0 unless it is chosen."""

    def blocks_of(tile: TileT) -> Size:
        return problem.entries * ceildiv(problem.rows, tile.rows) * ceildiv(problem.columns, tile.columns)

    *larger, smallest = tiles
    is_open = code.constant(1, I1)
    for tile in larger:
        blocks = blocks_of(tile)
        if isinstance(problem.rows, int) and problem.rows <= smallest.rows:
            continue
        if isinstance(blocks, Ssa):
            is_enough = blocks.compare("ge", tile.fewest_blocks) & code.index(problem.rows).compare("gt", smallest.rows)
            yield tile, (is_open & is_enough).select(blocks, 0)
            is_open &= ~is_enough
        elif blocks >= tile.fewest_blocks:
            yield tile, blocks
            return
    yield smallest, is_open.select(code.index(blocks_of(smallest)), 0)


def dispatch(
    code: TensorCode,
    entry: str,
    grid: Sequence[Ssa],
    tensors: Sequence[SsaTensor],
    scalars: Sequence[Ssa],
    outputs: Sequence[SsaTensor],
) -> list[SsaTensor]:
    """Run a kernel that writes into the `outputs`, which are among the tensors."""
    types = [*(code.shaped_type(each.dims, each.dtype) for each in tensors), *(each.type for each in scalars)]
    tied = listed(f"{each} as {code.shaped_type(each.dims, each.dtype)}" for each in outputs)
    results = [code.fresh(code.type_of(each.dims, each.dtype)) for each in outputs]
    operands = f"[{listed(grid)}]({listed([*tensors, *scalars])}) : ({listed(types)})"
    code.line(f"{listed(results)} = flow.dispatch {entry}{operands} -> ({tied})")
    return [SsaTensor(result, each.dims, each.dtype) for result, each in zip(results, outputs, strict=True)]
