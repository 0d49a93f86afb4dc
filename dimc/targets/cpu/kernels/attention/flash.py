"""The attention kernel. A workgroup takes a block of one row's queries through a few heads, a tile at a time."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import accumulate

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.attention import KEY_RANGE, ROWS
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.summation import LONGEST_DEPTH, most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.softmax import LOG2_E
from dimc.targets.common.views import Extent, View, divided, row_major, view_of
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.paired_factors import PairedFactors
from dimc.targets.cpu.kernels.attention.query_tile import BLOCK_KEYS, QueryTile, RelativeBuffers
from dimc.targets.cpu.kernels.attention.scores import ByPosition, ScoreFunction, captured_view
from dimc.targets.cpu.kernels.kernel import STACK_BYTES, Kernel, Memory
from dimc.targets.cpu.kernels.linear.narrow_inputs import NarrowOutput
from dimc.targets.cpu.kernels.places import factor_view, start_of
from dimc.targets.cpu.kernels.scheduling import worker_count
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

_BLOCK_QUERIES = 128
_WORKGROUPS_PER_WORKER = 12  # Rows differ in length, so the workers need several each to finish together.
_STACK_FLOATS = STACK_BYTES // 4 - BLOCK_KEYS * 32  # Beside the scores.
_WIDE_LANES = 16  # From here on, a row's last few queries repay the code of a narrower tile.

_ByHead = Callable[[Ssa], HeadMatrix]


def lower(machine: Machine, low: Lowering, op: ops.PackedAttention, value: Value) -> SsaTensor:
    host = low.code
    tile = machine.attention_tile()
    block_queries = -(-_BLOCK_QUERIES // tile.width) * tile.width
    heads = value.dims[1:-1]
    named = op.named(value.operands)
    can_pair = op.key_dim.size % 2 == 0 and op.value_dim.size % machine.lanes == 0 and not op.distances
    pairs = machine.dot_product(16) if op.operand_type == "bfloat16" and can_pair else None
    (batch,) = named["key_count"].dims
    head_count = math.prod(dim.size for dim in heads)
    full_blocks = host.index(host.width(op.queries)).ceildiv(block_queries)
    groups = (worker_count(low) * _WORKGROUPS_PER_WORKER).ceildiv(full_blocks).min(head_count)
    grid: list[Size] = [host.index(host.size(op.padded[0])).ceildiv(block_queries), groups, host.size(batch)]

    kernel = Kernel(low, machine, "attention")
    block, group, row = map(kernel.workgroup, range(3))
    query_start, query_count, key_start, key_count = (
        (kernel.input(low[named[name]]) + row).scalar().to_index() for name in ROWS
    )

    def by_head(
        base: Memory, layout: Mapping[DimExpr, Extent], tokens: DimExpr, start: Size, features: DimExpr
    ) -> _ByHead:
        strides = defaultdict[DimExpr, Size](int, {dim: kernel.stride(stride) for dim, stride in layout.items()})
        base += start * strides[tokens] + row * strides[batch]

        def matrix(head: Ssa) -> HeadMatrix:
            memory = base
            for dim in reversed(heads):
                memory = memory + head % dim.size * strides[dim]
                head = head // dim.size
            return HeadMatrix(memory, strides[tokens], strides[features], features.dimension or 0)

        return matrix

    def factor(name: str, tokens: DimExpr, start: Size, features: DimExpr) -> _ByHead:
        if pairs:
            view, words = _in_pairs(low, named[name], features)
            first = kernel.input_in_pairs(view.tensor) + kernel.offset(view.offsets)
            return by_head(first, view.strides, tokens, start, words)
        view = factor_view(low, view_of(low, named[name]), op)
        return by_head(start_of(kernel, view), view.strides, tokens, start, features)

    def by_position(operand: Value) -> Callable[[Ssa], ByPosition]:
        view = captured_view(low, operand)
        matrices = by_head(start_of(kernel, view), view.strides, op.padded[0], 0, op.padded[1])

        def of_head(head: Ssa) -> ByPosition:
            matrix = matrices(head)
            return ByPosition(matrix.memory, matrix.token_stride, matrix.feature_stride)

        return of_head

    result = kernel.output(value.dims, value.dtype)
    narrow = NarrowOutput.if_wanted(kernel, value, value.dims)
    matrices = [
        factor("query", op.queries, query_start, op.key_dim),
        factor("key", op.keys, key_start, op.key_dim),
        factor("value", op.keys, key_start, op.value_dim),
        by_head(result, row_major(value.dims), op.queries, query_start, op.value_dim),
    ]
    captured = [*map(by_position, op.captured(value.operands))]
    bounds = {name: by_position(named[name]) for name in KEY_RANGE if name in named}
    if op.distances:
        relative_queries = factor("relative_query", op.queries, query_start, op.key_dim)
        table = factor("relative_table", op.distances[0], 0, op.key_dim)
        distances = kernel.size(host.size(op.distances[0]))
        offset = kernel.input(low[named["relative_offset"]]).scalar().to_index()

    lines = [op.key_dim.size, op.value_dim.size]
    if op.distances:
        lines += [op.key_dim.size, BLOCK_KEYS + tile.width]
    if pairs:
        lines.append(-(-BLOCK_KEYS // 2 * op.value_dim.size // tile.width))
    is_long = most_terms([op.padded[1]]) > LONGEST_DEPTH
    if is_long:
        lines.append(op.value_dim.size)
    if (floats := sum(lines) * tile.width) <= _STACK_FLOATS:
        scratch = kernel.stack(floats)
    else:
        number = (row * kernel.size(groups) + group) * kernel.size(grid[0]) + block
        scratch = kernel.output([*map(host.new_dim, grid), DimExpr(floats)]) + number * floats
    buffers = [scratch + start * tile.width for start in accumulate([0, *lines])]
    scores = kernel.stack(BLOCK_KEYS * tile.width)
    first = block * block_queries
    end = (first + block_queries).min(query_count)
    first_head, end_head = (each * head_count // kernel.size(groups) for each in (group, group + 1))
    scale = op.scale * LOG2_E if op.is_plain else op.scale

    def attend(tile: RegisterTile, head: Ssa, top: Ssa, count: Ssa) -> None:
        queries, keys, values, out = (each(head) for each in matrices)
        own = QueryTile(
            kernel,
            tile,
            top,
            count,
            queries=buffers[0],
            sums=buffers[1],
            span_sums=buffers[len(lines) - 1] if is_long else None,
            scores=scores,
            function=None if op.is_plain else ScoreFunction(op.score, [each(head) for each in captured]),
            relative=RelativeBuffers(buffers[2], table(head), distances, offset, buffers[3]) if op.distances else None,
            operand_type=op.operand_type,
            pairs=PairedFactors(pairs, scale, buffers[2]) if pairs else None,
            following=[each((head + 1).min(end_head - 1)) for each in matrices],
        )
        own.load_queries(queries, own.queries, 1 if pairs else scale)
        if own.relative:
            own.load_queries(relative_queries(head), own.relative.queries, 1)
        own.attend(keys, values, key_count, {name: each(head) for name, each in bounds.items()})
        own.store(out)
        if narrow:
            with kernel.loop(top, top + count) as query:
                narrow.write(out.at(query, 0), out.at(query, 0).offset, out.features)

    with kernel.loop(first_head, end_head) as head, kernel.loop(first, end, tile.width) as top:
        count = (end - top).min(tile.width)
        few = tile.lanes if tile.lanes >= _WIDE_LANES else 0
        with kernel.when(count.compare("gt", few)):
            attend(tile, head, top, count)
        if few:
            with kernel.when(count.compare("le", few)):
                attend(dataclasses.replace(tile, vectors=1), head, top, count)
    products = op.key_dim.size * (1 + len(op.distances)) + op.value_dim.size
    # As if all rows were alike, and a mask hid half of the keys.
    flops = Amount(products * (1 if bounds else 2), [op.queries, op.keys, *heads], per=batch)
    written = kernel.dispatch(grid, flops)
    return narrow.keep_for(written) if narrow else written


def _in_pairs(low: Lowering, factor: Value, features: DimExpr) -> tuple[View, DimExpr]:
    """A view in words of two bfloat16s, and the dim that stands for the features there."""
    view = view_of(low, factor)
    if view.strides[features] != 1 or not view.is_made_of(2):
        view = View.whole(low.code.arrange(low[factor], [*factor.type.without([features]), features]))
    words = DimExpr(features.size // 2)
    strides = {dim: divided(stride, 2) for dim, stride in view.strides.items() if dim != features} | {words: 1}
    offsets = tuple(divided(each, 2) for each in view.offsets)
    return View(low.code.convert(view.tensor, "bfloat16"), strides, offsets), words
