"""Constants, parameters, sizes and effects."""

from dimc.format.dtypes import FLOAT8
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import quoted
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree.lowering import globals
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import reader, rule


@rule
def _constant(low: Lowering, op: ops.Constant, value: Value) -> SsaTensor:
    return low.code.literal(op.value.array, value.dtype, op.dims)


@rule
def _iota(low: Lowering, op: ops.Iota, value: Value) -> SsaTensor:
    return low.code.iota(op.dim)


@rule
def _parameter(low: Lowering, op: ops.ReadParameter, value: Value) -> SsaTensor:
    buffer, panels = low.module.storage.places[op.name]
    if not panels and buffer.dtype != FLOAT8:
        return low.code.convert(low.code.relabel(low.load(buffer), op.dims), op.dtype)
    read = reader(low, value)
    return low.code.generate(op.dims, op.dtype, [], lambda position, _: read({dim: position(dim) for dim in op.dims}))


@rule
def _bind(low: Lowering, op: ops.Bind, value: Value) -> None:
    low.code.bind(op.dim, low.on_host(value.operands[0]).max(0).to_index())


@rule
def _length(low: Lowering, op: ops.Length, value: Value) -> SsaTensor:
    return low.code.splat(low.code.index(low.code.size(op.dim)).to_int32(), [], "int32")


@rule
def _check(low: Lowering, op: ops.Check, value: Value) -> None:
    low.code.require(low.holds(value.operands[0]), op.message)


@rule
def _print(low: Lowering, op: ops.Print, value: Value) -> None:
    (source,) = value.operands
    tensor = low.code.arrange(low[source], source.dims)
    low.code.effect(
        f"flow.tensor.trace {quoted(op.label)} = [{tensor} : {low.code.shaped_type(source.dims, source.dtype)}]"
    )


@rule
def _store(low: Lowering, op: ops.Store, value: Value) -> None:
    handle = low.code.handle(low.code.arrange(low[value.operands[0]], op.dims))
    low.code.effect(globals.storing(low.module.storage.places[op.name][0], handle))
