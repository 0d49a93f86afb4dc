"""A sharded program's calls into dimc's runtime."""

from collections.abc import Sequence

from dimc.format.manifest import MESH_MODULE
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.support.collectives import KINDS
from dimc.targets.common.emit.code import Ssa, listed
from dimc.targets.common.emit.mlir_types import HANDLE, I32, Type
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import rule


def _call(low: Lowering, name: str, handles: Sequence[Ssa], numbers: Sequence[int], result: Type) -> Ssa:
    arguments = [*handles, *(low.code.constant(number, I32) for number in numbers)]
    signature = f"({listed(each.type for each in arguments)}) -> {result}"
    low.module.declarations[name] = f"func.func private @{MESH_MODULE}.{name}{signature}"
    return low.code.value(f"func.call @{MESH_MODULE}.{name}({listed(arguments)}) : {signature}", result)


@rule
def _mesh_index(low: Lowering, op: ops.MeshIndex, value: Value) -> SsaTensor:
    return low.code.splat(_call(low, "coordinate", [], [op.axis], I32), [], "int32")


@rule
def _collective(low: Lowering, op: ops.Collective, value: Value) -> SsaTensor:
    """Lower a collective to a call of the runtime."""
    code = low.code
    (source, *starts) = low.operands(value)
    numbers = [KINDS.index(op.kind), sum(1 << axis for axis in op.axes)]
    renamed = dict(zip(op.old, op.new, strict=True))
    dims = [renamed.get(dim, dim) for dim in source.dims]
    if not op.old and not low.module.has_capacities:
        return code.held_by(_call(low, "all_reduce", [code.handle(source)], numbers, HANDLE), dims, value.dtype)
    boxes: list[SsaTensor | Ssa] = []
    for side, its_starts in ((source.dims, starts[: len(op.old)]), (dims, starts[len(op.old) :])):
        start_of = dict(zip(op.old, its_starts, strict=True))
        boxes += [start_of.get(dim) or code.constant(0, I32) for dim in source.dims]
        boxes += [
            low[low.true_sizes[dim]] if dim in low.true_sizes else code.index(code.size(dim)).to_int32() for dim in side
        ]
    handles = [code.handle(source), code.handle(code.stack(boxes or [code.constant(0, I32)]))]
    if not low.module.has_capacities:
        return code.held_by(_call(low, "exchange", handles, numbers, HANDLE), dims, value.dtype)
    # The buffers are wider than the boxes, so the runtime fills one that has the result's capacities.
    handles.append(code.handle(code.allocate(dims, value.dtype)))
    filled = _call(low, "exchange_into" if op.old else "all_reduce_into", handles, numbers, HANDLE)
    return code.held_by(filled, dims, value.dtype)
