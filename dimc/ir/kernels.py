"""What the fuse pass knows of a target: the fused ops that it has kernels for, and their limits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from dimc.ir.graph import Op, Value
from dimc.ir.types import TensorType


class KernelLimits(Protocol):
    def refuses(self, op: Any, operands: Sequence[TensorType], /) -> str | None:
        """Why the kernel does not take this op, in words for `--explain`; None if it does."""

    def computes(self, step: Value, /) -> bool:
        """Whether an elementwise op can be part of the fused op's region."""

    def leaves_residual(self, op: Any, /) -> bool:
        """Whether a norm that follows had better add the residual, since this kernel would wait for it."""

    @property
    def narrows_results(self) -> bool:
        """Whether a result that all readers round had better be stored in 16 bits."""

    @property
    def input_types(self) -> Mapping[str, Sequence[str]]:
        """For some quantized modes, the types in which the kernel would rather have its inputs.

        It takes the first, unless the op has one of the others already.
        """


Computes = Callable[[Value], bool]
KernelTable = Mapping[type[Op], KernelLimits]


def refusal(kernels: KernelTable, op: Op, operands: Sequence[TensorType]) -> str | None:
    if type(op) not in kernels:
        return f"the target has no {op.mnemonic.replace('_', ' ')} kernel"
    return kernels[type(op)].refuses(op, operands)


def computes(kernels: KernelTable, kind: type[Op], step: Value) -> bool:
    return kind in kernels and kernels[kind].computes(step)
