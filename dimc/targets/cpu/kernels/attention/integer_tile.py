"""Attention on a dot product of int16s. q, k and v come in `HeadFormat`, and all sums of products are exact.

A value's scale joins its weight. Each query's weights of a block are then rounded to multiples of a scale of their own,
so a key that the query cannot see changes nothing. The loops are those of `query_tile.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from dimc.ir.ops.contraction import LEAST_RANGE
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32, I32, vector
from dimc.targets.cpu.dot_products import DotProduct, as_float
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.paired_tile import PairedTile
from dimc.targets.cpu.kernels.attention.query_tile import BLOCK_KEYS
from dimc.targets.cpu.kernels.kernel import Memory
from dimc.targets.cpu.kernels.words.format import ROUNDER
from dimc.targets.cpu.kernels.words.heads import MOST_LEVELS

_WEIGHT_LEVELS = 2**31 // (BLOCK_KEYS * (MOST_LEVELS + 1))  # So a block's sums fit in an int32.


@dataclass(frozen=True)
class IntegerTile(PairedTile):
    @property
    def dot(self) -> DotProduct | None:
        return self.kernel.machine.int16_product

    @property
    def zero(self) -> Ssa:
        return self.kernel.constant(0, vector(self.tile.lanes, I32))

    def load_queries(self, queries: HeadMatrix, lines: Memory, scale: float) -> None:
        """Load the queries, one in each lane. The line after the queries' words gets their scales."""
        super().load_queries(replace(queries, features=queries.features + 1), lines, 1)
        for place in self.line(lines, queries.features):
            place.set_vector(place.vector() * self.scale)

    def scaled(self, products: Sequence[Ssa], keys: HeadMatrix, tokens: Sequence[Ssa]) -> Sequence[Ssa]:
        of_queries = [place.vector() for place in self.line(self.queries, keys.features)]
        scales = [each * of_key for of_key in (_scale_of(keys, token) for token in tokens) for each in of_queries]
        return [each.convert("arith.sitofp", F32) * scale for each, scale in zip(products, scales, strict=True)]

    def add_weighted(
        self, values: HeadMatrix, count: Ssa, largest: Sequence[Ssa], decays: Sequence[Ssa], totals: Sequence[Ssa]
    ) -> list[Ssa]:
        totals, ranges = self.scaled_weights(values, count, largest, totals)
        self.quantize_weights(count, ranges)
        paired = self.pair_keys(values, count)
        steps = [each * (1 / _WEIGHT_LEVELS) for each in ranges]

        def add(places: Sequence[Memory], features: Sequence[Size]) -> None:
            sums = self.weighted(paired, count, features, [self.zero] * len(places))
            for place, own, step, decay in zip(places, sums, cycle(steps), cycle(decays)):
                place.set_vector(own.convert("arith.sitofp", F32).fma(step, place.vector() * decay))

        self.for_feature_tiles(paired.features, add)
        return totals

    def scaled_weights(
        self, values: HeadMatrix, count: Ssa, largest: Sequence[Ssa], totals: Sequence[Ssa]
    ) -> tuple[list[Ssa], list[Ssa]]:
        """Turn `scores` into weights times the values' scales.

        Return the new totals, and each query's largest scaled weight.
        """
        vectors = self.tile.vectors

        def step(key: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            places = self.line(self.scores, key)
            weights = [self.power(place.vector(), shift) for place, shift in zip(places, largest, strict=True)]
            scale = _scale_of(values, key)
            ranges = []
            for place, weight, bits in zip(places, weights, so_far[vectors:], strict=True):
                scaled = weight * scale
                place.set_vector(scaled)
                ranges.append(bits.call("arith.maxui", scaled.convert("arith.bitcast", I32)))  # NaN comes last.
            return [*map(Ssa.__add__, so_far, weights), *ranges]

        least = self.kernel.splat(LEAST_RANGE).convert("arith.bitcast", I32)
        state = self.kernel.fori_loop(0, count, 1, [*totals, *[least] * vectors], step)
        return state[:vectors], [*map(as_float, state[vectors:])]

    def quantize_weights(self, count: Ssa, ranges: Sequence[Ssa]) -> None:
        """Quantize a block's weights to int16.

        Each even key's line then holds words of two levels: its own, and the next key's.
        """
        kernel = self.kernel
        factors = [kernel.splat(_WEIGHT_LEVELS) / each for each in ranges]
        with kernel.when((count % 2).compare("eq", 1)):
            for place in self.line(self.scores, count):
                place.set_vector(kernel.splat(0))
        with kernel.loop(0, count, 2) as key:
            for place, factor in zip(self.line(self.scores, key), factors, strict=True):
                pair = place.vector(), (place + self.tile.width).vector()
                low, high = (each.fma(factor, ROUNDER).convert("arith.bitcast", I32) for each in pair)
                place.set_vector(as_float((low & low.like(0xFFFF)) | high.call("arith.shli", 16)))


def _scale_of(matrix: HeadMatrix, token: Ssa) -> Ssa:
    return as_float(matrix.at(token, matrix.features).scalar())
