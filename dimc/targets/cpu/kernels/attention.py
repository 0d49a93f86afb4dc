"""The attention kernel. A workgroup takes a block of one row's queries through a few heads, a tile at a time."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import accumulate

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.targets.code import Size, Ssa
from dimc.targets.cpu.kernels.kernel import STACK_BYTES, Kernel, Memory
from dimc.targets.cpu.kernels.query_tile import BLOCK_KEYS, LOG2_E, Matrix, QueryTile, Relative
from dimc.targets.cpu.kernels.shares import worker_count
from dimc.targets.cpu.kernels.views import row_major, view_of
from dimc.targets.cpu.machine import Machine, Tile
from dimc.targets.lowering import Lowering
from dimc.targets.tensors import Tensor
from dimc.targets.work import Amount

_BLOCK_QUERIES = 128
_WORKGROUPS_PER_WORKER = 12  # Rows differ in length, so the workers need several each to finish together.
_STACK_FLOATS = STACK_BYTES // 4 - BLOCK_KEYS * 32  # Beside the scores.
_WIDE_LANES = 16  # From here on, a row's last few queries repay the code of a narrower tile.

_ByHead = Callable[[Ssa], Matrix]


def lower(machine: Machine, low: Lowering, op: ops.PackedAttention, value: Value) -> Tensor:
    host, tile, heads = low.code, machine.attention_tile(), value.dims[1:-1]
    (batch,), head_count = value.operands[3].dims, math.prod(dim.size for dim in heads)
    full_blocks = host.index(host.width(op.queries)).ceildiv(_BLOCK_QUERIES)
    groups = (worker_count(low) * _WORKGROUPS_PER_WORKER).ceildiv(full_blocks).min(head_count)
    grid: list[Size] = [host.index(host.size(op.padded[0])).ceildiv(_BLOCK_QUERIES), groups, host.size(batch)]

    kernel = Kernel(low, machine, "attention")
    block, group, row = map(kernel.workgroup, range(3))
    query_start, query_count, key_start, key_count = (
        (kernel.input(low[vector]) + row).scalar().to_index() for vector in value.operands[3:7]
    )

    def by_head(base: Memory, layout: Mapping[Dim, Size], tokens: Dim, start: Size, features: Dim) -> _ByHead:
        strides = defaultdict[Dim, Size](int, {dim: kernel.stride(stride) for dim, stride in layout.items()})
        base += start * strides[tokens] + row * strides[batch]

        def matrix(head: Ssa) -> Matrix:
            memory = base
            for dim in reversed(heads):
                memory, head = memory + head % dim.size * strides[dim], head // dim.size
            return Matrix(memory, strides[tokens], strides[features], features.dimension or 0)

        return matrix

    def read(operand: Value, tokens: Dim, start: Size, features: Dim) -> _ByHead:
        view = view_of(low, operand)
        return by_head(kernel.input(view.tensor) + kernel.stride(view.offset), view.strides, tokens, start, features)

    matrices = [
        read(value.operands[0], op.queries, query_start, op.key_dim),
        read(value.operands[1], op.keys, key_start, op.key_dim),
        read(value.operands[2], op.keys, key_start, op.value_dim),
        by_head(kernel.output(value.dims), row_major(host, value.dims), op.queries, query_start, op.value_dim),
    ]
    biases, by_distance = op.terms(value.operands)
    bias = read(biases[0], op.padded[0], 0, op.padded[1]) if biases else None
    if by_distance:
        relative_queries = read(by_distance[0], op.queries, query_start, op.key_dim)
        table, distances = read(by_distance[1], op.distances[0], 0, op.key_dim), host.size(op.distances[0])
        offset = kernel.input(low[by_distance[2]]).scalar().to_index()

    lines = [op.key_dim.size, op.value_dim.size, *[op.key_dim.size, BLOCK_KEYS + tile.width] * len(op.distances)]
    if (floats := sum(lines) * tile.width) <= _STACK_FLOATS:
        scratch = kernel.stack(floats)
    else:
        number = (row * kernel.size(groups) + group) * kernel.size(grid[0]) + block
        scratch = kernel.output([*map(host.new_dim, grid), Dim(floats)]) + number * floats
    buffers = [scratch + start * tile.width for start in accumulate([0, *lines])]
    scores, first = kernel.stack(BLOCK_KEYS * tile.width), block * _BLOCK_QUERIES
    end = (first + _BLOCK_QUERIES).min(query_count)
    first_head, end_head = (each * head_count // kernel.size(groups) for each in (group, group + 1))

    def attend(tile: Tile, head: Ssa, top: Ssa, count: Ssa) -> None:
        queries, keys, values, out = (each(head) for each in matrices)
        following = [each((head + 1).min(end_head - 1)) for each in matrices]
        relative = (
            Relative(buffers[2], table(head), kernel.size(distances), offset, buffers[3]) if by_distance else None
        )
        terms = op.is_causal, bias(head) if bias else None, relative
        own = QueryTile(kernel, tile, top, count, buffers[0], buffers[1], scores, *terms, following)
        own.load_queries(queries, own.queries, op.scale * LOG2_E)
        if relative:
            own.load_queries(relative_queries(head), relative.queries, LOG2_E)
        own.attend(keys, values, key_count.min(top + count) if op.is_causal else key_count)
        own.store(out)

    with kernel.loop(first_head, end_head) as head, kernel.loop(first, end, tile.width) as top:
        count, narrow = (end - top).min(tile.width), tile.lanes if tile.lanes >= _WIDE_LANES else 0
        with kernel.when(count.compare("gt", narrow)):
            attend(tile, head, top, count)
        if narrow:
            with kernel.when(count.compare("le", narrow)):
                attend(dataclasses.replace(tile, vectors=1), head, top, count)
    products = op.key_dim.size * (1 + len(op.distances)) + op.value_dim.size
    # As if all rows were alike.
    return kernel.dispatch(grid, Amount(products * (2 - op.is_causal), [op.queries, op.keys, *heads], per=batch))
