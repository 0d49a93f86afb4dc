"""Lets a kernel write 16-bit results if its readers would round them anyway, which halves the memory traffic."""

from dataclasses import replace

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.graph import Block, Op, Value
from dimc.ir.uses import rounding_of
from dimc.passes.fuse.fusion import Fusion, operand_types
from dimc.passes.fuse.groups import with_result_cast


class NarrowResults(Fusion):
    @staticmethod
    def may_change(function: Block) -> bool:
        casts = {value.dtype for value in function.walk() if isinstance(value.op, ops.Cast)}
        return not (casts | operand_types(function)).isdisjoint(HALVES)

    def rewrite(self, value: Value) -> Value | None:
        operands = [*map(self.new, value.operands)]
        if isinstance(value.op, ops.Cast) and value.op.dtype == operands[0].dtype:
            return operands[0]
        is_fused = isinstance(value.op, ops.FusedLinear | ops.RowReduction | ops.AnyAttention)
        gains = is_fused and value.dtype == "float32" and self.kernels[type(value.op)].narrows_results
        dtype = rounding_of(self.old, value) if gains else None
        narrow = _giving(value.op, dtype) if dtype else None
        return self.emit(narrow if narrow and not self.refusal(narrow, operands) else value.op, *operands)


def _giving(op: Op, dtype: str) -> Op | None:
    match op:
        case ops.FusedLinear(argmax=False):
            return replace(op, epilogue=with_result_cast(op.epilogue, dtype))
        case ops.RowReduction():
            return replace(op, body=with_result_cast(op.body, dtype))
        case ops.AnyAttention():
            return replace(op, result_type=dtype)
    return None
