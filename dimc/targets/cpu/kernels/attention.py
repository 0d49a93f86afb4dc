"""The attention kernel. The score matrix never reaches memory.

A workgroup takes some queries of one row and one head. They lie across the vector lanes, so softmax needs no horizontal
reduction, and keys and values are read as scalars where they are, whatever their strides. Keys pass in blocks under a
running maximum, so a row may be of any length. Terms are added to a block's scores while those are on the stack.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.targets.code import Size, Ssa, listed, vector
from dimc.targets.cpu.kernels.functions import exp2
from dimc.targets.cpu.kernels.kernel import STACK_BYTES, Kernel, Memory
from dimc.targets.cpu.kernels.linear import outer_product
from dimc.targets.cpu.kernels.views import view_of
from dimc.targets.cpu.machine import Machine, Tile
from dimc.targets.lowering import Lowering
from dimc.targets.tensors import Tensor
from dimc.targets.work import Amount

_BLOCK_QUERIES = 128
_BLOCK_KEYS = 64
_LOG2_E = math.log2(math.e)
_STACK_FLOATS = STACK_BYTES // 4 - _BLOCK_KEYS * 32  # Beside the scores.


@dataclass(frozen=True)
class _Matrix:
    """One head's part of one row of q, k, v or the result: tokens by features."""

    memory: Memory
    token_stride: Size
    feature_stride: Size
    features: int

    def at(self, token: Size, feature: Size) -> Memory:
        return self.memory + token * self.token_stride + feature * self.feature_stride


@dataclass(frozen=True)
class _Relative:
    queries: Memory  # A line for each feature.
    table: _Matrix
    length: Ssa
    offset: Ssa
    scores: Memory  # A line for each distance between the block's keys and the queries.


def lower(machine: Machine, low: Lowering, op: ops.PackedAttention, value: Value) -> Tensor:
    host, tile, heads = low.code, machine.attention_tile(), value.dims[1:-1]
    (batch,), head_count = value.operands[3].dims, math.prod(dim.size for dim in heads)
    grid: list[Size] = [host.index(host.size(op.padded[0])).ceildiv(_BLOCK_QUERIES), head_count, host.size(batch)]

    kernel = Kernel(low, machine, "attention")
    block, head, row = map(kernel.workgroup, range(3))
    query_start, query_count, key_start, key_count = (
        (kernel.input(low[vector]) + row).scalar().to_index() for vector in value.operands[3:7]
    )

    def matrix(operand: Value, tokens: Dim, start: Size, features: Dim) -> _Matrix:
        view, rest = view_of(low, operand), head
        strides = defaultdict[Dim, Size](int, {dim: kernel.stride(stride) for dim, stride in view.strides.items()})
        memory = kernel.input(view.tensor) + kernel.stride(view.offset) + start * strides[tokens] + row * strides[batch]
        for dim in reversed(heads):
            memory, rest = memory + rest % dim.size * strides[dim], rest // dim.size
        return _Matrix(memory, strides[tokens], strides[features], features.dimension or 0)

    queries = matrix(value.operands[0], op.queries, query_start, op.key_dim)
    keys = matrix(value.operands[1], op.keys, key_start, op.key_dim)
    values = matrix(value.operands[2], op.keys, key_start, op.value_dim)
    out_start = (query_start * head_count + head) * values.features
    out = _Matrix(kernel.output(value.dims) + out_start, head_count * values.features, 1, values.features)

    biases, by_distance = op.terms(value.operands)
    lines = [queries.features, values.features, *[queries.features, _BLOCK_KEYS + tile.width] * len(op.distances)]
    if (floats := sum(lines) * tile.width) <= _STACK_FLOATS:
        scratch = kernel.stack(floats)
    else:
        number = (row * head_count + head) * kernel.size(grid[0]) + block
        scratch = kernel.output([*map(host.new_dim, grid), Dim(floats)]) + number * floats
    buffers, relative = [scratch + start * tile.width for start in accumulate([0, *lines])], None
    if by_distance:
        table, offset = matrix(by_distance[1], op.distances[0], 0, op.key_dim), kernel.input(low[by_distance[2]])
        length = kernel.size(host.size(op.distances[0]))
        relative = _Relative(buffers[2], table, length, offset.scalar().to_index(), buffers[3])
    bias = matrix(biases[0], op.padded[0], 0, op.padded[1]) if biases else None
    scores, first = kernel.stack(_BLOCK_KEYS * tile.width), block * _BLOCK_QUERIES

    end = (first + _BLOCK_QUERIES).min(query_count)
    with kernel.loop(first, end, tile.width) as top:
        count = (end - top).min(tile.width)
        own = _Head(kernel, tile, top, count, buffers[0], buffers[1], scores, op.is_causal, bias, relative)
        own.load_queries(queries, own.queries, op.scale * _LOG2_E)
        if relative:
            own.load_queries(matrix(by_distance[0], op.queries, query_start, op.key_dim), relative.queries, _LOG2_E)
        own.attend(keys, values, key_count.min(top + count) if op.is_causal else key_count)
        own.store(out)
    products = queries.features * (1 + len(op.distances)) + values.features
    # As if all rows were alike.
    return kernel.dispatch(grid, Amount(products * (2 - op.is_causal), [op.queries, op.keys, *heads], per=batch))


@dataclass(frozen=True)
class _Head:
    """Works on `count` queries from `top` on. Each buffer is made of lines with one lane per query."""

    kernel: Kernel
    tile: Tile
    top: Ssa
    count: Ssa
    queries: Memory  # A line for each key feature.
    sums: Memory  # A line for each value feature.
    scores: Memory  # A line for each key of the block.
    is_causal: bool
    bias: _Matrix | None  # Queries by keys.
    relative: _Relative | None

    def line(self, buffer: Memory, number: Size) -> list[Memory]:
        start = buffer + number * self.tile.width
        return [start + offset for offset in range(0, self.tile.width, self.tile.lanes)]

    def query(self, lane: Size) -> Ssa:
        """Spare lanes repeat the last query."""
        return self.top + (self.count - 1).min(lane)

    def load_queries(self, queries: _Matrix, lines: Memory, scale: float) -> None:
        kernel, lanes, width = self.kernel, self.tile.lanes, self.tile.width
        whole = queries.features // lanes * lanes if queries.feature_stride == 1 else 0
        with kernel.loop(0, width, lanes) as lane, kernel.loop(0, whole, lanes) as feature:
            square = [queries.at(self.query(lane + step), feature).vector() * scale for step in range(lanes)]
            for step, each in enumerate(kernel.transposed(square)):
                (lines + (feature + step) * width + lane).set_vector(each)
        with kernel.loop(0, width) as lane, kernel.loop(whole, queries.features) as feature:
            (lines + feature * width + lane).set_scalar(queries.at(self.query(lane), feature).scalar() * scale)

    def store(self, out: _Matrix) -> None:
        kernel, lanes, width = self.kernel, self.tile.lanes, self.tile.width
        whole = out.features // lanes * lanes
        with kernel.loop(0, self.count, lanes) as lane, kernel.loop(0, whole, lanes) as feature:
            square = [(self.sums + (feature + step) * width + lane).vector() for step in range(lanes)]
            # Backwards, so that the last query overwrites the spare lanes.
            for step, each in reversed([*enumerate(kernel.transposed(square))]):
                out.at(self.query(lane + step), feature).set_vector(each)
        with kernel.loop(0, self.count) as lane, kernel.loop(whole, out.features) as feature:
            out.at(self.top + lane, feature).set_scalar((self.sums + feature * width + lane).scalar())

    def attend(self, keys: _Matrix, values: _Matrix, key_count: Ssa) -> None:
        """Leave the attention's result in `sums`."""
        kernel, vectors = self.kernel, self.tile.vectors
        with kernel.loop(0, values.features) as feature:
            for place in self.line(self.sums, feature):
                place.set_vector(kernel.splat(0))

        def block(first: Ssa, carried: Sequence[Ssa]) -> list[Ssa]:
            count, largest, totals = (key_count - first).min(_BLOCK_KEYS), carried[:vectors], carried[vectors:]
            new_largest = self.score(keys, first, count, largest)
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
        totals = kernel.fold(0, key_count, _BLOCK_KEYS, start, block)[vectors:]
        factors = [key_count.compare("gt", 0).select(kernel.splat(1) / total, 0) for total in totals]
        with kernel.loop(0, values.features) as feature:
            for place, factor in zip(self.line(self.sums, feature), factors, strict=True):
                place.set_vector(place.vector() * factor)

    def score(self, keys: _Matrix, first: Ssa, count: Ssa, largest: Sequence[Ssa]) -> list[Ssa]:
        """Fill `scores` for a block of keys, and return each query's largest score so far."""
        best = self.products(
            self.queries, keys, lambda number: first + number.min(count - 1), count, self.scores, largest
        )
        if not (self.is_causal or self.bias or self.relative):
            return best
        kernel, width = self.kernel, self.tile.width
        if self.relative:
            self.add_relative(self.relative, first, count, largest)
        if self.bias:
            with kernel.loop(0, width) as lane, kernel.loop(0, count) as key:
                place = self.scores + key * width + lane
                place.set_scalar(place.scalar() + self.bias.at(self.query(lane), first + key).scalar() * _LOG2_E)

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
        keys: _Matrix,
        token: Callable[[Ssa], Ssa],
        count: Ssa,
        lines: Memory,
        largest: Sequence[Ssa],
    ) -> list[Ssa]:
        """Fill `count` lines, or up to a tile more, with the products of the queries and a token of `keys` each."""
        kernel, tile = self.kernel, self.tile

        def tile_of_keys(top: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            tokens = [token(top + row) for row in range(tile.rows)]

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

    def add_relative(self, relative: _Relative, first: Ssa, count: Ssa, largest: Sequence[Ssa]) -> None:
        """A key's term for lane `n` lies in the line `n` before that for lane 0. Each bit of `n` is one pass."""
        kernel, width, lanes = self.kernel, self.tile.width, self.tile.lanes
        nearest, spread = relative.offset + first - self.top - (width - 1), count + (width - 1)

        def token(number: Ssa) -> Ssa:
            return (nearest + number).min(relative.length - 1).max(0)

        with kernel.when(relative.length.compare("gt", 0)):
            self.products(relative.queries, relative.table, token, spread, relative.scores, largest)
            for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
                bits = listed("true" if lane & shift else "false" for lane in range(lanes))
                stays = kernel.value(f"arith.constant dense<[{bits}]> : {vector(lanes, 'i1')}", vector(lanes, "i1"))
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
        self, values: _Matrix, first: Ssa, count: Ssa, features: Sequence[Size], decays: Sequence[Ssa]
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
