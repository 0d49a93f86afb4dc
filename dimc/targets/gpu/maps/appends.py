"""The kernel that appends a timestep to a tensor that grows in place, or those of a layer's keys and values at once.

The tensor's backing is [timestep, other dims]. A thread has a few elements of the new timestep:

    for each of its elements: compute it from the leaves of its chain, and store it at its row's length
"""

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.kernels import Computes
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.maps.chains import DTYPES, Chains
from dimc.targets.gpu.maps.kernel import THREADS, MapKernel
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.elements import is_source
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules import RULES
from dimc.targets.iree.rules.growth import reserve_for


def lower_append(computes: Computes, low: Lowering, op: ops.Append, value: Value) -> SsaTensor | None:
    """Lower an append, together with the next one at the same place if one kernel can do both."""
    if value.dtype not in DTYPES or len(value.dims) < 2:
        return RULES[ops.Append](low, op, value)
    lengths = value.operands[2]
    chains = Chains.of(low, computes)
    appends = [value]
    if (partner := _next_alike(low, value)) and _is_at_hand(low, chains, value, partner):
        appends.append(partner)
    kernel = MapKernel(low, "append", THREADS, chains.behind(low, value, *(each.operands[1] for each in appends)))
    outs = []
    for append in appends:
        backing = reserve_for(low, op, append)
        _, *dims = backing.dims
        outs.append(Strided.of_view(View.whole(backing), *([dim] for dim in backing.dims)))
        for at, (element,) in kernel.elements([append.operands[1]], dims):
            step = kernel.element(lengths, at, {}).max(0).to_index().min(kernel.count(op.axis))
            kernel.store(outs[-1], element, step, *map(at.__getitem__, dims))
    written = kernel.dispatch_into(kernel.workgroups, outs)
    low.define({append: low.code.prefix(each, op.longer) for append, each in zip(appends, written, strict=True)})
    return None


def _next_alike(low: Lowering, append: Value) -> Value | None:
    """The next append at the same place, if the tensor that it extends is there already and has no other reader."""
    body = low.body
    lengths = append.operands[2]
    alike = (each for each in body.users[lengths] if each.op == append.op and each.type == append.type)
    later = next((each for each in alike if body.position[each] > body.position[append]), None)
    if not later or body.home[later] is not body.home[append] or later.operands[2] is not lengths:
        return None
    earlier = later.operands[0]
    return later if low.has(earlier) and not low.has(later) and body.users[earlier] == [later] else None


def _is_at_hand(low: Lowering, chains: Chains, append: Value, partner: Value) -> bool:
    """Return whether all that the partner's timestep reads has been lowered already, so that it can be computed now."""
    timesteps = append.operands[1], partner.operands[1]
    inlined = chains.behind(low, append, *timesteps)
    read = {*timesteps, *(operand for step in inlined for operand in step.operands)} - inlined
    ahead = (each for each in inlined if not low.has(each))
    is_sized = all(dim.is_static() or dim in timesteps[0].dims for each in ahead for dim in each.dims)
    return is_sized and all(low.has(each) or is_source(each) for each in read)
