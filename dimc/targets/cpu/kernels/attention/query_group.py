"""Decode attention for a few queries that read the same keys, as grouped heads or the hypotheses of a beam do.

Features lie across the vector lanes, so keys and values stream from wherever they are, a cache included. Keys pass in
blocks through an online softmax. The queries share each load. Each has a block of scores on the stack, and sums its
weighted values in its place in the result.

for each block of keys:
    for each vector's worth of keys: multiply them by each query, sum across the lanes, and apply the score function
    turn the scores into weights
    for each few vectors of features, and each key: add its weighted value to each query's sums
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from dimc.ir import ops
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.softmax import FIRST_MAXIMUM, LOG2_E
from dimc.targets.cpu.kernels.attention.scores import ByPosition, ScoreFunction, larger
from dimc.targets.cpu.kernels.functions import exp2
from dimc.targets.cpu.kernels.kernel import MOST_PREFETCHED, Kernel, Memory
from dimc.targets.cpu.machine import RegisterTile
from dimc.targets.iree.kernels.memo import memoized

BLOCK_KEYS = 256
SPAN_KEYS = 64 * BLOCK_KEYS  # Each span is summed on its own.
_KEYS_AHEAD = 12

# Where a vector of features begins, and its mask if it is not whole.
_Piece = tuple[int, Ssa | None]


@dataclass(frozen=True)
class KeyRows:
    """The keys or the values that a group of queries reads, each with contiguous features.

    With the indirection table `frames`, a key's place moves on by its entry times `frame_stride`.
    """

    start: ByPosition
    features: int
    frames: ByPosition | None
    frame_stride: Size

    def at(self, key: Size) -> Memory:
        place = self.start.memory + key * self.start.key_stride
        if not self.frames:
            return place
        return place + (self.frames.memory + key * self.frames.key_stride).scalar().to_index() * self.frame_stride

    def ahead_of(self, key: Ssa, end_key: Ssa) -> Memory:
        """Return the later key to prefetch. The processor cannot foresee keys that lie apart or behind a table."""
        return self.at((key + _KEYS_AHEAD).min(end_key - 1))


@dataclass(frozen=True)
class Query:
    """The places of one query of a group."""

    features: Memory
    out: Memory
    scores: Memory  # Of a block.
    earlier: Memory | None  # The sums of earlier spans of keys, if there may be very many.


@dataclass(frozen=True)
class QueryGroup:
    """Queries that read the same keys.

    The tile has a row for each query. Its vectors are of different keys for the scores, and then of one value.
    """

    kernel: Kernel
    op: ops.DecodeAttention
    tile: RegisterTile
    function: ScoreFunction
    queries: Sequence[Query]
    keys: KeyRows
    values: KeyRows

    def pieces(self) -> list[_Piece]:
        """Cut a value's features into vectors, and return the start and any mask of each."""
        features = self.values.features
        return [
            (at, self.kernel.first_lanes(features - at) if features - at < self.tile.lanes else None)
            for at in range(0, features, self.tile.lanes)
        ]

    def splats(self, value: float, for_each: int = 1) -> list[Ssa]:
        return [self.kernel.splat(value)] * (self.tile.rows * for_each)

    @memoized
    def attend(self, first_key: Size, end_key: Ssa, has_keys: Ssa) -> None:
        kernel = self.kernel
        sum_all = self.sum_spans if self.queries[0].earlier else self.sum_keys
        state = sum_all(kernel.index(first_key), end_key, self.splats(FIRST_MAXIMUM))
        for query, totals in zip(self.queries, state[self.tile.rows :], strict=True):
            factor = has_keys.select(kernel.constant(1, F32) / kernel.across_lanes("add", totals), 0)
            for at, mask in self.pieces():
                (query.out + at).set_vector((query.out + at).vector(mask) * factor, mask)

    def sum_spans(self, first_key: Ssa, end_key: Ssa, largest: Sequence[Ssa]) -> list[Ssa]:
        """Do as `sum_keys` does, but sum each span of keys on its own, which limits a long row's rounding error."""
        kernel = self.kernel
        count = self.tile.rows

        def add_span(start: Ssa, state: Sequence[Ssa]) -> list[Ssa]:
            new_state = self.sum_keys(start, (start + SPAN_KEYS).min(end_key), state[:count])
            decays = [*map(_power, state[:count], new_state[:count])]
            with (
                kernel.when((end_key - first_key).compare("gt", SPAN_KEYS)),
                kernel.loop(0, self.values.features, self.tile.lanes) as at,
            ):
                mask = kernel.first_lanes(kernel.index(self.values.features) - at)
                for query, decay in zip(self.queries, decays, strict=True):
                    assert query.earlier
                    so_far = start.compare("gt", first_key).select((query.earlier + at).vector(), 0)
                    sums = so_far.fma(decay, (query.out + at).vector(mask))
                    (query.earlier + at).set_vector(sums)
                    (query.out + at).set_vector(sums, mask)
            return [*new_state[:count], *map(Ssa.fma, state[count:], decays, new_state[count:])]

        return kernel.fori_loop(first_key, end_key.max(first_key + 1), SPAN_KEYS, [*largest, *self.splats(0)], add_span)

    def sum_keys(self, first_key: Ssa, end_key: Ssa, largest: Sequence[Ssa]) -> list[Ssa]:
        """Fill `out` for these keys. Returns the largest scores so far, and then the totals of these keys' weights."""
        kernel = self.kernel
        count = self.tile.rows
        pieces = self.pieces()
        for query in self.queries:
            for at, mask in pieces:
                (query.out + at).set_vector(kernel.splat(0), mask)

        def block(first: Ssa, state: Sequence[Ssa]) -> list[Ssa]:
            size = (end_key - first).min(BLOCK_KEYS)
            new_largest = self.score(first, size, end_key, state[:count])
            decays = [*map(_power, state[:count], new_largest)]
            totals = self.exponentiate(size, new_largest)
            for start in range(0, len(pieces), self.tile.vectors):
                self.add_values(first, size, end_key, pieces[start : start + self.tile.vectors], decays)
            return [*new_largest, *map(Ssa.fma, state[count:], decays, totals)]

        return kernel.fori_loop(first_key, end_key, BLOCK_KEYS, [*largest, *self.splats(0)], block)

    def score(self, first: Ssa, size: Ssa, end_key: Ssa, largest: Sequence[Ssa]) -> list[Ssa]:
        """Fill `scores` for a block of keys, and return each query's largest so far in every lane."""
        kernel = self.kernel
        lanes = self.tile.lanes

        def vector_of_keys(at: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            keys = [first + (at + lane).min(size - 1) for lane in range(lanes)]  # Spare lanes repeat the last.
            with kernel.loop(first + at, first + at + lanes) as key:
                self.keys.ahead_of(key, end_key).prefetch(min(self.keys.features, MOST_PREFETCHED))
            starts = range(0, lanes, self.tile.vectors)
            products = [each for start in starts for each in self.products(keys[start : start + self.tile.vectors])]
            best = []
            for number, query in enumerate(self.queries):
                sums = kernel.horizontal_sums(products[number :: self.tile.rows])
                scores = self.function.for_keys(sums * self.op.scale, number, keys)
                (query.scores + at).set_vector(scores)
                best.append(larger(scores, so_far[number]))
            return best

        by_lane = kernel.fori_loop(0, size, lanes, largest, vector_of_keys)
        return [kernel.across_lanes("maximumf", each).spread(each.type) for each in by_lane]

    def products(self, keys: Sequence[Ssa]) -> list[Ssa]:
        """Return, for each key and in that for each query, a vector whose lanes sum to their product."""
        kernel = self.kernel
        rows = [*map(self.keys.at, keys)]
        whole = self.keys.features // self.tile.lanes * self.tile.lanes

        def step(at: Size, totals: Sequence[Ssa], mask: Ssa | None = None) -> list[Ssa]:
            of_queries = [(query.features + at).vector(mask) for query in self.queries]
            return _outer_product([(row + at).vector(mask) for row in rows], of_queries, totals)

        totals = kernel.fori_loop(0, whole, self.tile.lanes, self.splats(0, len(keys)), step)
        if whole < self.keys.features:
            return step(whole, totals, kernel.first_lanes(self.keys.features - whole))
        return totals

    def exponentiate(self, size: Ssa, largest: Sequence[Ssa]) -> list[Ssa]:
        """Turn `scores` into weights, and return each query's sums of them by lane."""

        def add_weights(at: Ssa, query: Query, shift: Ssa, total: Ssa) -> Ssa:
            weights = self.kernel.first_lanes(size - at).select(_power((query.scores + at).vector(), shift), 0)
            (query.scores + at).set_vector(rounded(weights, self.op.operand_type))
            return total + weights

        def step(at: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
            return [*map(partial(add_weights, at), self.queries, largest, totals)]

        return self.kernel.fori_loop(0, size, self.tile.lanes, self.splats(0), step)

    def add_values(self, first: Ssa, size: Ssa, end_key: Ssa, pieces: Sequence[_Piece], decays: Sequence[Ssa]) -> None:
        def step(number: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
            row = self.values.at(first + number)
            (self.values.ahead_of(first + number, end_key) + pieces[0][0]).prefetch(len(pieces) * self.tile.lanes)
            weights = [(query.scores + number).scalar() for query in self.queries]
            return _outer_product([(row + at).vector(mask) for at, mask in pieces], weights, totals)

        sums = iter(self.kernel.fori_loop(0, size, 1, self.splats(0, len(pieces)), step))
        for at, mask in pieces:
            for query, decay in zip(self.queries, decays, strict=True):
                (query.out + at).set_vector((query.out + at).vector(mask).fma(decay, next(sums)), mask)


def _outer_product(vectors: Sequence[Ssa], factors: Sequence[Ssa], totals: Sequence[Ssa]) -> list[Ssa]:
    """`totals` with the product of each vector and each factor added, in row-major order."""
    so_far = iter(totals)
    return [vector.fma(factor, next(so_far)) for vector in vectors for factor in factors]


def _power(score: Ssa, largest: Ssa) -> Ssa:
    return exp2((score - largest) * LOG2_E)
