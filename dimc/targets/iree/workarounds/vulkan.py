"""The forms that only Vulkan needs."""

import math
from collections.abc import Callable, Mapping, Sequence

from dimc.errors import DimcError
from dimc.format.dtypes import INTEGERS
from dimc.ir.dims import DimExpr
from dimc.ir.types import Scalar
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import Position, product
from dimc.targets.common.emit.remainder import exact_remainder
from dimc.targets.common.emit.summation import BLOCK, LONGEST_CHAIN, most_terms, staged_reduce
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode


class VulkanCode(TensorCode):
    # lavapipe silently ends a shader's loops after 65,535 iterations in all.
    LONGEST_LOOP = 32768

    HAS_FLOAT64 = False

    def map(self, name: str, *operands: SsaTensor | Scalar) -> SsaTensor:
        """SPIR-V has no log1p, and a driver may simplify its stand-in until no digit near 0 is left.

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
        """IREE makes one shader with a branch for each piece, and then takes like branches for the same."""
        return self.concat_by_insertion(tensors, axis, whole)

    def reduce(self, name: str, tensor: SsaTensor, dims: Sequence[DimExpr], identity: Scalar) -> SsaTensor:
        """Fused with its broadcast, a reduction over a middle axis is wrong at 32, 64 and 256 features."""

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

    def cumulate(self, tensor: SsaTensor, dim: DimExpr) -> SsaTensor:
        return self._cumulate(tensor, dim, most_terms([dim]))

    def _cumulate(self, tensor: SsaTensor, dim: DimExpr, terms: int) -> SsaTensor:
        block, longest = self._limits("add", tensor)
        if terms <= longest:
            return super().cumulate(tensor, dim)
        width = self.index(self.width(dim))
        blocks = self.new_dim(width.ceildiv(block))
        within = self.new_dim(width.min(block))

        def read(source: SsaTensor, position: Position, at: Mapping[DimExpr, Ssa]) -> Ssa:
            return self.element(source, [at.get(each) or position(each) for each in source.dims])

        def cut(position: Position, _: Sequence[Ssa]) -> Ssa:
            return read(tensor, position, {dim: (position(blocks) * block + position(within)).min(width - 1)})

        in_blocks = [new for each in tensor.dims for new in ((blocks, within) if each == dim else (each,))]
        sums = super().cumulate(self.generate(in_blocks, tensor.dtype, [], cut), within)
        last = self.index(self.width(within)) - 1
        by_block = [each for each in in_blocks if each != within]
        totals = self.generate(by_block, tensor.dtype, [], lambda position, _: read(sums, position, {within: last}))
        so_far = self._cumulate(self.unfused(totals), blocks, math.ceil(terms / block))

        def joined(position: Position, _: Sequence[Ssa]) -> Ssa:
            number = position(dim) // block
            before = number.compare("gt", 0).select(read(so_far, position, {blocks: number.max(1) - 1}), 0)
            return before + read(sums, position, {blocks: number, within: position(dim) % block})

        return self.generate(tensor.dims, tensor.dtype, [], joined)

    def scatter(
        self, combine: Callable[[Ssa, Ssa], Ssa], start: SsaTensor, places: SsaTensor, rows: SsaTensor
    ) -> SsaTensor:
        (updates,) = places.dims
        at_once = super().scatter
        if most_terms([updates]) <= self.LONGEST_LOOP:
            return at_once(combine, start, places, rows)
        count = self.index(self.width(updates))

        def step(first: Ssa, so_far: Sequence[Ssa]) -> Sequence[Ssa]:
            chunk = self.new_dim((count - first).min(self.LONGEST_LOOP))
            pieces = (self.slice(each, updates, chunk, first) for each in (places, rows))
            return [self.handle(at_once(combine, self.held_by(so_far[0], start.dims, start.dtype), *pieces))]

        (result,) = self.fori_loop(0, count, self.LONGEST_LOOP, [self.handle(start)], step)
        return self.held_by(result, start.dims, start.dtype)

    def limit_loop(self, dims: Sequence[DimExpr], what: str) -> None:
        message = f"on Vulkan, {what} runs over at most {self.LONGEST_LOOP} elements"
        length: Size = product(map(self.width, dims))
        if most_terms(dims) <= self.LONGEST_LOOP:
            return
        if isinstance(length, Ssa):
            self.require(length.compare("le", self.LONGEST_LOOP), message)
        else:
            raise DimcError(f"{message}, not {length}")
