"""Ops that reach beyond a function's values: parameters, printing, and the sizes of dims."""

from dimc.errors import DimcError
from dimc.format import portable
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.xla.builder import HloTensor
from dimc.targets.xla.lowering import HloLowering, rule


@rule
def _read_parameter(low: HloLowering, op: ops.ReadParameter, value: Value) -> HloTensor:
    return low.code.convert(low.code.resize(low.parameter(op.name), op.dims), op.dtype)


@rule
def _store(low: HloLowering, op: ops.Store, value: Value) -> None:
    (x,) = low.operands(value)
    low.further_results.append((portable.PARAMETER + op.name, low.code.arrange(x, op.dims)))


@rule
def _print(low: HloLowering, op: ops.Print, value: Value) -> None:
    if low.body.home[value] is not low.body:
        raise DimcError("the xla target cannot print in a loop or a branch; return the tensor, and print it outside")
    (x,) = value.operands
    low.further_results.append((portable.PRINTED + op.label, low.code.arrange(low[x], x.dims)))


@rule
def _reserve(low: HloLowering, op: ops.Reserve, value: Value) -> None:
    """Emit nothing, since the function's entry has worked out all capacities."""


@rule
def _true_size(low: HloLowering, op: ops.TrueSize, value: Value) -> None:
    low.true_sizes[op.dim] = low[value.operands[0]]
