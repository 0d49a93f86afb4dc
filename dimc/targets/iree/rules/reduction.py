"""Ops that reduce along dims."""

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.rounding import as_factor
from dimc.targets.common.emit.summation import is_long_sum
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree import workarounds
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import NAMES, rule, unless_empty


@rule
def _reduce(low: Lowering, op: ops.Reduce, value: Value) -> SsaTensor:
    identity = op.identity(value.dtype)
    (source,) = low.operands(value)
    if workarounds.rereads_gather(value, low.body):
        source = low.code.unfused(source)
    reduced = low.code.reduce(NAMES[op.kind], source, op.dims, identity)
    return unless_empty(low.code, reduced, op.dims, identity)


@rule
def _cumulate(low: Lowering, op: ops.Cumulate, value: Value) -> SsaTensor:
    """Lower a running sum.

    With more than one axis on each side of its own, IREE's scan asks for unbounded local memory.
    """
    code = low.code
    (source,) = low.operands(value)
    axis = source.dims.index(op.dim)
    groups = [group for group in (source.dims[:axis], (op.dim,), source.dims[axis + 1 :]) if group]
    flat = code.collapse(source, groups, [group[0] if len(group) == 1 else code.flat_dim(group) for group in groups])
    if is_long_sum("add", flat, [op.dim]):
        flat = code.unfused(code.convert(flat, "float64"))
    return code.expand(code.convert(code.cumulate(flat, op.dim), source.dtype), groups)


@rule
def _dot(low: Lowering, op: ops.Dot, value: Value) -> SsaTensor:
    """Lower a contraction.

    IREE takes a dynamic dot_general only as a product of true matrices, with one dim of each kind.
    """
    code = low.code
    left, right = (as_factor(code, each, op) for each in low.operands(value))
    shared, rows, columns = op.groups(left.dims, right.dims)
    if any(all(dim.dimension == 1 for dim in group) for group in (rows, columns, op.dims)):
        # The products are then no more than the elements of one operand, or of the result.
        products = code.map("multiply", left, right)
        return unless_empty(code, code.reduce("add", products, op.dims, 0), op.dims, 0) if op.dims else products
    code.limit_loop(op.dims, "a matmul")
    batch = [shared] if shared else []
    flat = {group: code.flat_dim(group) for group in (*batch, rows, columns, op.dims)}
    left, right = (
        code.collapse(tensor, groups, [flat[group] for group in groups])
        for tensor, groups in ((left, [*batch, rows, op.dims]), (right, [*batch, op.dims, columns]))
    )
    dims = [flat[group] for group in (*batch, rows, columns)]
    axes = "batching_dims = [0] x [0], contracting_dims = [2] x [1]" if shared else "contracting_dims = [1] x [0]"
    signature = f"({left.type}, {right.type}) -> {code.type_of(dims, value.dtype)}"
    result = code.define(f"stablehlo.dot_general {left}, {right}, {axes} : {signature}", dims, value.dtype)
    return unless_empty(code, code.expand(result, [*batch, rows, columns]), op.dims, 0)
