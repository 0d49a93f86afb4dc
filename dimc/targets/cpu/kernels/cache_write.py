"""Copies new timesteps into their slots of a cache's pool, and narrows them on the way.

The pool is [slot, feature] and the timesteps are [token, feature], with contiguous features. Workers share the tokens:

    for each token: look up its slot
        for each vector of features: round it to the pool's dtype, and store it

IREE's own scatter runs on one worker, and takes long to compile in each layer.
"""

import math

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View, view_of
from dimc.targets.cpu.kernels.kernel import Kernel, floats
from dimc.targets.cpu.kernels.places import located
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount
from dimc.targets.iree.rules import RULES

_FEWEST_ELEMENTS = 16384  # The least work that repays another worker, or another share.


def lower(machine: Machine, low: Lowering, op: ops.Overwrite, value: Value) -> SsaTensor | None:
    host = low.code
    pool, timesteps, index = value.operands
    timesteps = timesteps.operands[0] if isinstance(timesteps.op, ops.Cast) else timesteps
    features = pool.dims[1:]
    length = math.prod(dim.size for dim in features)
    is_suited = timesteps.dtype == "float32" and pool.dtype in ("float32", "bfloat16") and length >= machine.lanes
    if not is_suited or pool not in low.pools:
        return RULES[ops.Overwrite](low, op, value)
    source = view_of(low, timesteps)
    if not source.is_contiguous(features):
        source = View.whole(host.arrange(low[timesteps], [*index.dims, *features]))

    kernel = Kernel(low, machine, "cache_write")
    out = kernel.overwriting(low.pools[pool])
    fewest = -(-_FEWEST_ELEMENTS // length)
    share = share_of(kernel, host.index(product(map(host.extent, index.dims))), fewest, fewest)
    count = kernel.size(product(map(host.size, index.dims)))  # The one element of an empty index holds garbage.
    with kernel.loop(share.start, share.stop.min(count)) as number:
        start, slot = located(kernel, [source, view_of(low, index)], index.dims, number)
        place = out + slot.scalar().max(0).to_index().min(kernel.size(host.extent(op.slots)) - 1) * length
        with kernel.loop(0, length, machine.lanes) as at:
            at = at.min(length - machine.lanes)  # The last vector overlaps the one before it.
            (place + at).set_vector(rounded((start + at).vector(), pool.dtype))
    return kernel.dispatch([share.workgroups], Amount(0, []), [floats(timesteps.dims)], [floats(timesteps.dims)])
