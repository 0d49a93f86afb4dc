"""Attention on AMX. q, k and v lie as they come, and each block of them is packed on the stack.

scores [keys, queries]     = keys [keys, features]     @ queries [pairs of features, queries]
sums   [features, queries] = values [features, keys]   @ weights [pairs of keys, queries]
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.targets.common.emit.code import Ssa
from dimc.targets.cpu.dot_products import DotProduct
from dimc.targets.cpu.kernels.amx import instructions
from dimc.targets.cpu.kernels.amx.instructions import SIDE, STEP_WORDS, in_steps
from dimc.targets.cpu.kernels.amx.packing import FactorBlock
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.paired_tile import PairedTile
from dimc.targets.cpu.kernels.attention.query_tile import BLOCK_KEYS
from dimc.targets.cpu.kernels.attention.scores import larger
from dimc.targets.cpu.kernels.kernel import Memory

WIDTH = 2 * SIDE  # This many queries share the packing of a block of keys and values.


def packed_words(key_features: int, value_features: int) -> int:
    """Return the size of `AmxTile.values`, which holds a tile of keys, or a block of values and a tile of sums."""
    return max(SIDE * in_steps(key_features) // 2, in_steps(value_features) * BLOCK_KEYS // 2 + SIDE * SIDE)


@dataclass(frozen=True)
class AmxTile(PairedTile):
    @property
    def dot(self) -> DotProduct | None:
        return None

    def load_queries(self, queries: HeadMatrix, lines: Memory, scale: float) -> None:
        """Pack the queries for the tile registers. Spare lanes repeat the last query of their vector, or are zero."""
        kernel = self.kernel
        with kernel.loop(0, in_steps(queries.features) // 2 * self.tile.width, self.tile.lanes) as at:
            (lines + at).set_vector(kernel.splat(0))
        block = FactorBlock(kernel, queries.at(self.top, 0), self.count, queries.token_stride, queries.features, 1)
        block.as_right(lines, self.tile.width)

    def products(
        self,
        queries: Memory,
        keys: HeadMatrix,
        tokens_from: Callable[[Ssa], Sequence[Ssa]],
        count: Ssa,
        lines: Memory,
        largest: Sequence[Ssa],
    ) -> list[Ssa]:
        """Pack a block of keys, and multiply it by the queries on the tiles."""
        kernel = self.kernel
        width = self.tile.width
        words = in_steps(keys.features) // 2
        with kernel.loop(0, count, SIDE) as top:
            with kernel.loop(0, (count - top).min(SIDE), self.tile.rows) as first:
                for row, token in enumerate(tokens_from(top + first)):
                    key = FactorBlock(kernel, keys.at(token, 0), 1, 0, keys.features, 1)
                    key.as_left(self.values + (first + row) * words, words)
            with kernel.loop(0, width, SIDE) as lane:
                instructions.clear_sums(kernel)
                with kernel.loop(0, words, STEP_WORDS) as word:
                    instructions.add_step(kernel, self.values + word, words, queries + word * width + lane, width)
                instructions.store_sums(kernel, lines + top * width + lane, width)
        if lines != self.scores:  # The scores by distance have no scale.
            return [*largest]

        def scale_key(key: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            places = self.line(lines, key)
            scores = [place.vector() * self.scale for place in places]
            for place, score in zip(places, scores, strict=True):
                place.set_vector(score)
            return [*map(larger, scores, so_far)]

        return kernel.fori_loop(0, count, 1, largest, scale_key)

    def add_values(self, values: HeadMatrix, count: Ssa, decays: Sequence[Ssa]) -> None:
        """Pack a block of values, multiply it by the weights on the tiles, and add that to the decayed sums."""
        kernel = self.kernel
        width = self.tile.width
        lanes = self.tile.lanes
        words = BLOCK_KEYS // 2
        own = self.values + in_steps(values.features) * words
        with kernel.loop(count.ceildiv(2) * 2, count.ceildiv(SIDE) * SIDE, 2) as key:
            for place in self.line(self.scores, key):
                place.set_vector(kernel.splat(0))
        FactorBlock(kernel, values.memory, values.features, 1, count, values.token_stride).as_left(self.values, words)
        with kernel.loop(0, values.features, SIDE) as top:
            for lane in range(0, width, SIDE):
                instructions.clear_sums(kernel)
                with kernel.loop(0, count, SIDE) as key:
                    weights = self.scores + key * width + lane
                    instructions.add_step(kernel, self.values + top * words + key // 2, words, weights, 2 * width)
                instructions.store_sums(kernel, own, SIDE)
                with kernel.loop(0, (kernel.index(values.features) - top).min(SIDE)) as feature:
                    for at in range(0, SIDE, lanes):
                        place = self.sums + (top + feature) * width + lane + at
                        place.set_vector(
                            place.vector().fma(decays[(lane + at) // lanes], (own + feature * SIDE + at).vector())
                        )
