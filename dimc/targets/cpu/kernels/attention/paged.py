"""The attention kernel for paged caches, in prompts and decoding alike.

A unit of work is one token with one head of the keys. A workgroup takes a range of those, a block of queries at a time.
The pools are [timestep, head, feature], and a row's block table names the pages of its timesteps.

for each head and each row of the workgroup's range:
    for each block of its queries: attend to the row's pages, as `paged_queries.py` does, and store the results
"""

import math
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.attention import KEY_RANGE, ROWS
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View, row_major, view_of
from dimc.targets.cpu.kernels.amx.instructions import configured
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.paged_queries import Blocking, ByQuery, PagedKeys, PagedQueries
from dimc.targets.cpu.kernels.attention.scores import captured_view
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.places import as_multiplied, contiguous_view, offsets, start_of
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.kernels.words.outputs import NarrowOutput
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

LARGEST_HEAD = 256


def lower(machine: Machine, low: Lowering, op: ops.PagedAttention, value: Value) -> SsaTensor:
    host = low.code
    named = op.named(value.operands)
    (batch,) = named["key_count"].dims
    heads, members = op.head_dims(value)
    group = math.prod(dim.size for dim in members)
    blocking = Blocking.of(machine, op, group)

    kernel = Kernel(low, machine, "paged_attention")
    tokens = kernel.size(host.extent(op.queries))
    units = host.index(host.extent(op.queries)) * math.prod(dim.size for dim in heads)
    share = share_of(kernel, units, 1, -(-blocking.queries // group))
    result = kernel.output(value.dims, value.dtype)
    narrow = NarrowOutput.if_wanted(kernel, value, value.dims)
    buffers = blocking.buffers(kernel)

    def attend(head: Ssa, row: Ssa, query_start: Ssa, first: Ssa, end: Ssa, key_start: Ssa, key_count: Ssa) -> None:
        def by_query(view: View, memory: Memory | None = None) -> ByQuery:
            def stride(dim: DimExpr) -> Ssa | int:
                return kernel.stride(view.strides.get(dim, 0))

            memory = (memory or start_of(kernel, view)) + offsets(kernel, [view.strides], heads, head)[0]
            memory += row * stride(batch) + query_start * stride(op.queries)
            digits = [(dim.size, stride(dim)) for dim in reversed(members)]
            return ByQuery(memory, digits, stride(op.queries) + stride(op.padded[0]), stride(op.padded[1]))

        def pool(name: str, features: DimExpr) -> HeadMatrix:
            view = view_of(low, named[name])
            return HeadMatrix(
                as_multiplied(by_query(view).memory, op), kernel.stride(view.strides[op.keys]), 1, features.size
            )

        pages = contiguous_view(low, named["pages"], *named["pages"].type.without([batch]))
        columns = kernel.input(low[named["columns"]]).scalar().to_index()
        pools = pool("key", op.key_dim), pool("value", op.value_dim)
        timesteps = kernel.size(host.extent(op.keys))
        keys = PagedKeys(*pools, timesteps, by_query(pages).memory, columns, key_start, key_count)
        queries = by_query(contiguous_view(low, named["query"], op.key_dim))
        out = by_query(View(low[named["query"]], row_major(value.dims)), result)
        captured = [by_query(captured_view(low, each)) for each in op.captured(value.operands)]
        bounds = {name: by_query(view_of(low, named[name])) for name in KEY_RANGE if name in named}
        with kernel.loop(first, end, blocking.queries) as top:
            count = (end - top).min(blocking.queries)
            block = PagedQueries(kernel, blocking, buffers, top, count, keys, op.score, op.scale, captured)
            block.attend(replace(queries, memory=as_multiplied(queries.memory, op)), bounds, out)
            if narrow:
                with kernel.loop(top, top + count) as query:
                    narrow.write(place := out.at(query).memory, place.offset, op.value_dim.size)

    with (
        configured(kernel, is_needed=blocking.is_on_amx),
        kernel.loop(share.start // tokens, share.stop.ceildiv(tokens)) as head,
        kernel.loop(0, kernel.size(host.size(batch))) as row,
    ):
        start, count, *key_range = ((kernel.input(low[named[name]]) + row).scalar().to_index() for name in ROWS)
        first, end = ((each - head * tokens - start).max(0).min(count) * group for each in (share.start, share.stop))
        attend(head, row, start, first, end, *key_range)
    sizes = op.key_dim.size + op.value_dim.size
    flops = Amount(2 * sizes, [op.queries, op.padded[1], *heads, *members])
    written = kernel.dispatch([share.workgroups], flops, [Amount(4 * sizes, [batch, op.padded[1], *heads])])
    return narrow.keep_for(written) if narrow else written
