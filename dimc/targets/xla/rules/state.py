"""Ops that reach beyond a function's values: parameters, checks, printing, and the binding of dims."""

from dimc.errors import DimcError
from dimc.format import portable
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.xla.bounds.analysis import ROOM
from dimc.targets.xla.bounds.formulas import UNBOUNDED, Bound, without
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
def _check(low: HloLowering, op: ops.Check, value: Value) -> None:
    low.check(low[value.operands[0]], op.message)


@rule
def _print(low: HloLowering, op: ops.Print, value: Value) -> None:
    if low.body.home[value] is not low.body:
        raise DimcError("the xla target cannot print in a loop or a branch; return the tensor, and print it outside")
    (x,) = value.operands
    low.further_results.append((portable.PRINTED + op.label, low.code.arrange(low[x], x.dims)))


@rule
def _bind(low: HloLowering, op: ops.Bind, value: Value) -> None:
    code = low.code
    (size,) = low.operands(value)
    bound = low.bounds.binds[value]

    def is_within(limit: Bound) -> HloTensor:
        return code.compare("le", code.convert(size, "int64"), code.reshape(code.extent(limit), []))

    with_any_room = without(bound, ROOM)
    if with_any_room != UNBOUNDED:
        low.check(is_within(with_any_room), f"the size of {op.dim} exceeds the bound that the program gives it")
    if with_any_room != bound:
        low.check(is_within(bound), portable.OUT_OF_ROOM)
    # After a failed check the size may be anything, and the loops of some rules run to it.
    code.bind(op.dim.roots[0], code.select(low.is_fine, size, 0), bound)
