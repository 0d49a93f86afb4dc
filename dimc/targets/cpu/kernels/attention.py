"""The attention kernel. The score matrix never reaches memory.

A workgroup takes some queries of one row and one head. They lie across the vector lanes, so softmax needs no horizontal
reduction, and keys and values are read as scalars where they are, whatever their strides. Keys pass in blocks under a
running maximum, so a row may be of any length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.targets.code import Size, Ssa
from dimc.targets.cpu.kernels.exponential import exp2
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear import outer_product
from dimc.targets.cpu.kernels.views import view_of
from dimc.targets.cpu.machine import Machine, Tile
from dimc.targets.lowering import Lowering
from dimc.targets.tensors import Tensor
from dimc.targets.work import Amount

_BLOCK_QUERIES = 128
_BLOCK_KEYS = 64
_STACK_FLOATS = 6144  # With the scores, this stays within IREE's 32 KiB of stack for a dispatch.


@dataclass(frozen=True)
class _Matrix:
    """One head's part of one row of q, k, v or the result: tokens by features."""

    memory: Memory
    token_stride: Size
    feature_stride: Size
    features: int

    def at(self, token: Size, feature: Size) -> Memory:
        return self.memory + token * self.token_stride + feature * self.feature_stride


def lower(machine: Machine, low: Lowering, op: ops.PackedAttention, value: Value) -> Tensor:
    host, tile, heads = low.code, machine.attention_tile(), value.dims[1:-1]
    (batch,), head_count = value.operands[3].dims, math.prod(dim.size for dim in heads)
    grid: list[Size] = [host.index(host.size(op.longest)).ceildiv(_BLOCK_QUERIES), head_count, host.size(batch)]

    kernel = Kernel(low, machine, "attention")
    block, head, row = map(kernel.workgroup, range(3))
    query_start, query_count, key_start, key_count = (
        (kernel.input(low[vector]) + row).scalar().to_index() for vector in value.operands[3:]
    )

    def matrix(operand: Value, tokens: Dim, start: Ssa, features: Dim) -> _Matrix:
        view, rest = view_of(low, operand), head
        strides = {dim: kernel.stride(stride) for dim, stride in view.strides.items()}
        memory = kernel.input(view.tensor) + kernel.stride(view.offset) + start * strides[tokens]
        for dim in reversed(heads):
            memory, rest = memory + rest % dim.size * strides.get(dim, 0), rest // dim.size
        return _Matrix(memory, strides[tokens], strides[features], features.size)

    queries = matrix(value.operands[0], op.queries, query_start, op.key_dim)
    keys = matrix(value.operands[1], op.keys, key_start, op.key_dim)
    values = matrix(value.operands[2], op.keys, key_start, op.value_dim)
    out_start = (query_start * head_count + head) * values.features
    out = _Matrix(kernel.output(value.dims) + out_start, head_count * values.features, 1, values.features)

    floats = (queries.features + values.features) * tile.width
    if floats <= _STACK_FLOATS:
        scratch = kernel.stack(floats)
    else:
        number = (row * head_count + head) * kernel.size(grid[0]) + block
        scratch = kernel.output([*map(host.new_dim, grid), Dim(floats)]) + number * floats
    head_kernel = _Head(
        kernel, tile, scratch, scratch + queries.features * tile.width, kernel.stack(_BLOCK_KEYS * tile.width)
    )

    first = block * _BLOCK_QUERIES
    end = (first + _BLOCK_QUERIES).min(query_count)
    with kernel.loop(first, end, tile.width) as top:
        count = (end - top).min(tile.width)
        head_kernel.load_queries(queries, top, count, op.scale * math.log2(math.e))
        head_kernel.attend(keys, values, key_count)
        head_kernel.store(out, top, count)
    flops = Amount(
        2 * (queries.features + values.features), [op.queries, op.keys, *heads], per=batch
    )  # If rows are alike.
    return kernel.dispatch(grid, flops)


@dataclass(frozen=True)
class _Head:
    """Works on one tile's width of queries. Each of the three buffers is made of lines with one lane per query."""

    kernel: Kernel
    tile: Tile
    queries: Memory  # A line for each key feature.
    sums: Memory  # A line for each value feature.
    scores: Memory  # A line for each key of the block.

    def line(self, buffer: Memory, number: Size) -> list[Memory]:
        start = buffer + number * self.tile.width
        return [start + offset for offset in range(0, self.tile.width, self.tile.lanes)]

    def load_queries(self, queries: _Matrix, top: Ssa, count: Ssa, scale: float) -> None:
        """Spare lanes repeat the last query."""
        with self.kernel.loop(0, self.tile.width) as lane, self.kernel.loop(0, queries.features) as feature:
            scaled = queries.at(top + lane.min(count - 1), feature).scalar() * scale
            (self.queries + feature * self.tile.width + lane).set_scalar(scaled)

    def store(self, out: _Matrix, top: Ssa, count: Ssa) -> None:
        with self.kernel.loop(0, count) as lane, self.kernel.loop(0, out.features) as feature:
            out.at(top + lane, feature).set_scalar((self.sums + feature * self.tile.width + lane).scalar())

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
        kernel, tile = self.kernel, self.tile

        def tile_of_keys(top: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            # A tile that overhangs the end repeats the last key, which leaves the maximum as it is.
            tokens = [first + (top + row).min(count - 1) for row in range(tile.rows)]

            def step(feature: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
                scalars = [keys.at(token, feature) for token in tokens]
                return outer_product(tile, scalars, self.queries + feature * tile.width, totals)

            best = list(so_far)
            scores = kernel.fold(0, keys.features, 1, [kernel.splat(0)] * (tile.rows * tile.vectors), step)
            for position, score in enumerate(scores):
                (self.scores + top * tile.width + position * tile.lanes).set_vector(score)
                column = position % tile.vectors
                best[column] = score.compare("gt", best[column]).select(score, best[column])
            return best

        return kernel.fold(0, count, tile.rows, largest, tile_of_keys)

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
