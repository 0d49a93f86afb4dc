"""The forms that only Vulkan needs."""

import math
from collections.abc import Callable, Sequence

from dimc.errors import DimcError
from dimc.ir.dims import Dim
from dimc.ir.types import Scalar
from dimc.runtime.dtypes import INTEGERS
from dimc.targets.code import Size, Ssa
from dimc.targets.host import Position, product
from dimc.targets.tensors import Tensor, TensorCode


class VulkanCode(TensorCode):
    # lavapipe silently ends a shader's loops after 65,535 iterations in all.
    LONGEST_LOOP = 32768

    def map(self, name: str, *operands: Tensor | Scalar) -> Tensor:
        """SPIR-V has no log1p, and its stand-in loses all digits near 0; and x % inf is NaN there.

        An integer's remainder is taken of its absolute value, which the lowest integer does not have.
        """
        if name == "remainder" and any(isinstance(each, Tensor) and each.dtype in INTEGERS for each in operands):
            dividend, divisor = operands
            return self.map("subtract", dividend, self.map("multiply", self.map("divide", *operands), divisor))
        result, x = super().map(name, *operands), operands[0]
        if name == "log_plus_one" and isinstance(x, Tensor):
            series = x
            for power in range(6, 1, -1):
                series = self.map("multiply", x, self.map("add", self.map("multiply", series, (1 - power) / power), 1))
            return self.select(self.compare("lt", self.map("abs", x), 0.1), series, result)
        if name == "remainder":
            is_smaller = self.compare("lt", *(self.map("abs", each) for each in operands))
            return self.select(is_smaller, x, result)
        return result

    def concat(self, tensors: Sequence[Tensor], axis: int, whole: Dim) -> Tensor:
        """IREE makes one shader with a branch for each piece, and then takes like branches for the same."""
        return self.concat_by_insertion(tensors, axis, whole)

    def reduce(self, name: str, tensor: Tensor, dims: Sequence[Dim], identity: Scalar) -> Tensor:
        """Fused with its broadcast, a reduction over a middle axis is wrong at 32, 64 and 256 features."""
        if math.prod(map(_bound, dims)) <= self.LONGEST_LOOP:
            return self.unfused(super().reduce(name, tensor, dims, identity))
        for dim in sorted(dims, key=tensor.dims.index, reverse=True):
            stages = [dim]
            if _bound(dim) > self.LONGEST_LOOP:
                tensor, stages = self.in_chunks(tensor, dim, identity)
            for stage in stages:
                tensor = self.unfused(super().reduce(name, tensor, [stage], identity))
        return tensor

    def cumulate(self, tensor: Tensor, dim: Dim) -> Tensor:
        if _bound(dim) <= self.LONGEST_LOOP:
            return super().cumulate(tensor, dim)
        chunked, (within, chunks) = self.in_chunks(tensor, dim, 0)
        sums = super().cumulate(chunked, within)
        totals = super().cumulate(self.unfused(super().reduce("add", chunked, [within], 0)), chunks)

        def element(position: Position, _: Sequence[Ssa]) -> Ssa:
            def read(source: Tensor, at: dict[Dim, Ssa]) -> Ssa:
                return self.element(source, [at.get(each) or position(each) for each in source.dims])

            chunk = position(dim) // self.width(within)
            before = chunk.compare("gt", 0).select(read(totals, {chunks: chunk.max(1) - 1}), 0)
            return before + read(sums, {chunks: chunk, within: position(dim) % self.width(within)})

        return self.generate(tensor.dims, tensor.dtype, [], element)

    def scatter(self, combine: Callable[[Ssa, Ssa], Ssa], start: Tensor, places: Tensor, rows: Tensor) -> Tensor:
        (updates,), at_once = places.dims, super().scatter
        if _bound(updates) <= self.LONGEST_LOOP:
            return at_once(combine, start, places, rows)
        count = self.index(self.width(updates))

        def step(first: Ssa, so_far: Sequence[Ssa]) -> Sequence[Ssa]:
            chunk = self.new_dim((count - first).min(self.LONGEST_LOOP))
            pieces = (self.slice(each, updates, chunk, first) for each in (places, rows))
            return [self.handle(at_once(combine, self.held_by(so_far[0], start.dims, start.dtype), *pieces))]

        (result,) = self.fold(0, count, self.LONGEST_LOOP, [self.handle(start)], step)
        return self.held_by(result, start.dims, start.dtype)

    def in_chunks(self, tensor: Tensor, dim: Dim, identity: Scalar) -> tuple[Tensor, list[Dim]]:
        """The tensor with `dim` as two dims, each short enough for one loop."""
        width = self.index(self.width(dim))
        count = width.ceildiv(self.LONGEST_LOOP)
        chunks, within = self.new_dim(count), self.new_dim((width + count - 1) // count)
        length, filler = self.width(within), self.literal(identity, tensor.dtype)

        def element(position: Position, given: Sequence[Ssa]) -> Ssa:
            along = position(chunks) * length + position(within)
            read = self.element(
                tensor, [along.min(width - 1) if each == dim else position(each) for each in tensor.dims]
            )
            return along.compare("lt", width).select(read, given[0])

        dims = [new for each in tensor.dims for new in ((chunks, within) if each == dim else (each,))]
        return self.generate(dims, tensor.dtype, [filler], element), [within, chunks]

    def limit_loop(self, dims: Sequence[Dim], what: str) -> None:
        message = f"on Vulkan, {what} runs over at most {self.LONGEST_LOOP} elements"
        length: Size = product(map(self.width, dims))
        if math.prod(map(_bound, dims)) <= self.LONGEST_LOOP:
            return
        if isinstance(length, Ssa):
            self.require(length.compare("le", self.LONGEST_LOOP), message)
        else:
            raise DimcError(f"{message}, not {length}")


def _bound(dim: Dim) -> float:
    return dim.size if dim.is_static() else math.inf if dim.max is None else dim.max
