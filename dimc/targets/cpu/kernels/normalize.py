"""The normalisation kernel: one pass over a row for each reduction, and a last one that writes the result."""

from collections.abc import Callable, Sequence

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.code import Size, Ssa
from dimc.targets.cpu.kernels.elementwise import Operand, compute
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.machine import Machine
from dimc.targets.lowering import Lowering
from dimc.targets.tensors import Tensor, product

_BLOCK_ELEMENTS = 16384
_PARTIAL_SUMS = 4  # Independent chains, so that a sum does not wait for each addition in turn.
_FOLDS: dict[str, tuple[Callable[[Ssa, Ssa], Ssa], str]] = {
    "sum": (Ssa.__add__, "add"),
    "max": (Ssa.max, "maximumf"),
    "min": (Ssa.min, "minimumf"),
}

Along = Callable[[Size, Ssa | None], Ssa]


def lower(machine: Machine, low: Lowering, op: ops.Normalize, value: Value) -> Tensor:
    host, columns = low.code, op.dim.size
    widest = max(low.operands(value), key=lambda tensor: len(tensor.dims))
    row_dims = [dim for dim in dict.fromkeys([*widest.dims, *value.dims]) if dim != op.dim]
    row_count, block_rows = host.index(product(map(host.width, row_dims))), max(_BLOCK_ELEMENTS // columns, 1)

    kernel = Kernel(low, machine, "normalize")
    tensors = zip(op.body.arguments, low.operands(value), strict=True)
    operands = {argument: Operand.of(kernel, tensor, row_dims, [op.dim]) for argument, tensor in tensors}
    (result,) = op.body.results
    out, first_row = kernel.output([*row_dims, *result.dims]), kernel.workgroup(0) * block_rows
    with kernel.loop(first_row, (first_row + block_rows).min(kernel.size(row_count))) as row:
        of_row = {argument: operand.load(row) for argument, operand in operands.items() if not operand.has_columns}

        def along(wanted: Value) -> Along:
            def at(column: Size, mask: Ssa | None) -> Ssa:
                loaded = {key: each.load(row, column, mask) for key, each in operands.items() if each.has_columns}
                return compute(kernel, wanted, of_row | loaded)

            return at

        for step in op.body.values:
            if isinstance(step.op, ops.Reduce):
                of_row[step] = _reduce(kernel, step.op, columns, along(step.operands[0]))
            elif not step.dims:
                compute(kernel, step, of_row)

        if result.dims:
            _write_row(kernel, out + row * columns, columns, along(result))
        else:
            (out + row).set_scalar(of_row[result])
    return kernel.dispatch([row_count.ceildiv(block_rows)])


def _write_row(kernel: Kernel, out: Memory, columns: int, elements: Along) -> None:
    whole = columns - columns % out.lanes
    with kernel.loop(0, whole, out.lanes) as column:
        (out + column).set_vector(elements(column, None))
    if whole < columns:
        mask = kernel.first_lanes(columns - whole)
        (out + whole).set_vector(elements(whole, mask), mask)


def _reduce(kernel: Kernel, op: ops.Reduce, columns: int, elements: Along) -> Ssa:
    (combine, across_lanes), lanes = _FOLDS[op.kind], kernel.machine.lanes
    identity, stride = kernel.splat(op.identity("float32")), _PARTIAL_SUMS * lanes

    def step(column: Ssa, partial: Sequence[Ssa]) -> list[Ssa]:
        return [combine(each, elements(column + chain * lanes, None)) for chain, each in enumerate(partial)]

    unrolled = columns - columns % stride
    total, *others = kernel.fold(0, unrolled, stride, [identity] * _PARTIAL_SUMS, step)
    for column in range(unrolled, columns, lanes):
        mask = kernel.first_lanes(columns - column) if columns - column < lanes else None
        others.append(mask.select(elements(column, mask), identity) if mask else elements(column, None))
    for other in others:
        total = combine(total, other)
    return kernel.across_lanes(across_lanes, total)
