"""One kernel for all that lies between a layer's projections and its paged attention.

The queries are written as [token, heads, feature], and a pool is indexed by slot. The workgroups are divided among the
queries and the pools, and there is no loop. A thread has one element:

    compute the element from the projections
    store it at its token, or in a pool at its timestep's slot

It encodes the positions of the queries and the keys, rounds them, and writes the new timesteps into their pools.
"""

from collections.abc import Sequence
from dataclasses import replace

from dimc.format.dtypes import FLOATS
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value, postorder
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import is_computable
from dimc.targets.common.views import View
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.operands import Strided, output_view
from dimc.targets.gpu.tiled.elements import ElementKernel, is_source
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules import RULES

_THREADS = 256
_MOST_LOADED = 11  # A dispatch takes 16 buffers.
_LAYOUTS = ops.Broadcast | ops.Rename | ops.Slice | ops.Merge | ops.Split | ops.Concat


def lower_overwrite(low: Lowering, op: ops.Overwrite, value: Value) -> SsaTensor | None:
    """Lower the write into a pool, unless only paged attention reads it, which then does the write."""
    users = low.body.users[value]
    is_deferred = all(isinstance(each.op, ops.PagedAttention) and low.body.home[each] is low.body for each in users)
    return None if users and is_deferred else RULES[ops.Overwrite](low, op, value)


def prepare_factors(low: Lowering, op: ops.PagedAttention, value: Value, dtype: str) -> list[View]:
    """Launch the kernel, and return the query in this dtype and the two pools with their new timesteps."""
    host = low.code
    query, *pools = value.operands[: op.FACTOR_COUNT]
    writes = [each for each in dict.fromkeys(pools) if not low.has(each)]
    kernel = ElementKernel(low, "cache_writes", _THREADS, _inlined([query, *(each.operands[1] for each in writes)]))
    dims = [op.queries, *query.type.without([op.queries, op.key_dim]), op.key_dim]
    prepared = output_view(host, dims, dtype)
    parts: list[tuple[Value, Sequence[DimExpr], View, Value | None]] = [(query, dims, prepared, None)]
    for write in writes:
        pool, timesteps, index = write.operands
        tensor = low.pools.get(pool) or low[pool]
        parts.append((timesteps, [*index.dims, *pool.type.without([op.keys])], View.whole(tensor), index))

    workgroups: Size = 0
    outs = []
    for source, dims_in_order, view, slots in parts:
        outs.append(Strided.of_view(view, *([dim] for dim in view.tensor.dims)))
        number = (kernel.number - kernel.size(workgroups)) * _THREADS + kernel.thread
        with kernel.when(number.compare("ge", 0) & number.compare("lt", product(map(kernel.count, dims_in_order)))):
            at = {**kernel.position(number, dims_in_order)}
            element = kernel.element(source, at, {})
            if slots:
                at[op.keys] = kernel.clamped(kernel.element(slots, at, {}).max(0).to_index(), op.keys)
            kernel.store(outs[-1], element, *(at[dim] for dim in view.tensor.dims))
        workgroups += ceildiv(product(map(host.extent, dims_in_order)), _THREADS)
    queries, *written = kernel.dispatch_into(workgroups, outs)
    low.define(dict(zip(writes, written, strict=True)))
    # A pool is a buffer of its own.
    return [replace(View.whole(each), is_aligned=True) for each in (queries, *map(low.__getitem__, pools))]


def _inlined(roots: Sequence[Value]) -> set[Value]:
    """The layouts and the plain arithmetic behind these floats, unless that would load too many tensors."""
    values = {each for root in roots for each in postorder(root, lambda own: own.operands if _is_step(own) else ())}
    steps = {*filter(_is_step, values)}
    return steps if sum(not is_source(each) for each in values - steps) <= _MOST_LOADED else set()


def _is_step(value: Value) -> bool:
    if value.dtype not in FLOATS or any(dim.dimension == 0 for each in (value, *value.operands) for dim in each.dims):
        return False
    if isinstance(value.op, ops.Gather):  # Within a head, as a rotary encoding does. Any other may read a table.
        return all(dim.is_static() for index in value.operands[1:] for dim in index.dims)
    is_layout = isinstance(value.op, _LAYOUTS) and all(dim.is_static() for dim in value.op.named_dims())
    return is_layout or (isinstance(value.op, ops.Elementwise) and is_computable(value))
