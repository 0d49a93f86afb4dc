"""Attention of a block of queries to the pages of one stream. The queries are tokens times the heads of a group.

Keys lie across the vector lanes, so a lone query wastes none of them. Each block of keys is copied to the stack and
multiplied by all queries, and then its values are. Blocks begin at fixed positions of the stream, and a query's sums
take the same steps in every tile. So its bits depend on no other query.

for each block of the stream's keys:
    copy the keys to the stack as [feature, key], and multiply each tile of queries by them
    for each query: apply the score function, and update the online softmax
    copy the values to the stack as [key, feature], and add each tile of weights times those to its sums
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from dimc.format.caches import PAGE_SIZE
from dimc.ir import ops
from dimc.ir.graph import Block
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.regions import apply_region
from dimc.targets.common.softmax import FIRST_MAXIMUM, LOG2_E
from dimc.targets.cpu.dot_products import DotProduct
from dimc.targets.cpu.kernels.amx import instructions
from dimc.targets.cpu.kernels.amx.instructions import SIDE, STEP_WORDS, in_steps
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.paired_tile import pair_weights
from dimc.targets.cpu.kernels.attention.scores import ByPosition, larger
from dimc.targets.cpu.kernels.functions import FUNCTIONS, exp2
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.k_blocks import outer_product
from dimc.targets.cpu.machine import STACK_BYTES, Machine, RegisterTile
from dimc.targets.iree.kernels.memo import memoized

_TALL_TILE = 6
_AMX_QUERIES = 4 * SIDE
_MOST_PACKED_WORDS = 4096  # A block of keys stays in the first-level cache.


@dataclass(frozen=True)
class BlockBuffers:
    """The stack buffers for attending to one block of keys.

    `timesteps` says where in the pools the keys of this block and the next lie. The buffers from `queries` on have a
    line for each query.
    """

    timesteps: Memory
    tile: Memory | None  # The sums of AMX.
    packed: Memory  # A line for each feature of the keys, and later one for each value.
    queries: Memory
    scores: Memory
    sums: Memory
    largest: Memory
    totals: Memory
    decays: Memory


@dataclass(frozen=True)
class Blocking:
    """How many queries and keys a block has, and how its features are padded and packed.

    With `pairs` or on AMX, a word holds two bfloat16s, from the same lane of two neighbouring vectors.
    """

    queries: int
    keys: int
    key_width: int
    value_width: int
    short_tile: int  # For the queries that fill no tall one, as when a row decodes.
    operand_type: str
    pairs: DotProduct | None
    is_on_amx: bool = False

    @classmethod
    def of(cls, machine: Machine, op: ops.PagedAttention, group: int) -> Blocking:
        if machine.takes_amx(op):
            key_width, value_width = (in_steps(dim.size) for dim in (op.key_dim, op.value_dim))
            return cls(_AMX_QUERIES, 64, key_width, value_width, 1, op.operand_type, None, is_on_amx=True)
        step = 2 * machine.lanes
        widths = [-(-dim.size // step) * step for dim in (op.key_dim, op.value_dim)]
        pairs = machine.dot_product(16) if op.operand_type == "bfloat16" else None
        keys = 64 if 64 * max(widths) <= _MOST_PACKED_WORDS * (2 if pairs else 1) else 32
        short_tile = group if group < _TALL_TILE else _TALL_TILE // 2
        empty = cls(0, keys, widths[0], widths[1], short_tile, op.operand_type, pairs)
        budget = (STACK_BYTES // 4 - 2 * keys - empty.packed_words) // sum(empty.lines(machine.lanes)) - short_tile
        return replace(empty, queries=budget // _TALL_TILE * _TALL_TILE)

    @property
    def per_word(self) -> int:
        return 2 if self.pairs or self.is_on_amx else 1

    @property
    def packed_words(self) -> int:
        return self.keys * max(self.key_width, self.value_width) // self.per_word

    def lines(self, lanes: int) -> list[int]:
        """Return the line sizes of the buffers that have a line for each query."""
        return [self.key_width // self.per_word, self.keys, self.value_width, 1, lanes, 1]

    def buffers(self, kernel: Kernel) -> BlockBuffers:
        by_query = [kernel.stack(line * (self.queries + self.short_tile)) for line in self.lines(kernel.machine.lanes)]
        tile = kernel.stack(SIDE * SIDE) if self.is_on_amx else None
        return BlockBuffers(kernel.stack(2 * self.keys, "int32"), tile, kernel.stack(self.packed_words), *by_query)

    def words(self, vectors: Sequence[Ssa]) -> Sequence[Ssa]:
        return [*map(pair_weights, vectors[::2], vectors[1::2])] if self.per_word == 2 else vectors


@dataclass(frozen=True)
class ByQuery:
    """One row's part of a tensor, addressed by the number of a query.

    That number is in a mixed radix. `digits` has the size and the stride of each dim of the group's heads, from the
    lowest digit on, and what remains is the token.
    """

    memory: Memory
    digits: Sequence[tuple[int, Size]]
    token_stride: Size
    key_stride: Size

    def at(self, query: Ssa) -> ByPosition:
        memory = self.memory
        for radix, stride in self.digits:
            memory += query % radix * stride
            query //= radix
        return ByPosition(memory + query * self.token_stride, 0, self.key_stride)


@dataclass(frozen=True)
class PagedKeys:
    """One head of a stream's keys and values, in two pools that each have `timesteps` slots.

    `pages` is the block table, a ring of `columns` entries. The row has `count` keys, from the position `start` on.
    """

    keys: HeadMatrix
    values: HeadMatrix
    timesteps: Ssa
    pages: Memory
    columns: Ssa
    start: Ssa
    count: Ssa


@dataclass(frozen=True)
class PagedQueries:
    """Emits the attention of a block of `count` queries, from the row's query `top` on."""

    kernel: Kernel
    blocking: Blocking
    buffers: BlockBuffers
    top: Ssa
    count: Ssa
    stream: PagedKeys
    score: Block
    scale: float
    captured: Sequence[ByQuery]

    @property
    def lanes(self) -> int:
        return self.kernel.machine.lanes

    def query(self, line: Ssa) -> Ssa:
        """Return the query in a line of the buffers. A tile's spare lines repeat the last query."""
        return self.top + line.min(self.count - 1)

    @memoized
    def attend(self, queries: ByQuery, bounds: Mapping[str, ByQuery], out: ByQuery) -> None:
        """Take the block's queries through all their keys, and store the results."""
        kernel = self.kernel
        blocking = self.blocking
        buffers = self.buffers
        stream = self.stream
        tall = self.count // _TALL_TILE * _TALL_TILE
        lines = tall + (self.count - tall).ceildiv(blocking.short_tile) * blocking.short_tile
        first, end = self.key_range(bounds)
        with kernel.loop(0, lines) as line:
            self.begin(line, queries.at(self.query(line)).memory)
        with kernel.loop(
            (stream.start + first) // blocking.keys * blocking.keys, stream.start + end, blocking.keys
        ) as at:
            self.find_timesteps(at, stream.start + first, stream.start + end - 1)
            self.pack_keys()
            depth = blocking.key_width // 2 if blocking.per_word == 2 else stream.keys.features
            factors = HeadMatrix(buffers.queries, blocking.key_width // blocking.per_word, 1, depth)
            self.multiply(factors, blocking.keys, tall, self.set_scores)
            with kernel.loop(0, lines) as line:
                self.weigh(line, at - stream.start, first, end)
            self.pack_values()
            factors = HeadMatrix(buffers.scores, blocking.keys, 1, blocking.keys // blocking.per_word)
            self.multiply(factors, blocking.value_width, tall, self.add_sums)
        with kernel.loop(0, self.count) as line:
            self.store(line, out.at(self.top + line).memory)

    def key_range(self, bounds: Mapping[str, ByQuery]) -> tuple[Ssa, Ssa]:
        """Return the start and the end of the keys that any of the queries sees."""
        count = self.stream.count

        def widen(query: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            own = {name: each.at(query).bound(0) for name, each in bounds.items()}
            return [so_far[0].min(own.get("first_key", 0)), so_far[1].max(own.get("end_key", count))]

        first, end = self.kernel.fori_loop(self.top, self.top + self.count, 1, [count, self.kernel.index(0)], widen)
        return first, end.min(count).max(first)

    def features(self, memory: Memory, first: Size, count: int, size: int) -> list[Ssa]:
        """Load `count` vectors from the feature `first` on, with 0 for the features from `size` on."""
        starts = [first + number * self.lanes for number in range(count)]
        if size % (2 * self.lanes) == 0:
            return [(memory + at).vector() for at in starts]
        return [(memory + at).vector(self.kernel.first_lanes(self.kernel.index(size) - at)) for at in starts]

    def begin(self, line: Ssa, query: Memory) -> None:
        """Copy a query into its line, and reset its sums and its online softmax."""
        kernel = self.kernel
        blocking = self.blocking
        buffers = self.buffers
        words = blocking.words(self.features(query, 0, blocking.key_width // self.lanes, self.stream.keys.features))
        for number, each in enumerate(words):
            (buffers.queries + (line * len(words) + number) * self.lanes).set_vector(each)
        with kernel.loop(0, blocking.value_width, self.lanes) as at:
            (buffers.sums + line * blocking.value_width + at).set_vector(kernel.splat(0))
        (buffers.totals + line * self.lanes).set_vector(kernel.splat(0))
        (buffers.largest + line).set_scalar(kernel.constant(FIRST_MAXIMUM, F32))

    def find_timesteps(self, position: Ssa, first: Ssa, last: Ssa) -> None:
        """Look up where a block's keys lie.

        A position outside the range repeats the nearest within it, since its own timestep may hold anything.
        """
        kernel = self.kernel
        stream = self.stream
        with kernel.loop(0, 2 * self.blocking.keys, self.lanes) as key:
            column = (position + key).min(last).max(first) // PAGE_SIZE % stream.columns
            positions = kernel.lane_numbers(position + key).min(last.to_int32()).max(first.to_int32())
            timesteps = positions % PAGE_SIZE + (stream.pages + column).scalar() * PAGE_SIZE
            (self.buffers.timesteps + key).set_vector(timesteps.min((stream.timesteps - 1).to_int32()).max(0))

    def timestep(self, pool: HeadMatrix, key: Size) -> Memory:
        return pool.at((self.buffers.timesteps + key).scalar().to_index(), 0)

    def pack_keys(self) -> None:
        kernel = self.kernel
        blocking = self.blocking
        keys = self.stream.keys
        with kernel.loop(0, blocking.keys, self.lanes) as first:
            with kernel.loop(first, first + self.lanes) as key:
                self.timestep(self.stream.values, key).prefetch(self.stream.values.features)
            timesteps = [self.timestep(keys, first + lane) for lane in range(self.lanes)]
            with kernel.loop(0, blocking.key_width // blocking.per_word, self.lanes) as word:
                loaded = (
                    self.features(each, word * blocking.per_word, blocking.per_word, keys.features)
                    for each in timesteps
                )
                for number, each in enumerate(kernel.transposed([blocking.words(own)[0] for own in loaded])):
                    (self.buffers.packed + (word + number) * blocking.keys + first).set_vector(each)

    def pack_values(self) -> None:
        kernel = self.kernel
        blocking = self.blocking
        values = self.stream.values
        with kernel.loop(0, blocking.keys // blocking.per_word) as line:
            first = line // self.lanes * (self.lanes * blocking.per_word) + line % self.lanes
            loaded = []
            for key in (first + number * self.lanes for number in range(blocking.per_word)):
                self.timestep(self.stream.keys, key + blocking.keys).prefetch(self.stream.keys.features)
                loaded.append(
                    self.features(self.timestep(values, key), 0, blocking.value_width // self.lanes, values.features)
                )
            for number, vectors in enumerate(zip(*loaded, strict=True)):
                place = self.buffers.packed + line * blocking.value_width + number * self.lanes
                place.set_vector(blocking.words(vectors)[0])

    def multiply(self, left: HeadMatrix, width: int, tall: Ssa, finish: Callable[[Ssa, Ssa, Ssa], None]) -> None:
        """Multiply each query's line of `left` by the packed lines. `finish` takes a line, a column and its vector."""
        kernel = self.kernel
        if self.blocking.is_on_amx:
            self.multiply_on_amx(left, width, finish)
            return
        most = min(kernel.machine.registers // 8, 4)
        vectors = max(count for count in range(1, most + 1) if width // self.lanes % count == 0)

        def tiles(first: Size, end: Ssa, tile: RegisterTile) -> None:
            unroll = tile.unroll_factor(left.features)
            with kernel.loop(first, end, tile.rows) as top, kernel.loop(0, width, tile.width) as column:

                def step(depth: Ssa, totals: Sequence[Ssa]) -> Sequence[Ssa]:
                    for at in (depth + own for own in range(unroll)):
                        scalars = [left.at(top + row, at) for row in range(tile.rows)]
                        line = self.buffers.packed + at * width + column
                        totals = outer_product(tile, scalars, line, totals, self.blocking.pairs)
                    return totals

                zeros = [kernel.splat(0)] * (tile.rows * vectors)
                for number, total in enumerate(kernel.fori_loop(0, left.features, unroll, zeros, step)):
                    finish(top + number // vectors, column + number % vectors * self.lanes, total)

        tiles(0, tall, RegisterTile(_TALL_TILE, vectors, self.lanes))
        tiles(tall, self.count, RegisterTile(self.blocking.short_tile, vectors, self.lanes))

    def multiply_on_amx(self, left: HeadMatrix, width: int, finish: Callable[[Ssa, Ssa, Ssa], None]) -> None:
        kernel = self.kernel
        sums = self.buffers.tile
        assert sums and isinstance(left.token_stride, int)
        with kernel.loop(0, self.count, SIDE) as top, kernel.loop(0, width, SIDE) as column:
            instructions.clear_sums(kernel)
            with kernel.loop(0, left.features, STEP_WORDS) as word:
                instructions.add_step(
                    kernel, left.at(top, word), left.token_stride, self.buffers.packed + word * width + column, width
                )
            instructions.store_sums(kernel, sums, SIDE)
            with kernel.loop(0, (self.count - top).min(SIDE)) as line, kernel.loop(0, SIDE, self.lanes) as at:
                finish(top + line, column + at, (sums + line * SIDE + at).vector())

    def set_scores(self, line: Ssa, column: Ssa, products: Ssa) -> None:
        (self.buffers.scores + line * self.blocking.keys + column).set_vector(products)

    def add_sums(self, line: Ssa, column: Ssa, products: Ssa) -> None:
        place = self.buffers.sums + line * self.blocking.value_width + column
        place.set_vector(place.vector().fma((self.buffers.decays + line).scalar(), products))

    def weigh(self, line: Ssa, block: Ssa, first: Ssa, end: Ssa) -> None:
        """Turn a query's products with the keys from `block` on into weights."""
        kernel = self.kernel
        blocking = self.blocking
        buffers = self.buffers
        own = buffers.scores + line * blocking.keys
        captured = [each.at(self.query(line)) for each in self.captured]
        scores = []
        for at in range(0, blocking.keys, self.lanes):
            keys = kernel.lane_numbers(block + at)
            lanes = range(self.lanes) if any(each.key_stride != 0 for each in captured) else ()
            inside = [(block + (at + lane)).min(self.stream.count - 1).max(0) for lane in lanes]
            arguments = [(own + at).vector() * self.scale, keys, *(each.load_keys(0, inside) for each in captured)]
            is_seen = keys.compare("ge", first.to_int32()) & keys.compare("lt", end.to_int32())
            scores.append(is_seen.select(apply_region(kernel, self.score, arguments, FUNCTIONS), -math.inf))
        earlier = (buffers.largest + line).scalar().spread(kernel.machine.vector)
        largest = kernel.in_every_lane(larger, reduce(larger, scores, earlier))
        decay, *weights = (exp2((each - largest) * LOG2_E) for each in (earlier, *scores))
        (buffers.largest + line).set_scalar(kernel.first_lane(largest))
        (buffers.decays + line).set_scalar(kernel.first_lane(decay))
        totals = buffers.totals + line * self.lanes
        totals.set_vector(totals.vector().fma(decay, reduce(Ssa.__add__, weights)))
        words = (
            blocking.words(weights)
            if blocking.per_word == 2
            else [rounded(each, blocking.operand_type) for each in weights]
        )
        for number, each in enumerate(words):
            (own + number * self.lanes).set_vector(each)

    def store(self, line: Ssa, out: Memory) -> None:
        kernel = self.kernel
        features = self.stream.values.features
        total = kernel.in_every_lane(Ssa.__add__, (self.buffers.totals + line * self.lanes).vector())
        factor = self.stream.count.compare("gt", 0).select(kernel.splat(1) / total, 0)
        with kernel.loop(0, features, self.lanes) as at:
            sums = (self.buffers.sums + line * self.blocking.value_width + at).vector()
            mask = kernel.first_lanes(kernel.index(features) - at) if features % self.lanes else None
            (out + at).set_vector(rounded(sums * factor, out.dtype), mask)
