"""The attention kernel for queries that each have keys of their own, as in a decoding step.

Keys and values are read from their cache in place, or through an indirection table. Features lie across the lanes.

for each group of queries that share their keys:
    for each block of keys: score, update each query's online softmax, and add the weighted values
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.attention import KEY_RANGE
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.rounding import needs_rounding
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View, row_major, view_of
from dimc.targets.cpu.kernels.attention.query_group import BLOCK_KEYS, SPAN_KEYS, KeyRows, Query, QueryGroup
from dimc.targets.cpu.kernels.attention.scores import ByPosition, ScoreFunction, captured_view
from dimc.targets.cpu.kernels.gather import tabulated
from dimc.targets.cpu.kernels.kernel import Kernel
from dimc.targets.cpu.kernels.places import contiguous_view, located, offsets
from dimc.targets.cpu.kernels.words.outputs import NarrowOutput
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.kernels.gathered import Indirect
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

_MOST_WORKGROUPS = 64
_MOST_SPAN_SUMS = 8192  # They lie on the stack.


def lower(machine: Machine, low: Lowering, op: ops.DecodeAttention, value: Value) -> SsaTensor:
    host = low.code
    named = op.named(value.operands)
    features = {"query": op.key_dim, "key": op.key_dim, "value": op.value_dim}
    indirect = {name: Indirect.of_frames(low, value, named[name], dim) for name, dim in features.items()}

    factors = {
        name: found.view if (found := indirect[name]) else contiguous_view(low, named[name], dim)
        for name, dim in features.items()
    }
    limits = {name: view_of(low, named[name]) for name in ("key_count", *KEY_RANGE) if name in named}
    captured = [captured_view(low, each) for each in op.captured(value.operands)]
    members = _sharing_dim(value.dims[:-1], [each for name, each in named.items() if name != "query"])
    tile = machine.decode_tile(members.size, most=max(_MOST_SPAN_SUMS // op.value_dim.size, 1))
    groups_per_row = members.size // tile.rows
    # With dynamic dims innermost, a prompt's tokens follow each other and find a head's keys in the CPU's cache.
    rows = sorted(value.type.without([members, op.value_dim]), key=DimExpr.is_dynamic)
    groups = host.index(product(map(host.extent, rows))) * groups_per_row
    together = groups.ceildiv(_MOST_WORKGROUPS)

    kernel = Kernel(low, machine, "decode_attention")
    out = kernel.output(value.dims)
    out_strides = row_major(value.dims)
    narrow = NarrowOutput.if_wanted(kernel, value, value.dims)
    has_spans = most_terms([op.keys]) > SPAN_KEYS and op.value_dim.size <= _MOST_SPAN_SUMS
    first = kernel.workgroup(0) * kernel.size(together)
    with kernel.loop(first, (first + kernel.size(together)).min(kernel.size(groups))) as number:
        row = number // groups_per_row
        first_member = number % groups_per_row * tile.rows

        def by_position(views: Sequence[View]) -> list[ByPosition]:
            found = []
            for place, view in zip(located(kernel, views, rows, row), views, strict=True):
                by_query, by_key = (kernel.stride(view.strides.get(dim, 0)) for dim in (members, op.keys))
                found.append(ByPosition(place + first_member * by_query, by_query, by_key))
            return found

        def vectors(name: str) -> KeyRows:
            (start,) = by_position([factors[name]])
            if needs_rounding(start.memory.dtype, op):  # As it is loaded, since a copy would be of the whole cache.
                start = replace(start, memory=replace(start.memory, rounded_to=op.operand_type))
            if not (found := indirect[name]):
                return KeyRows(start, features[name].size, None, 0)
            (frames,) = by_position([View.whole(tabulated(machine, low, found.table))])
            return KeyRows(start, features[name].size, frames, kernel.stride(found.frame_stride))

        given, keys, values = map(vectors, features)
        (out_start,) = offsets(kernel, [out_strides], rows, row)
        queries = [
            Query(
                features=given.start.memory + member * given.start.query_stride,
                out=out + out_start + (first_member + member) * kernel.stride(out_strides.get(members, 0)),
                scores=kernel.stack(BLOCK_KEYS),
                earlier=kernel.stack(values.features + machine.lanes) if has_spans else None,
            )
            for member in range(tile.rows)
        ]
        bounds = {name: each.bound(0) for name, each in zip(limits, by_position([*limits.values()]), strict=True)}
        count = bounds["key_count"].min(kernel.size(host.size(op.keys)))  # In padding, it may be anything.
        group = QueryGroup(kernel, op, tile, ScoreFunction(op.score, by_position(captured)), queries, keys, values)
        group.attend(bounds.get("first_key", 0), bounds.get("end_key", count).min(count), count.compare("gt", 0))
        if narrow:
            for query in queries:
                narrow.write(query.out, query.out.offset, values.features)
    flops = Amount(2 * (op.key_dim.size + op.value_dim.size), [*value.dims[:-1], op.keys])
    written = kernel.dispatch([groups.ceildiv(together)], flops)
    return narrow.keep_for(written) if narrow else written


def _sharing_dim(rows: Sequence[DimExpr], shared: Iterable[Value]) -> DimExpr:
    """The longest static dim along which the queries have all of `shared` in common, or else a new dim of size 1."""
    own = {dim for each in shared for dim in each.dims}
    candidates = [dim for dim in rows if dim.is_static() and dim not in own]
    return max(candidates, key=lambda dim: dim.size, default=DimExpr(1))
