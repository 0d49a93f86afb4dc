"""The kernel that computes a parameter's new value together with those of its optimiser's state variables.

All results lie like the parameter, and the threads are those of a map kernel:

    for each of the thread's elements: compute all results, which share their steps, and store each
"""

from bisect import bisect_left

from dimc.ir import ops
from dimc.ir.graph import Value, postorder
from dimc.ir.kernels import Computes
from dimc.ir.ops.contraction import PRECISIONS
from dimc.targets.gpu.maps.chains import Chains
from dimc.targets.gpu.maps.kernel import THREADS, MapKernel
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.elements import is_source
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules import RULES

_MOST_BUFFERS = 14
_MOST_STORES = 6
_UPDATE = "update"  # Marks the kernel's results among a function's copies.


def lower_store(computes: Computes, low: Lowering, op: ops.Store, value: Value) -> None:
    """Lower the store of a parameter.

    The first of a run of stores of one shape launches the kernel, and IREE drops its own code for their values.
    """
    (own,) = value.operands
    chains = Chains.of(low, computes)
    if (low[own].ssa, _UPDATE) not in low.copies and len(results := _related(low, chains, value, op)) > 1:
        kernel = MapKernel(low, "update", THREADS, _steps(chains, results))
        outs = [Strided.output(low.code, op.dims, each.dtype, *([dim] for dim in op.dims)) for each in results]
        for at, elements in kernel.elements(results, op.dims):
            for out, element in zip(outs, elements, strict=True):
                kernel.store(out, element, *map(at.__getitem__, op.dims))
        written = kernel.dispatch_into(kernel.workgroups, outs)
        low.define(dict(zip(results, written, strict=True)))
        low.copies |= {(each.ssa, _UPDATE): each for each in written}
    RULES[ops.Store](low, op, value)


def _steps(chains: Chains, results: list[Value]) -> set[Value]:
    """The elementwise steps at the results' own size."""

    def is_inside(value: Value) -> bool:
        return isinstance(value.op, ops.Elementwise) and chains.is_step(value) and {*value.dims} == {*results[0].dims}

    reached = (each for root in results for each in postorder(root, lambda at: at.operands if is_inside(at) else ()))
    return {*filter(is_inside, reached)}


def _related(low: Lowering, chains: Chains, first: Value, op: ops.Store) -> list[Value]:
    """The values of the stores of one shape from this one on, as far as a dispatch has buffers for them."""
    position = low.body.position
    values = low.body.home[first].values
    start = bisect_left(values, position[first], key=position.__getitem__)
    results: list[Value] = []
    for store in values[start : start + _MOST_STORES]:
        if not (isinstance(store.op, ops.Store) and store.op.dims == op.dims and op.dims):
            break
        more = [*results, *store.operands]
        steps = _steps(chains, more)
        leaves = {each for step in steps for each in step.operands if not is_source(each)} - steps
        if more[-1] not in steps or more[-1].dtype not in PRECISIONS or len(leaves) + len(more) > _MOST_BUFFERS:
            break
        results = more
    return results
