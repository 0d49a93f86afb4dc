"""The workarounds that only Vulkan needs."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.format.dtypes import INTEGERS
from dimc.ir.dims import DimExpr
from dimc.ir.types import Scalar
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.remainder import exact_remainder
from dimc.targets.common.emit.summation import BLOCK, LONGEST_CHAIN, most_terms, staged_reduce
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode


class VulkanCode(TensorCode):
    """Emits tensor ops so that they avoid IREE's faults on Vulkan."""

    # lavapipe silently ends a shader's loops after 65,535 iterations in all.
    LONGEST_LOOP = 32768

    def map(self, name: str, *operands: SsaTensor | Scalar) -> SsaTensor:
        """Emit an elementwise op.

        SPIR-V has no log1p, and a driver may simplify its stand-in until no digit near 0 is left.

        An integer's remainder is taken of its absolute value, which the lowest integer does not have. A float's comes
        from the rounded quotient.
        """
        if name == "remainder" and any(isinstance(each, SsaTensor) and each.dtype in INTEGERS for each in operands):
            dividend, divisor = operands
            return self.map("subtract", dividend, self.map("multiply", self.map("divide", *operands), divisor))
        if name == "remainder":
            tensors = [each for each in operands if isinstance(each, SsaTensor)]
            dims = [*dict.fromkeys(dim for each in tensors for dim in each.dims)]
            return self.generate(dims, tensors[0].dtype, tensors, lambda _, pair: exact_remainder(*pair))
        result = super().map(name, *operands)
        x = operands[0]
        if name == "log_plus_one" and isinstance(x, SsaTensor):
            series = x
            for power in range(6, 1, -1):
                series = self.map("multiply", x, self.map("add", self.map("multiply", series, (1 - power) / power), 1))
            return self.select(self.compare("lt", self.map("abs", x), 0.1), series, result)
        return result

    def concat(self, tensors: Sequence[SsaTensor], axis: int, whole: DimExpr) -> SsaTensor:
        """Concatenate tensors.

        IREE makes one shader with a branch for each piece, and then takes like branches for the same.
        """
        return self.concat_by_insertion(tensors, axis, whole)

    def reduce(self, name: str, tensor: SsaTensor, dims: Sequence[DimExpr], identity: Scalar) -> SsaTensor:
        """Emit a reduction.

        Fused with its broadcast, a reduction over a middle axis is wrong at 32, 64 and 256 features.
        """

        def at_once(source: SsaTensor, along: Sequence[DimExpr]) -> SsaTensor:
            return self.unfused(TensorCode.reduce(self, name, source, along, identity))

        block, longest = self._limits(name, tensor)
        if most_terms(dims) <= longest:
            return at_once(tensor, dims)
        return staged_reduce(self, name, tensor, dims, identity, at_once, block=block, longest=longest)

    def _limits(self, name: str, tensor: SsaTensor) -> tuple[int, int]:
        """How many elements make a block, and how many need no blocks."""
        is_rounded = name == "add" and tensor.dtype not in INTEGERS
        return (BLOCK, LONGEST_CHAIN) if is_rounded else (self.LONGEST_LOOP, self.LONGEST_LOOP)

    def limit_loop(self, dims: Sequence[DimExpr], what: str) -> None:
        message = f"on Vulkan, {what} runs over at most {self.LONGEST_LOOP} elements"
        length: Size = product(map(self.extent, dims))
        if most_terms(dims) <= self.LONGEST_LOOP:
            return
        if isinstance(length, Ssa):
            self.require(length.compare("le", self.LONGEST_LOOP), message)
        else:
            raise DimcError(f"{message}, not {length}")
