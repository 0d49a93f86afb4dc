"""An attention sum for one tile of queries, which lie across the vector lanes as they do in attention itself.

for each block of keys:
    fill `scores`, and `seconds` if there is a second product
    apply the score function, a key at a time
    add `scores @ values` to `sums`, or else update the softmax's statistics
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.regions import apply_region
from dimc.targets.common.softmax import FIRST_MAXIMUM
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.query_tile import BLOCK_KEYS, QueryTile
from dimc.targets.cpu.kernels.attention.scores import ByPosition, larger
from dimc.targets.cpu.kernels.functions import FUNCTIONS, exp
from dimc.targets.cpu.kernels.kernel import Memory
from dimc.targets.iree.kernels.memo import memoized

_FUNCTIONS = FUNCTIONS | {"exp": exp}


@dataclass(frozen=True)
class Product:
    """The buffers of one product of queries and keys.

    `queries` has a line for each feature, and `lines` gets one for each key of a block.
    """

    queries: Memory
    keys: HeadMatrix
    lines: Memory


@dataclass(frozen=True)
class SumTile(QueryTile):
    @memoized
    def add_up(
        self, products: Sequence[Product], values: HeadMatrix, key_count: Ssa, bounds: Mapping[str, ByPosition]
    ) -> None:
        """Leave the weighted sum of the values in `sums`."""
        kernel = self.kernel
        first_key, end_key = self.key_range(key_count, bounds)
        fixed = self._fixed_arguments()
        with kernel.loop(0, values.features) as feature:
            for place in self.line(self.sums, feature):
                place.set_vector(kernel.splat(0))
        with kernel.loop(first_key, end_key, BLOCK_KEYS) as first:
            count = (end_key - first).min(BLOCK_KEYS)
            self._multiply(products, first, count)
            with kernel.loop(0, count) as key:
                weights = self._scores(products, first, key, fixed)
                for place, weight in zip(self.line(self.scores, key), weights, strict=True):
                    place.set_vector(rounded(weight, self.operand_type))
            self._add_values(values, first, count)

    @memoized
    def find_statistics(self, products: Sequence[Product], key_count: Ssa, bounds: Mapping[str, ByPosition]) -> None:
        """Leave the largest score and the inverse of the weights' sum in `sums`."""
        kernel = self.kernel
        vectors = self.tile.vectors
        first_key, end_key = self.key_range(key_count, bounds)
        fixed = self._fixed_arguments()
        zeros = [kernel.splat(0)] * vectors

        def block(first: Ssa, state: Sequence[Ssa]) -> list[Ssa]:
            def one_key(key: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
                scores = self._scores(products, first, key, fixed)
                for place, score in zip(self.line(self.scores, key), scores, strict=True):
                    place.set_vector(score)
                return [*map(larger, scores, so_far)]

            count = (end_key - first).min(BLOCK_KEYS)
            self._multiply(products, first, count)
            largest = kernel.fori_loop(0, count, 1, state[:vectors], one_key)
            decays = map(self.power, state[:vectors], largest)
            return [*largest, *map(Ssa.fma, state[vectors:], decays, self.exponentiate(count, largest, zeros))]

        state = kernel.fori_loop(first_key, end_key, BLOCK_KEYS, [kernel.splat(FIRST_MAXIMUM)] * vectors + zeros, block)
        statistics = [*state[:vectors], *(kernel.splat(1) / total for total in state[vectors:])]
        for place, each in zip([*self.line(self.sums, 0), *self.line(self.sums, 1)], statistics, strict=True):
            place.set_vector(each)

    def _lanes(self, vector: int) -> list[Ssa]:
        return [self.query(vector * self.tile.lanes + lane) for lane in range(self.tile.lanes)]

    def _fixed_arguments(self) -> list[list[Ssa | None]]:
        """Return, for each vector, what the score function captures that is the same for all keys."""
        assert self.function
        captured = self.function.captured
        return [
            [each.load(self._lanes(vector), 0) if each.key_stride == 0 else None for each in captured]
            for vector in range(self.tile.vectors)
        ]

    def _multiply(self, products: Sequence[Product], first: Ssa, count: Ssa) -> None:
        tile = self.tile

        def tokens(keys: HeadMatrix, top: Ssa) -> list[Ssa]:
            self.prefetch_tile(keys, first + top + 2 * tile.rows)
            return [first + (top + row).min(count - 1) for row in range(tile.rows)]

        unused = [self.kernel.splat(0)] * tile.vectors
        for each in products:
            self.products(each.queries, each.keys, partial(tokens, each.keys), count, each.lines, unused)

    def _scores(
        self, products: Sequence[Product], first: Ssa, key: Ssa, fixed: Sequence[Sequence[Ssa | None]]
    ) -> list[Ssa]:
        """Apply the score function to the products of one key of the block that begins at `first`."""
        kernel = self.kernel
        assert self.function
        scores = []
        for vector, known in enumerate(fixed):
            own, *seconds = (self.line(each.lines, key)[vector].vector() for each in products)
            positions = (first + key).to_int32(), kernel.lane_numbers(self.top + vector * self.tile.lanes)
            pairs = zip(self.function.captured, known, strict=True)
            captured = [loaded or each.load(self._lanes(vector), first + key) for each, loaded in pairs]
            score = apply_region(kernel, self.function.region, [own, *positions, *seconds, *captured], _FUNCTIONS)
            scores.append(score.spread(own.type))
        return scores

    def _add_values(self, values: HeadMatrix, first: Ssa, count: Ssa) -> None:
        """Add a block's weighted values to the sums.

        Each block is summed on its own, so that no chain of additions grows long.
        """
        of_block = replace(values, memory=values.at(first, 0))

        def add(places: Sequence[Memory], features: Sequence[Size]) -> None:
            totals = self.weighted(of_block, count, features, [self.zero] * len(places))
            for place, total in zip(places, totals, strict=True):
                place.set_vector(place.vector() + total)

        self.for_feature_tiles(values.features, add)
