"""Attention for one tile of queries. The score matrix never reaches memory.

The queries lie across the vector lanes, so softmax needs no horizontal reduction, and keys and values are read as
scalars where they are, whatever their strides. Keys pass in blocks through an online softmax, so a row may be of any
length. The score function is applied to a block's scores while those are on the stack.

A line of a buffer has one lane for each query. `queries` and `sums` are [feature, query], and `scores` is [key, query].

for each block of keys:
    for each register tile of keys: scores = keys @ queries
    apply the score function, and turn the scores into weights under the running maximum
    for each register tile of value features: sums = sums * decay + values @ weights
divide the sums by the total of the weights
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from dimc.targets.common.emit.code import Size, Ssa, listed
from dimc.targets.common.emit.mlir_types import I1, vector
from dimc.targets.common.emit.rounding import rounded, rounded_fraction
from dimc.targets.common.softmax import FIRST_MAXIMUM, KEY_SPAN, LOG2_E
from dimc.targets.cpu.dot_products import DotProduct, as_float
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.scores import ByPosition, ScoreFunction, larger
from dimc.targets.cpu.kernels.functions import exp2
from dimc.targets.cpu.kernels.kernel import MOST_PREFETCHED, Kernel, Memory
from dimc.targets.cpu.kernels.linear.k_blocks import outer_product
from dimc.targets.cpu.machine import RegisterTile
from dimc.targets.iree.kernels.memo import memoized

BLOCK_KEYS = 64
_KEYS_AHEAD = 8


@dataclass(frozen=True)
class RelativeBuffers:
    """The operands and buffers of the scores by relative position. `table` has `length` distances."""

    queries: Memory  # A line for each feature.
    table: HeadMatrix
    length: Ssa
    offset: Ssa
    scores: Memory  # A line for each distance between the block's keys and the queries.


@dataclass(frozen=True)
class QueryTile:
    """Emits the attention of `count` queries from `top` on. Each buffer is made of lines with one lane per query."""

    kernel: Kernel
    tile: RegisterTile
    top: Ssa
    count: Ssa
    queries: Memory  # A line for each key feature.
    sums: Memory  # A line for each value feature.
    span_sums: Memory | None  # The sums of one span of a long row. They lie in the same buffer as `sums`.
    scores: Memory  # A line for each key of the block.
    function: ScoreFunction | None  # Without one, the queries are scaled so that the scores are powers of 2.
    relative: RelativeBuffers | None
    operand_type: str
    following: Sequence[HeadMatrix]  # The next head's operands and result, which are prefetched.

    def line(self, buffer: Memory, number: Size) -> list[Memory]:
        start = buffer + number * self.tile.width
        return [start + offset for offset in range(0, self.tile.width, self.tile.lanes)]

    @property
    def dot(self) -> DotProduct | None:
        """The dot product for factors that are words of two numbers, or None for floats."""
        return None

    def result_features(self, values: HeadMatrix) -> int:
        return values.features * (2 if self.dot else 1)

    def query(self, lane: Size) -> Ssa:
        """Return the query in a lane. Spare lanes repeat the last query."""
        return self.top + (self.count - 1).min(lane)

    @memoized
    def load_queries(self, queries: HeadMatrix, lines: Memory, scale: float) -> None:
        kernel = self.kernel
        lanes = self.tile.lanes
        width = self.tile.width
        whole = queries.features // lanes * lanes if queries.feature_stride == 1 else 0
        with kernel.loop(0, width, lanes) as lane, kernel.loop(0, whole, lanes) as feature:
            square = [as_float(queries.at(self.query(lane + step), feature).vector()) * scale for step in range(lanes)]
            for step, each in enumerate(kernel.transposed(square)):
                (lines + (feature + step) * width + lane).set_vector(each)
        with kernel.loop(0, width) as lane, kernel.loop(whole, queries.features) as feature:
            element = as_float(queries.at(self.query(lane), feature).scalar())
            (lines + feature * width + lane).set_scalar(element * scale)

    @memoized
    def store(self, out: HeadMatrix) -> None:
        kernel = self.kernel
        lanes = self.tile.lanes
        width = self.tile.width
        whole = out.features // lanes * lanes
        with kernel.loop(0, self.count, lanes) as lane, kernel.loop(0, whole, lanes) as feature:
            square = [(self.sums + (feature + step) * width + lane).vector() for step in range(lanes)]
            # Backwards, so that the last query overwrites the spare lanes.
            for step, each in reversed([*enumerate(kernel.transposed(square))]):
                out.at(self.query(lane + step), feature).set_vector(rounded(each, out.memory.dtype))
        with kernel.loop(0, self.count) as lane, kernel.loop(whole, out.features) as feature:
            total = (self.sums + feature * width + lane).scalar()
            out.at(self.top + lane, feature).set_scalar(rounded(total, out.memory.dtype))

    def power(self, score: Ssa, largest: Ssa) -> Ssa:
        """Return the weight of a score, relative to the largest.

        A score function's result is turned to base 2 only after the subtraction, since a mask may be as low as a float
        can be.
        """
        degree = 6 if self.operand_type == "float32" else 4
        return exp2((score - largest) * (LOG2_E if self.function else 1), degree)

    def key_range(self, key_count: Ssa, bounds: Mapping[str, ByPosition]) -> tuple[Ssa, Ssa]:
        """Return the start and the end of the keys that any of the queries sees."""

        def outermost(bound: ByPosition, further: Callable[[Ssa, Ssa], Ssa]) -> Ssa:
            def step(query: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
                return [further(so_far[0], bound.bound(query))]

            return self.kernel.fori_loop(self.top, self.top + self.count, 1, [bound.bound(self.top)], step)[0]

        first = self.kernel.index(0)
        end = key_count
        if "first_key" in bounds:
            # Blocks begin where they would without it, so that no result depends on the other queries.
            first = outermost(bounds["first_key"], Ssa.min) // BLOCK_KEYS * BLOCK_KEYS
        if "end_key" in bounds:
            end = outermost(bounds["end_key"], Ssa.max).min(key_count)
        return first, end

    @memoized
    def attend(self, keys: HeadMatrix, values: HeadMatrix, key_count: Ssa, bounds: Mapping[str, ByPosition]) -> None:
        """Leave the attention's result in `sums`."""
        kernel = self.kernel
        vectors = self.tile.vectors
        first_key, end_key = self.key_range(key_count, bounds)
        prefetch_stride = kernel.index(self.tile.width * self.tile.rows).ceildiv(end_key.max(1))
        largest = [kernel.splat(FIRST_MAXIMUM)] * vectors
        if self.span_sums:
            state = self.sum_spans(self.span_sums, keys, values, first_key, end_key, largest, prefetch_stride)
        else:
            state = self.sum_keys(keys, values, first_key, end_key, largest, prefetch_stride)
        factors = [key_count.compare("gt", 0).select(kernel.splat(1) / total, 0) for total in state[vectors:]]
        with kernel.loop(0, self.result_features(values)) as feature:
            for place, factor in zip(self.line(self.sums, feature), factors, strict=True):
                place.set_vector(place.vector() * factor)

    def sum_keys(
        self,
        keys: HeadMatrix,
        values: HeadMatrix,
        first_key: Ssa,
        end_key: Ssa,
        largest: Sequence[Ssa],
        prefetch_stride: Ssa,
    ) -> list[Ssa]:
        """Fill `sums` for these keys. Returns the largest scores so far, and then the totals of these keys' weights."""
        kernel = self.kernel
        vectors = self.tile.vectors
        with kernel.loop(0, self.result_features(values)) as feature:
            for place in self.line(self.sums, feature):
                place.set_vector(kernel.splat(0))

        def block(first: Ssa, carried: Sequence[Ssa]) -> list[Ssa]:
            count = (end_key - first).min(BLOCK_KEYS)
            return self.add_block(keys, values, first, count, carried[:vectors], carried[vectors:], prefetch_stride)

        return kernel.fori_loop(first_key, end_key, BLOCK_KEYS, [*largest, *[kernel.splat(0)] * vectors], block)

    def add_block(
        self,
        keys: HeadMatrix,
        values: HeadMatrix,
        first: Ssa,
        count: Ssa,
        largest: Sequence[Ssa],
        totals: Sequence[Ssa],
        prefetch_stride: Ssa,
    ) -> list[Ssa]:
        """Add a block of keys to `sums`. Returns the new `largest`, and then the new `totals`."""
        new_largest = self.score(keys, values, first, count, largest, prefetch_stride)
        decays = [*map(self.power, largest, new_largest)]
        block = replace(values, memory=values.at(first, 0))
        return [
            *new_largest,
            *self.add_weighted(block, count, new_largest, decays, [*map(Ssa.__mul__, totals, decays)]),
        ]

    def add_weighted(
        self, values: HeadMatrix, count: Ssa, largest: Sequence[Ssa], decays: Sequence[Ssa], totals: Sequence[Ssa]
    ) -> list[Ssa]:
        """Weigh a block's values by its `scores`, and add them to the decayed `sums`. Returns the new `totals`."""
        totals = self.exponentiate(count, largest, totals)
        self.add_values(values, count, decays)
        return totals

    def sum_spans(
        self,
        span_sums: Memory,
        keys: HeadMatrix,
        values: HeadMatrix,
        first_key: Ssa,
        end_key: Ssa,
        largest: Sequence[Ssa],
        prefetch_stride: Ssa,
    ) -> list[Ssa]:
        """Do as `sum_keys` does, but sum each span of keys on its own, which limits a long row's rounding error.

        The first span goes straight to `sums`, so a short row costs no more.
        """
        kernel = self.kernel
        vectors = self.tile.vectors
        first_span = first_key // KEY_SPAN * KEY_SPAN

        def add_span(start: Ssa, state: Sequence[Ssa]) -> list[Ssa]:
            is_later = start.compare("gt", first_span)
            offset = is_later.select(kernel.index(span_sums.offset), kernel.index(self.sums.offset))
            own = replace(self, sums=replace(self.sums, offset=offset))
            span = start.max(first_key), (start + KEY_SPAN).min(end_key)
            new_state = own.sum_keys(keys, values, *span, state[:vectors], prefetch_stride)
            decays = [*map(self.power, state[:vectors], new_state[:vectors])]
            with kernel.when(is_later), kernel.loop(0, self.result_features(values)) as feature:
                lines = self.line(self.sums, feature), self.line(span_sums, feature)
                for place, addend, decay in zip(*lines, decays, strict=True):
                    place.set_vector(place.vector().fma(decay, addend.vector()))
            return [*new_state[:vectors], *map(Ssa.fma, state[vectors:], decays, new_state[vectors:])]

        initial = [*largest, *[kernel.splat(0)] * vectors]
        return kernel.fori_loop(first_span, end_key.max(first_span + 1), KEY_SPAN, initial, add_span)

    def prefetch(self, key: Ssa, prefetch_stride: Ssa) -> None:
        """Prefetch `prefetch_stride` more of this tile's tokens in the next head, once for each tile of keys."""
        start = key // self.tile.rows * prefetch_stride
        with self.kernel.loop(start, (start + prefetch_stride).min(self.count)) as lane:
            for each in (each for each in self.following if each.feature_stride == 1):
                each.at(self.top + lane, 0).prefetch(min(each.features, MOST_PREFETCHED))

    def prefetch_tile(self, matrix: HeadMatrix, top: Ssa) -> None:
        """Prefetch the tokens of a tile.

        A long row's tokens lie so far apart that they crowd each other out of the cache.
        """
        for row in range(self.tile.rows if matrix.feature_stride == 1 else 0):
            matrix.at(top + row, 0).prefetch(min(matrix.features, MOST_PREFETCHED))

    def score(
        self, keys: HeadMatrix, values: HeadMatrix, first: Ssa, count: Ssa, largest: Sequence[Ssa], prefetch_stride: Ssa
    ) -> list[Ssa]:
        """Fill `scores` for a block of keys, and return each query's largest score so far."""

        def tokens(top: Ssa) -> list[Ssa]:
            self.prefetch(first + top, prefetch_stride)
            self.prefetch_tile(values, first + top)
            self.prefetch_tile(keys, first + top + _KEYS_AHEAD)
            return [first + (top + row).min(count - 1) for row in range(self.tile.rows)]

        best = self.products(self.queries, keys, tokens, count, self.scores, largest)
        if not self.function:
            return best
        width = self.tile.width
        lanes = self.tile.lanes
        starts = range(0, width, lanes)
        functions = [self.function.for_queries([*map(self.query, range(start, start + lanes))]) for start in starts]
        if self.relative:
            self.fill_relative(self.relative, first, count, largest)

        def relative_terms(key: Ssa, start: int) -> list[Ssa]:
            if not self.relative:
                return []
            return [(self.relative.scores + (key + (width - lanes - start)) * width + start).vector()]

        def one_key(key: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            scores = []
            for start, place, function in zip(starts, self.line(self.scores, key), functions, strict=True):
                scores.append(function(place.vector(), first + key, relative_terms(key, start)))
                place.set_vector(scores[-1])
            return [*map(larger, scores, so_far)]

        return self.kernel.fori_loop(0, count, 1, largest, one_key)

    def products(
        self,
        queries: Memory,
        keys: HeadMatrix,
        tokens_from: Callable[[Ssa], Sequence[Ssa]],
        count: Ssa,
        lines: Memory,
        largest: Sequence[Ssa],
    ) -> list[Ssa]:
        """Multiply the queries by `count` keys, fill a line for each, and return the updated `largest`.

        `tokens_from` gives the tokens of a register tile. The last tile may fill lines beyond `count`.
        """
        kernel = self.kernel
        tile = self.tile

        unroll = tile.unroll_factor(keys.features)

        def tile_of_keys(top: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            tokens = tokens_from(top)

            def step(feature: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
                for own in range(unroll):
                    scalars = [keys.at(each, feature) + own * keys.feature_stride for each in tokens]
                    line = queries + feature * tile.width + own * tile.width
                    totals = outer_product(tile, scalars, line, totals, self.dot)
                return list(totals)

            best = list(so_far)
            totals = kernel.fori_loop(0, keys.features, unroll, [self.zero] * (tile.rows * tile.vectors), step)
            for position, score in enumerate(self.scaled(totals, keys, tokens)):
                (lines + top * tile.width + position * tile.lanes).set_vector(score)
                best[position % tile.vectors] = larger(score, best[position % tile.vectors])
            return best

        return kernel.fori_loop(0, count, tile.rows, largest, tile_of_keys)

    @property
    def zero(self) -> Ssa:
        """What a sum of products begins with."""
        return self.kernel.splat(0)

    def scaled(self, products: Sequence[Ssa], keys: HeadMatrix, tokens: Sequence[Ssa]) -> Sequence[Ssa]:
        """The scores of a tile, from its sums of products."""
        return products

    def fill_relative(self, relative: RelativeBuffers, first: Ssa, count: Ssa, largest: Sequence[Ssa]) -> None:
        """Compute a block's scores by relative position.

        The products with the table have a line for each distance, so a key's terms lie on a diagonal. One pass for each
        bit of the lane's number shifts the lanes, until one vector holds them.
        """
        kernel = self.kernel
        width = self.tile.width
        lanes = self.tile.lanes
        nearest = relative.offset + first - self.top - (width - 1)
        spread = count + (width - 1)

        def tokens(top: Ssa) -> list[Ssa]:
            return [(nearest + top + row).min(relative.length - 1).max(0) for row in range(self.tile.rows)]

        with kernel.when(relative.length.compare("eq", 0)), kernel.loop(0, spread * width, lanes) as at:
            (relative.scores + at).set_vector(kernel.splat(0))
        with kernel.when(relative.length.compare("gt", 0)):
            self.products(relative.queries, relative.table, tokens, spread, relative.scores, largest)
            for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
                bits = listed("true" if lane & shift else "false" for lane in range(lanes))
                stays = kernel.value(f"arith.constant dense<[{bits}]> : {vector(lanes, I1)}", vector(lanes, I1))
                with kernel.loop(0, (spread - shift) * width, lanes) as at:
                    place = relative.scores + at
                    place.set_vector(stays.select(place.vector(), (place + shift * width).vector()))

    def exponentiate(self, count: Ssa, largest: Sequence[Ssa], totals: Sequence[Ssa]) -> list[Ssa]:
        """Turn `scores` into weights, and add them to `totals`."""

        def step(key: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            places = self.line(self.scores, key)
            weights = [self.power(place.vector(), shift) for place, shift in zip(places, largest, strict=True)]
            for place, weight in zip(places, weights, strict=True):
                place.set_vector(rounded_fraction(weight, self.operand_type))
            return [*map(Ssa.__add__, so_far, weights)]

        return self.kernel.fori_loop(0, count, 1, totals, step)

    def add_values(self, values: HeadMatrix, count: Ssa, decays: Sequence[Ssa]) -> None:
        """`sums = sums * decays + weights @ values`, for a block of keys."""

        def add(places: Sequence[Memory], features: Sequence[Size]) -> None:
            decayed = [place.vector() * decay for place, decay in zip(places, cycle(decays))]
            for place, total in zip(places, self.weighted(values, count, features, decayed), strict=True):
                place.set_vector(total)

        self.for_feature_tiles(values.features, add)

    def for_feature_tiles(self, count: int, write: Callable[[Sequence[Memory], Sequence[Size]], None]) -> None:
        """Call `write` with each tile's places in `sums`, and its features."""

        def one_tile(features: Sequence[Size]) -> None:
            write([place for feature in features for place in self.line(self.sums, feature)], features)

        whole = count - count % self.tile.rows
        with self.kernel.loop(0, whole, self.tile.rows) as feature:
            one_tile([feature + row for row in range(self.tile.rows)])
        if whole < count:
            one_tile(range(whole, count))

    def weighted(self, values: HeadMatrix, count: Ssa, features: Sequence[Size], initial: Sequence[Ssa]) -> list[Ssa]:
        """`initial + weights @ values`, for a tile of features."""

        def step(key: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
            scalars = [values.at(key, feature) for feature in features]
            return outer_product(self.tile, scalars, self.scores + key * self.tile.width, totals, self.dot)

        return self.kernel.fori_loop(0, count, 2 if self.dot else 1, initial, step)
