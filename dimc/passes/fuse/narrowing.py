"""Lets a kernel write 16-bit results if its readers would round them anyway, which halves the memory traffic."""

from dataclasses import replace

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.graph import Block, Op, Value, postorder
from dimc.ir.traits import Trait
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
        dtype = rounding_of(self.old, value) if is_fused and value.dtype == "float32" and self._gains(value) else None
        narrow = _giving(value.op, dtype) if dtype else None
        return self.emit(narrow if narrow and not self.refusal(narrow, operands) else value.op, *operands)

    def _gains(self, value: Value) -> bool:
        """Return whether narrowing pays.

        Decode attention in a later loop waits for memory, so it gains even where it must widen the numbers again.
        """
        readers = postorder(
            value, lambda each: self.old.users[each] if each is value or each.op.has(Trait.VIEW) else ()
        )
        kinds = {type(each.op) for each in readers if each is not value and not each.op.has(Trait.VIEW)}
        home = self.old.home
        is_cache = kinds == {ops.DecodeAttention} and any(home[each] is not home[value] for each in readers)
        return is_cache or self.kernels[type(value.op)].narrows_results


def _giving(op: Op, dtype: str) -> Op | None:
    match op:
        case ops.FusedLinear(argmax=False):
            return replace(op, epilogue=with_result_cast(op.epilogue, dtype))
        case ops.RowReduction():
            return replace(op, body=with_result_cast(op.body, dtype))
        case ops.AnyAttention():
            return replace(op, result_type=dtype)
    return None
