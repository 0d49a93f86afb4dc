"""The kernel of the sums in attention's backward pass, which computes the scores again instead of reading them.

The factors and the result are [token, head, feature], with all rows' tokens end to end, as in `flash.py`.

for each head of the workgroup, and each tile of its queries:
    copy the queries of each product to the stack, one in each lane
    sum over the row's keys or find the softmax's statistics, as `sum_tile.py` does, and store the result
"""

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.ops.attention import SECOND
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import row_major
from dimc.targets.cpu.kernels.attention.query_tile import BLOCK_KEYS
from dimc.targets.cpu.kernels.attention.row_block import RowBlock
from dimc.targets.cpu.kernels.attention.scores import ScoreFunction
from dimc.targets.cpu.kernels.attention.sum_tile import Product, SumTile
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount


def lower(machine: Machine, low: Lowering, op: ops.PackedAttentionSum, value: Value) -> SsaTensor:
    block = RowBlock(machine, low, op, value, "attention_sum", machine.attention_tile())
    kernel = block.kernel
    tile = block.tile
    result = kernel.output(value.dims, value.dtype)
    out = block.by_head(result, row_major(value.dims), op.queries, block.query_start, op.value_dim)
    depths = [op.key_dim, *op.second_dim]
    factors = [
        (block.factor(query, op.queries, block.query_start, dim), block.factor(key, op.keys, block.key_start, dim))
        for (query, key), dim in zip((("query", "key"), SECOND), depths, strict=False)
    ]
    values = None if op.gives_statistics else block.factor("value", op.keys, block.key_start, op.value_dim)
    captured = [*map(block.by_position, op.captured(value.operands))]
    bounds = block.bounds()
    sums, seconds, *queries = block.buffers([op.value_dim.size, BLOCK_KEYS, *(dim.size for dim in depths)])
    scores = kernel.stack(BLOCK_KEYS * tile.width)

    with kernel.loop(*block.heads) as head, kernel.loop(*block.queries, tile.width) as top:
        own = SumTile(
            kernel,
            tile,
            top,
            (block.queries[1] - top).min(tile.width),
            queries=queries[0],
            sums=sums,
            span_sums=None,
            scores=scores,
            function=ScoreFunction(op.score, [each(head) for each in captured]),
            relative=None,
            operand_type=op.operand_type,
            following=(),
        )
        products = []
        for (query, key), by_feature, lines in zip(factors, queries, (scores, seconds), strict=False):
            own.load_queries(query(head), by_feature, 1)
            products.append(Product(by_feature, key(head), lines))
        ranges = {name: each(head) for name, each in bounds.items()}
        if values:
            own.add_up(products, values(head), block.key_count, ranges)
        else:
            own.find_statistics(products, block.key_count, ranges)
        own.store(out(head))
    features = sum(dim.size for dim in depths) + (op.value_dim.size if values else 0)
    # As if all rows were alike, and a mask hid half of the keys.
    flops = Amount(features * (1 if bounds else 2), [op.queries, op.keys, *value.dims[1:-1]], per=block.batch)
    return kernel.dispatch(block.grid, flops)
