"""Rewrites the products that no layer took.

A batch of matrix products gets its rows' lengths, so that it needs no masks and leaves out the padding. A segmented
product has no lowering of its own, and so multiplies by all experts.
"""

from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.passes.fuse.fusion import Fusion


class FuseProducts(Fusion):
    @staticmethod
    def may_change(function: Block) -> bool:
        return any(isinstance(value.op, ops.Dot | ops.SegmentedDot) for value in function.walk())

    def rewrite(self, value: Value) -> Value | None:
        if isinstance(op := value.op, ops.SegmentedDot):
            *factors, index = map(self.new, value.operands)
            return self.emit(ops.Gather((op.experts,)), self.emit(op.dense, *factors), index)
        if not isinstance(op, ops.Dot) or value.dtype != "float32":
            return super().rewrite(value)
        shared, rows, columns = op.groups(*(operand.dims for operand in value.operands))
        groups = [rows, columns, op.dims]
        ragged = [dim for group in groups for dim in group if dim.over]
        is_matrix = all(any(dim.dimension != 1 for dim in group) for group in groups)
        is_by_entry = all((dim,) in groups and set(dim.over) <= set(shared) for dim in ragged)
        is_tangled = any(set(dim.over) & set(op.dims) for dim in shared)
        # With one ragged dim of rows, packing does better.
        if not (is_matrix and is_by_entry) or is_tangled or not (len(ragged) > 1 or set(ragged) & set(op.dims)):
            return super().rewrite(value)
        product = ops.RaggedMatmul(op.dims, tuple(ragged), **op.arithmetic)
        operands = [*map(self.new, value.operands), *(self.emit(ops.Length(dim)) for dim in ragged)]
        if reason := self.refusal(product, operands):
            self.note(value, "product of ragged rows", reason)
            return super().rewrite(value)
        return self.emit(product, *operands)
