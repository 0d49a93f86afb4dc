"""Computes in one kernel the checks and sizes that the host waits for.

Most are reductions of the rows' lengths. IREE would launch a kernel for each, and copy each result on its own.
"""

from collections.abc import Callable, Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I1, I32
from dimc.targets.common.regions import compute, is_computable
from dimc.targets.gpu.operands import Digit, Strided
from dimc.targets.gpu.reductions import first_stage
from dimc.targets.gpu.tiled.workgroup import SharedScalars, Workgroup
from dimc.targets.iree.lowering.functions import Lowering

_THREADS = 128
_MOST_TENSORS = 14
_DEEPEST = 6
_COMBINERS: dict[str, Callable[[Ssa, Ssa], Ssa]] = {"sum": Ssa.__add__, "max": Ssa.max, "min": Ssa.min}


def to_host(low: Lowering, scalars: Sequence[Value]) -> list[Ssa]:
    leaves = dict.fromkeys(leaf for scalar in scalars for leaf in _leaves(scalar))
    read = {each for leaf in leaves for each in (_leaves(leaf.operands[0]) if _is_by_row(leaf) else [leaf])}
    if len(scalars) <= 1 or len(read) > _MOST_TENSORS:
        return low.code.to_host([low[each] for each in scalars])
    kernel = Workgroup(low, "scalars", _THREADS)
    slots = DimExpr(len(scalars))
    out = Strided.output(low.code, [slots], "int32", [slots])
    partials = kernel.shared_scalars(_THREADS, I32)
    known = {
        leaf: _reduce(kernel, partials, leaf) if _is_reduction(leaf) else kernel.load(Strided.of(low, leaf))
        for leaf in leaves
    }
    for slot, scalar in enumerate(scalars):
        result = _as_int32(compute(kernel, scalar, known, {}))
        with kernel.when(kernel.thread.compare("eq", 0)):
            kernel.store(out, result, slot)
    together = kernel.dispatch(1, out)
    return [low.code.element(together, [slot]) for slot in range(len(scalars))]


def _leaves(value: Value, depth: int = _DEEPEST) -> list[Value]:
    """What the value is a short elementwise function of."""
    if isinstance(value.op, ops.Constant) and not value.dims:
        return []
    if not depth or not is_computable(value) or any(each.dtype not in ("int32", "bool") for each in value.operands):
        return [value]
    return [*dict.fromkeys(leaf for each in value.operands for leaf in _leaves(each, depth - 1))]


def _is_reduction(value: Value) -> bool:
    return isinstance(value.op, ops.Reduce) and any(dim.is_dynamic() for dim in value.op.dims)


def _is_by_row(value: Value) -> bool:
    return _is_reduction(value) and len(value.operands[0].dims) == 1


def _as_int32(x: Ssa) -> Ssa:
    return x.convert("arith.extui", I32) if x.element == I1 else x


def _reduce(kernel: Workgroup, partials: SharedScalars, value: Value) -> Ssa:
    low = kernel.low
    op = value.op
    (source,) = value.operands
    assert isinstance(op, ops.Reduce)
    if _is_by_row(value):
        (rows,) = op.dims
        operands = {leaf: Strided.of(low, leaf, [rows]) for leaf in _leaves(source)}
    else:
        by_row, rows = first_stage(low.code, op, low[source])
        operands = {source: Strided(by_row, ((Digit(1, 1),),))}
    # Where another dim is empty, the first stage gave garbage.
    count = product(
        [low.code.size(rows), *(low.code.index(low.code.size(dim)).min(1) for dim in op.dims if dim != rows)]
    )
    combine = _COMBINERS[op.kind]

    def add_row(row: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
        known = {leaf: kernel.load(each, row) for leaf, each in operands.items()}
        return [combine(so_far[0], _as_int32(compute(kernel, source, known, {})))]

    def add_thread(thread: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
        return [combine(so_far[0], partials.load(thread))]

    identity = [kernel.constant(op.identity(value.dtype), I32)]
    (own,) = kernel.fori_loop(kernel.thread, kernel.size(count), _THREADS, identity, add_row)
    partials.store(kernel.thread, own)
    kernel.barrier()
    (result,) = kernel.fori_loop(0, kernel.size(count).min(_THREADS), 1, identity, add_thread)
    kernel.barrier()
    return result.compare("ne", 0) if value.dtype == "bool" else result
