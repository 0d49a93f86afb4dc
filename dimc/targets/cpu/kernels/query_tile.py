"""Attention for one tile of queries. The score matrix never reaches memory.

The queries lie across the vector lanes, so softmax needs no horizontal reduction, and keys and values are read as
scalars where they are, whatever their strides. Keys pass in blocks under a running maximum, so a row may be of any
length. Terms are added to a block's scores while those are on the stack.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dimc.targets.code import Size, Ssa, listed
from dimc.targets.cpu.kernels.functions import exp2
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear import outer_product
from dimc.targets.cpu.machine import Tile
from dimc.targets.mlir_types import I1, vector

BLOCK_KEYS = 64
LOG2_E = math.log2(math.e)
_MOST_PREFETCHED = 128  # Of a token's features. The processor follows a longer run by itself.


@dataclass(frozen=True)
class Matrix:
    """One head's part of one row of q, k, v or the result: tokens by features."""

    memory: Memory
    token_stride: Size
    feature_stride: Size
    features: int

    def at(self, token: Size, feature: Size) -> Memory:
        return self.memory + token * self.token_stride + feature * self.feature_stride


@dataclass(frozen=True)
class Relative:
    queries: Memory  # A line for each feature.
    table: Matrix
    length: Ssa
    offset: Ssa
    scores: Memory  # A line for each distance between the block's keys and the queries.


@dataclass(frozen=True)
class QueryTile:
    """Works on `count` queries from `top` on. Each buffer is made of lines with one lane per query."""

    kernel: Kernel
    tile: Tile
    top: Ssa
    count: Ssa
    queries: Memory  # A line for each key feature.
    sums: Memory  # A line for each value feature.
    scores: Memory  # A line for each key of the block.
    is_causal: bool
    bias: Matrix | None  # Queries by keys.
    relative: Relative | None
    following: Sequence[Matrix]  # The next head's.

    def line(self, buffer: Memory, number: Size) -> list[Memory]:
        start = buffer + number * self.tile.width
        return [start + offset for offset in range(0, self.tile.width, self.tile.lanes)]

    def query(self, lane: Size) -> Ssa:
        """Spare lanes repeat the last query."""
        return self.top + (self.count - 1).min(lane)

    def load_queries(self, queries: Matrix, lines: Memory, scale: float) -> None:
        kernel, lanes, width = self.kernel, self.tile.lanes, self.tile.width
        whole = queries.features // lanes * lanes if queries.feature_stride == 1 else 0
        with kernel.loop(0, width, lanes) as lane, kernel.loop(0, whole, lanes) as feature:
            square = [queries.at(self.query(lane + step), feature).vector() * scale for step in range(lanes)]
            for step, each in enumerate(kernel.transposed(square)):
                (lines + (feature + step) * width + lane).set_vector(each)
        with kernel.loop(0, width) as lane, kernel.loop(whole, queries.features) as feature:
            (lines + feature * width + lane).set_scalar(queries.at(self.query(lane), feature).scalar() * scale)

    def store(self, out: Matrix) -> None:
        kernel, lanes, width = self.kernel, self.tile.lanes, self.tile.width
        whole = out.features // lanes * lanes
        with kernel.loop(0, self.count, lanes) as lane, kernel.loop(0, whole, lanes) as feature:
            square = [(self.sums + (feature + step) * width + lane).vector() for step in range(lanes)]
            # Backwards, so that the last query overwrites the spare lanes.
            for step, each in reversed([*enumerate(kernel.transposed(square))]):
                out.at(self.query(lane + step), feature).set_vector(each)
        with kernel.loop(0, self.count) as lane, kernel.loop(whole, out.features) as feature:
            out.at(self.top + lane, feature).set_scalar((self.sums + feature * width + lane).scalar())

    def attend(self, keys: Matrix, values: Matrix, key_count: Ssa) -> None:
        """Leave the attention's result in `sums`."""
        kernel, vectors = self.kernel, self.tile.vectors
        with kernel.loop(0, values.features) as feature:
            for place in self.line(self.sums, feature):
                place.set_vector(kernel.splat(0))

        pace = kernel.index(self.tile.width * self.tile.rows).ceildiv(key_count.max(1))

        def block(first: Ssa, carried: Sequence[Ssa]) -> list[Ssa]:
            count, largest, totals = (key_count - first).min(BLOCK_KEYS), carried[:vectors], carried[vectors:]
            new_largest = self.score(keys, first, count, largest, pace)
            decays = [exp2(old - new) for old, new in zip(largest, new_largest, strict=True)]
            totals = self.exponentiate(count, new_largest, [*map(Ssa.__mul__, totals, decays)])
            whole = values.features - values.features % self.tile.rows
            with kernel.loop(0, whole, self.tile.rows) as feature:
                self.add_values(values, first, count, [feature + row for row in range(self.tile.rows)], decays)
            if whole < values.features:
                self.add_values(values, first, count, range(whole, values.features), decays)
            return [*new_largest, *totals]

        # The maximum starts finite, so that a block of scores that are all -inf weighs 0 rather than NaN.
        start = [kernel.splat(float(np.finfo(np.float32).min))] * vectors + [kernel.splat(0)] * vectors
        totals = kernel.fold(0, key_count, BLOCK_KEYS, start, block)[vectors:]
        factors = [key_count.compare("gt", 0).select(kernel.splat(1) / total, 0) for total in totals]
        with kernel.loop(0, values.features) as feature:
            for place, factor in zip(self.line(self.sums, feature), factors, strict=True):
                place.set_vector(place.vector() * factor)

    def prefetch(self, key: Ssa, pace: Ssa) -> None:
        """With each tile of keys, ask for `pace` more of this tile's tokens in the next head."""
        start = key // self.tile.rows * pace
        with self.kernel.loop(start, (start + pace).min(self.count)) as lane:
            for each in (each for each in self.following if each.feature_stride == 1):
                each.at(self.top + lane, 0).prefetch(min(each.features, _MOST_PREFETCHED))

    def score(self, keys: Matrix, first: Ssa, count: Ssa, largest: Sequence[Ssa], pace: Ssa) -> list[Ssa]:
        """Fill `scores` for a block of keys, and return each query's largest score so far."""

        def tokens(top: Ssa) -> list[Ssa]:
            self.prefetch(first + top, pace)
            return [first + (top + row).min(count - 1) for row in range(self.tile.rows)]

        best = self.products(self.queries, keys, tokens, count, self.scores, largest)
        if not (self.is_causal or self.bias or self.relative):
            return best
        kernel, width = self.kernel, self.tile.width
        if self.relative:
            self.add_relative(self.relative, first, count, largest)
        if self.bias:
            with kernel.loop(0, width) as lane, kernel.loop(0, count) as key:
                place = self.scores + key * width + lane
                place.set_scalar(place.scalar() + self.bias.at(self.query(lane), first + key).scalar() * LOG2_E)

        def one_key(key: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            places = self.line(self.scores, key)
            for start, place in zip(range(0, width, self.tile.lanes), places, strict=True) if self.is_causal else ():
                is_hidden = kernel.first_lanes(first + key - self.top - start)
                place.set_vector(is_hidden.select(kernel.splat(-math.inf), place.vector()))
            return [*map(_larger, (place.vector() for place in places), so_far)]

        return kernel.fold(0, count, 1, largest, one_key)

    def products(
        self,
        queries: Memory,
        keys: Matrix,
        tokens_from: Callable[[Ssa], Sequence[Ssa]],
        count: Ssa,
        lines: Memory,
        largest: Sequence[Ssa],
    ) -> list[Ssa]:
        """Fill `count` lines, or up to a tile more, with the products of the queries and a token of `keys` each."""
        kernel, tile = self.kernel, self.tile

        def tile_of_keys(top: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            tokens = tokens_from(top)

            def step(feature: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
                scalars = [keys.at(each, feature) for each in tokens]
                return outer_product(tile, scalars, queries + feature * tile.width, totals)

            best = list(so_far)
            scores = kernel.fold(0, keys.features, 1, [kernel.splat(0)] * (tile.rows * tile.vectors), step)
            for position, score in enumerate(scores):
                (lines + top * tile.width + position * tile.lanes).set_vector(score)
                best[position % tile.vectors] = _larger(score, best[position % tile.vectors])
            return best

        return kernel.fold(0, count, tile.rows, largest, tile_of_keys)

    def add_relative(self, relative: Relative, first: Ssa, count: Ssa, largest: Sequence[Ssa]) -> None:
        """A key's term for lane `n` lies in the line `n` before that for lane 0. Each bit of `n` is one pass."""
        kernel, width, lanes = self.kernel, self.tile.width, self.tile.lanes
        nearest, spread = relative.offset + first - self.top - (width - 1), count + (width - 1)

        def tokens(top: Ssa) -> list[Ssa]:
            return [(nearest + top + row).min(relative.length - 1).max(0) for row in range(self.tile.rows)]

        with kernel.when(relative.length.compare("gt", 0)):
            self.products(relative.queries, relative.table, tokens, spread, relative.scores, largest)
            for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
                bits = listed("true" if lane & shift else "false" for lane in range(lanes))
                stays = kernel.value(f"arith.constant dense<[{bits}]> : {vector(lanes, I1)}", vector(lanes, I1))
                with kernel.loop(0, (spread - shift) * width, lanes) as at:
                    place = relative.scores + at
                    place.set_vector(stays.select(place.vector(), (place + shift * width).vector()))
            with kernel.loop(0, count) as key:
                for start, place in zip(range(0, width, lanes), self.line(self.scores, key), strict=True):
                    term = relative.scores + (key + (width - lanes - start)) * width + start
                    place.set_vector(place.vector() + term.vector())

    def exponentiate(self, count: Ssa, largest: Sequence[Ssa], totals: Sequence[Ssa]) -> list[Ssa]:
        """Turn `scores` into weights, and add them to `totals`."""

        def step(key: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            places = self.line(self.scores, key)
            weights = [exp2(place.vector() - shift) for place, shift in zip(places, largest, strict=True)]
            for place, weight in zip(places, weights, strict=True):
                place.set_vector(weight)
            return [*map(Ssa.__add__, so_far, weights)]

        return self.kernel.fold(0, count, 1, totals, step)

    def add_values(
        self, values: Matrix, first: Ssa, count: Ssa, features: Sequence[Size], decays: Sequence[Ssa]
    ) -> None:
        """`sums = sums * decays + weights @ values`, for a tile of features."""
        places = [place for feature in features for place in self.line(self.sums, feature)]
        decayed = [place.vector() * decays[position % len(decays)] for position, place in enumerate(places)]

        def step(key: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
            scalars = [values.at(first + key, feature) for feature in features]
            return outer_product(self.tile, scalars, self.scores + key * self.tile.width, totals)

        for place, total in zip(places, self.kernel.fold(0, count, 1, decayed, step), strict=True):
            place.set_vector(total)


def _larger(score: Ssa, best: Ssa) -> Ssa:
    return score.compare("gt", best).select(score, best)
