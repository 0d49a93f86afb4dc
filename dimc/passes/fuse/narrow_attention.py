"""Gives attention narrow products in the quantized modes that quantize the inputs of layers."""

from collections.abc import Sequence
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.ir.kernels import KernelTable
from dimc.passes.fuse.fusion import Fusion


def narrow_attention(function: Block, kernels: KernelTable, quantization: str | None) -> Block:
    types = kernels[ops.Attention].input_types.get(quantization or "") if ops.Attention in kernels else None
    return _NarrowAttention(function, kernels, types).run() if types else function


class _NarrowAttention(Fusion):
    def __init__(self, old: Block, kernels: KernelTable, types: Sequence[str]) -> None:
        super().__init__(old, kernels, [])
        self._types = types

    def rewrite(self, value: Value) -> Value | None:
        # Attention to a cache waits for memory.
        if type(value.op) is not ops.Attention or value.op.operand_type in self._types:
            return super().rewrite(value)
        operands = [*map(self.new, value.operands)]
        narrow = replace(value.op, operand_type=self._types[0])
        return self.emit(value.op if self.refusal(narrow, operands) else narrow, *operands)
