"""Makes masking explicit: wherever an op would read padding, a `mask` op fills it as the op's roles ask."""

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Roles, Value, padding_to_fill
from dimc.ir.rewrite import Rewriter
from dimc.ir.types import Literal, Scalar


def mask(function: Block) -> Block:
    return _InsertMasks(function).run()


def missing_masks(operand: Value, roles: Roles) -> list[tuple[DimExpr, Scalar]]:
    """The padding that an op with these roles would read, and that does not yet hold the right value."""
    return [(dim, fill) for dim, fill in padding_to_fill(operand.type, roles) if not _is_filled(operand, dim, fill)]


def _is_filled(value: Value, dim: DimExpr, fill: Scalar) -> bool:
    filler = ops.Constant(Literal.of(fill, value.dtype))
    while isinstance(value.op, ops.Mask) and value.operands[1].op == filler:
        if value.op.dim == dim:
            return True
        value = value.operands[0]
    return False


class _InsertMasks(Rewriter):
    def rewrite(self, value: Value) -> Value:
        operands = []
        for operand, roles in zip(map(self.new, value.operands), value.roles(), strict=True):
            for dim, fill in missing_masks(operand, roles):
                operand = self.mask(operand, dim, fill)
            operands.append(operand)
        return self.emit(value.op, *operands)
