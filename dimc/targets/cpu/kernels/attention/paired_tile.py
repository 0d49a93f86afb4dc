"""Attention on a dot product that multiplies two pairs of 16-bit numbers in each lane.

q, k and v hold words of two features. The weights become words of two keys, and so do a block's values.
The loops are those of `query_tile.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I16, I32
from dimc.targets.cpu.dot_products import DotProduct, as_float, reinterpreted
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.query_tile import QueryTile
from dimc.targets.cpu.kernels.kernel import Memory, shuffled


@dataclass(frozen=True)
class PairedTile(QueryTile):
    """A tile of queries whose factors are words of two 16-bit numbers: bfloat16s, or in `IntegerTile` int16s."""

    scale: float  # It is applied to the products, since the queries are already packed.
    values: Memory  # For each pair of the block's keys, a word for each feature.

    @property
    def dot(self) -> DotProduct | None:
        return self.kernel.machine.dot_product(16)

    def scaled(self, products: Sequence[Ssa], keys: HeadMatrix, tokens: Sequence[Ssa]) -> Sequence[Ssa]:
        return [each * self.scale for each in products]

    def exponentiate(self, count: Ssa, largest: Sequence[Ssa], totals: Sequence[Ssa]) -> list[Ssa]:
        """Turn `scores` into weights, and add them to `totals`.

        Each even key's line then holds words of two weights: its own, and the next key's.
        """

        def step(key: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            has_second = (key + 1).compare("lt", count)
            updated = []
            for place, shift, total in zip(self.line(self.scores, key), largest, so_far, strict=True):
                first = self.power(place.vector(), shift)
                second = has_second.select(self.power((place + self.tile.width).vector(), shift), 0)
                place.set_vector(pair_weights(first, second))
                updated.append(total + first + second)
            return updated

        return self.kernel.fori_loop(0, count, 2, totals, step)

    def add_values(self, values: HeadMatrix, count: Ssa, decays: Sequence[Ssa]) -> None:
        super().add_values(self.pair_keys(values, count), count, decays)

    def pair_keys(self, values: HeadMatrix, count: Ssa) -> HeadMatrix:
        """Repack a block's values from words of two features into words of two keys.

        The result is addressed by the even key of each pair.
        """
        kernel = self.kernel
        lanes = self.tile.lanes
        paired = HeadMatrix(self.values, values.features, 1, 2 * values.features)
        order = [at // 2 + at % 2 * lanes for at in range(2 * lanes)]
        with kernel.loop(0, count, 2) as key, kernel.loop(0, values.features, lanes // 2) as word:
            places = values.at(key, word), values.at((key + 1).min(count - 1), word)
            first, second = (reinterpreted(replace(each, lanes=lanes // 2).vector(), I16) for each in places)
            second = (key + 1).compare("lt", count).select(second, 0)
            paired.at(key, word * 2).set_vector(reinterpreted(shuffled(first, second, order), F32))
        return paired


def pair_weights(first: Ssa, second: Ssa) -> Ssa:
    """Round two vectors of softmax weights to bfloat16, and pack them into words.

    No weight is above 1, so rounding cannot overflow.
    """
    low, high = (each.convert("arith.bitcast", I32) + 2**15 for each in (first, second))
    return as_float(low.call("arith.shrui", 16) | (high & high.like(-(2**16))))
