"""The attention kernel. A workgroup takes a block of one row's queries through a few heads, a tile at a time.

Queries, keys and values are read in place as [token, head, feature], with all rows' tokens end to end.

for each head of the workgroup:
    for each tile of its queries:
        copy the queries to the stack, one in each lane
        for each block of the row's keys: score, update the online softmax, and add the weighted values
        transpose the sums back into the result
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.summation import LONGEST_DEPTH, most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.softmax import LOG2_E
from dimc.targets.common.views import Extent, View, divided, row_major, view_of
from dimc.targets.cpu.kernels.amx.instructions import SIDE, STEP_WORDS, configured
from dimc.targets.cpu.kernels.attention import amx_tile
from dimc.targets.cpu.kernels.attention.amx_tile import AmxTile
from dimc.targets.cpu.kernels.attention.integer_tile import IntegerTile
from dimc.targets.cpu.kernels.attention.paired_tile import PairedTile
from dimc.targets.cpu.kernels.attention.query_tile import BLOCK_KEYS, QueryTile, RelativeBuffers
from dimc.targets.cpu.kernels.attention.row_block import ByHead, RowBlock
from dimc.targets.cpu.kernels.attention.scores import ScoreFunction
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.places import as_multiplied, contiguous_view, factor_view, start_of
from dimc.targets.cpu.kernels.words.heads import HeadFormat
from dimc.targets.cpu.kernels.words.outputs import NarrowOutput, words_of
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

_WIDE_LANES = 16  # With this many lanes or more, a row's last few queries repay the code of a narrower tile.


def lower(machine: Machine, low: Lowering, op: ops.PackedAttention, value: Value) -> SsaTensor:
    host = low.code
    kind, tile = _tiling(machine, op)
    is_on_amx = kind is AmxTile
    block = RowBlock(machine, low, op, value, "attention", tile)
    kernel = block.kernel
    named = block.named

    def factor(name: str, tokens: DimExpr, start: Size, features: DimExpr) -> ByHead:
        first, strides, words = _located(kind, kernel, op, named[name], features)
        return block.by_head(first, strides, tokens, start, words)

    result = kernel.output(value.dims, value.dtype)
    narrow = NarrowOutput.if_wanted(kernel, value, value.dims)
    matrices = [
        factor("query", op.queries, block.query_start, op.key_dim),
        factor("key", op.keys, block.key_start, op.key_dim),
        factor("value", op.keys, block.key_start, op.value_dim),
        block.by_head(result, row_major(value.dims), op.queries, block.query_start, op.value_dim),
    ]
    captured = [*map(block.by_position, op.captured(value.operands))]
    bounds = block.bounds()
    if op.distances:
        relative_queries = factor("relative_query", op.queries, block.query_start, op.key_dim)
        table = factor("relative_table", op.distances[0], 0, op.key_dim)
        distances = kernel.size(host.size(op.distances[0]))
        offset = kernel.input(low[named["relative_offset"]]).scalar().to_index()

    query_lines = max(op.key_dim.size, STEP_WORDS) if is_on_amx else op.key_dim.size
    lines = [query_lines, op.value_dim.size]
    if op.distances:
        lines += [query_lines, BLOCK_KEYS + tile.width]
    packed = len(lines)
    if is_on_amx:
        lines.append(-(-amx_tile.packed_words(op.key_dim.size, op.value_dim.size) // tile.width))
    elif kind is not QueryTile:
        lines.append(-(-BLOCK_KEYS // 2 * op.value_dim.size // tile.width))
    is_long = most_terms([op.padded[1]]) > LONGEST_DEPTH
    if is_long:
        lines.append(op.value_dim.size)
    buffers = block.buffers(lines)
    scores = kernel.stack(BLOCK_KEYS * tile.width)
    scale = op.scale * LOG2_E if op.is_plain else op.scale
    query_tile: Callable[..., QueryTile] = kind
    if issubclass(kind, PairedTile):
        query_tile = partial(kind, scale=scale, values=buffers[packed])

    def attend(tile: RegisterTile, head: Ssa, top: Ssa, count: Ssa) -> None:
        queries, keys, values, out = (each(head) for each in matrices)
        own = query_tile(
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
            following=[each((head + 1).min(block.heads[1] - 1)) for each in matrices],
        )
        own.load_queries(queries, own.queries, scale if kind is QueryTile else 1)
        if own.relative:
            own.load_queries(relative_queries(head), own.relative.queries, 1)
        own.attend(keys, values, block.key_count, {name: each(head) for name, each in bounds.items()})
        own.store(out)
        if narrow:
            with kernel.loop(top, top + count) as query:
                narrow.write(out.at(query, 0), out.at(query, 0).offset, out.features)

    few = SIDE if is_on_amx else tile.lanes if tile.lanes >= _WIDE_LANES else 0
    with (
        configured(kernel, is_needed=is_on_amx),
        kernel.loop(*block.heads) as head,
        kernel.loop(*block.queries, tile.width) as top,
    ):
        count = (block.queries[1] - top).min(tile.width)
        with kernel.when(count.compare("gt", few)):
            attend(tile, head, top, count)
        if few:
            with kernel.when(count.compare("le", few)):
                attend(dataclasses.replace(tile, vectors=few // tile.lanes), head, top, count)
    products = op.key_dim.size * (1 + len(op.distances)) + op.value_dim.size
    # As if all rows were alike, and a mask hid half of the keys.
    flops = Amount(products * (1 if bounds else 2), [op.queries, op.keys, *value.dims[1:-1]], per=block.batch)
    written = kernel.dispatch(block.grid, flops)
    return narrow.keep_for(written) if narrow else written


def _tiling(machine: Machine, op: ops.PackedAttention) -> tuple[type[QueryTile], RegisterTile]:
    if machine.takes_amx(op):
        return AmxTile, RegisterTile(8, amx_tile.WIDTH // machine.lanes, machine.lanes)
    if op.operand_type == "int16":
        assert machine.int16_product
        return IntegerTile, machine.attention_tile(machine.int16_product.temporaries)
    can_pair = op.key_dim.size % 2 == 0 and op.value_dim.size % machine.lanes == 0 and not op.distances
    is_paired = op.operand_type == "bfloat16" and can_pair and machine.dot_product(16) is not None
    return PairedTile if is_paired else QueryTile, machine.attention_tile()


def _located(
    kind: type[QueryTile], kernel: Kernel, op: ops.PackedAttention, factor: Value, features: DimExpr
) -> tuple[Memory, Mapping[DimExpr, Extent], DimExpr]:
    """A factor as this kind of tile reads it: its start, its strides, and the dim that stands for its features."""
    low = kernel.low
    if kind is AmxTile:
        view = contiguous_view(low, factor, features)
        return as_multiplied(start_of(kernel, view), op), view.strides, features
    view = view_of(low, factor)
    if kind is QueryTile:
        view = factor_view(kernel.machine, low, view, op)
        return start_of(kernel, view), view.strides, features
    format = HeadFormat(features.size) if kind is IntegerTile else None
    if view.strides[features] != 1 or not view.is_made_of(features.size if format else 2):
        view = View.whole(low.code.arrange(low[factor], [*factor.type.without([features]), features]))
    in_words = format.in_words if format else partial(divided, divisor=2)
    memory = (
        words_of(kernel, format, view.tensor)
        if format
        else kernel.input_in_pairs(low.code.convert(view.tensor, "bfloat16"))
    )
    words = DimExpr(features.size // 2)
    strides = {dim: in_words(stride) for dim, stride in view.strides.items() if dim != features} | {words: 1}
    return memory + kernel.offset([*map(in_words, view.offsets)]), strides, words
