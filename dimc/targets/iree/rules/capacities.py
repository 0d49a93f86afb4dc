"""The ops of a function over capacities."""

from collections.abc import Mapping, Sequence

from dimc.format.buckets import LEAST_STEP_BITS, STEPS_BITS
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value, postorder
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import rule

_ON_HOST = {"add": Ssa.__add__, "mul": Ssa.__mul__, "div": Ssa.__floordiv__, "max": Ssa.max, "min": Ssa.min}


@rule
def _reserve(low: Lowering, op: ops.Reserve, value: Value) -> None:
    """Compute a capacity on the host, and give it to its dim."""
    code = low.code
    known: dict[Value, Ssa] = {}

    def on_host(part: Value) -> Ssa:
        match part.op:
            case ops.Length(dim):
                return code.index(code.size(dim))
            case ops.Constant(number):
                return code.index(int(number.array))
            case ops.Binary(kind):
                return _ON_HOST[kind](*map(known.__getitem__, part.operands))
        raise NotImplementedError(f"{part} is no capacity")

    for part in postorder(value.operands[0], lambda each: each.operands):
        known[part] = on_host(part)
    code.root_sizes[op.dim.roots[0]] = known[value.operands[0]]


@rule
def _true_size(low: Lowering, op: ops.TrueSize, value: Value) -> None:
    low.true_sizes[op.dim] = value.operands[0]


@rule
def _raise(low: Lowering, op: ops.Raise, value: Value) -> None:
    low.code.require_status(low.on_host(value.operands[0]), op.messages)


@rule
def _resize(low: Lowering, op: ops.Resize, value: Value) -> SsaTensor:
    return resize(low.code, low[value.operands[0]], {op.old: op.new}, op.start)


def resize(code: TensorCode, source: SsaTensor, renamed: Mapping[DimExpr, DimExpr], start: int = 0) -> SsaTensor:
    """The elements from `start` on, along each of these dims. Beyond the source's end, its last one repeats."""
    last = {dim: code.index(code.extent(dim)) - 1 for dim in renamed}

    def element(position: Position, _: Sequence[Ssa]) -> Ssa:
        at = [(position(renamed[dim]) + start).min(last[dim]) if dim in last else position(dim) for dim in source.dims]
        return code.element(source, at)

    return code.generate([renamed.get(dim, dim) for dim in source.dims], source.dtype, [], element)


@rule
def _bucket(low: Lowering, op: ops.Bucket, value: Value) -> SsaTensor:
    return low.code.generate(value.dims, "int32", low.operands(value), lambda _, given: bucket_of(given[0]))


def bucket_of(size: Ssa) -> Ssa:
    last = size.max(1) - 1
    bits = size.like(32) - last.call("math.ctlz")
    step = size.like(1).call("arith.shli", bits.min(LEAST_STEP_BITS).max(bits - STEPS_BITS))
    return (last // step * step + step).max(size)
