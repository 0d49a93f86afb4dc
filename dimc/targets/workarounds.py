"""What IREE 3.14 gets wrong, and the forms that it gets right. tests/targets/test_workarounds.py shows each fault."""

import math
from collections.abc import Callable, Sequence

from dimc.errors import DimcError
from dimc.ir.dims import Dim
from dimc.ir.types import Scalar, highest, lowest
from dimc.runtime.dtypes import FLOATS
from dimc.targets.code import Size, Ssa
from dimc.targets.host import Position, product
from dimc.targets.mlir_types import element_type
from dimc.targets.tensors import Tensor, TensorCode


def signed_power(code: TensorCode, base: Tensor, exponent: Tensor) -> Tensor:
    """IREE's power is exp(log(base) * exponent), which is NaN for a negative base and for 0 ** 0."""
    size = code.map("abs", base)
    magnitude = code.select(code.compare("eq", size, 1), 1, code.map("power", size, exponent))
    half = code.map("multiply", exponent, 0.5)
    is_whole, is_even = (code.compare("eq", code.map("floor", each), each) for each in (exponent, half))
    of_fraction = code.select(code.compare("eq", size, math.inf), magnitude, math.nan)
    of_negative = code.select(is_whole, code.select(is_even, magnitude, code.map("negate", magnitude)), of_fraction)
    return code.select(
        code.compare("eq", exponent, 0), 1, code.select(code.compare("lt", base, 0), of_negative, magnitude)
    )


def saturating_convert(code: TensorCode, source: Tensor, dtype: str) -> Tensor:
    """Converting NaN or a huge float is undefined in LLVM, and the result may become an index."""
    source = source if source.dtype == "float64" else code.convert(source, "float32")
    limit = -float(lowest(dtype))
    fits = code.compare("lt", code.map("abs", source), limit)
    converted = code.convert(code.select(fits, source, 0), dtype)
    converted = code.select(code.compare("ge", source, limit), highest(dtype), converted)
    return code.select(code.compare("le", source, -limit), lowest(dtype), converted)


def bounded_wave(code: TensorCode, name: str, angle: Tensor) -> Tensor:
    """IREE's sine and cosine lose a digit for each digit of the angle, and are infinite at 1e30."""
    turns = code.map("round_nearest_even", code.map("multiply", angle, 1 / math.tau))
    # 2 pi in pieces of few bits, whose products with `turns` are exact.
    rest = math.tau
    for bits in (5, 12, 19, 26, 60):
        piece = math.floor(rest * 2**bits) / 2**bits
        angle, rest = code.map("subtract", angle, code.map("multiply", turns, piece)), rest - piece
    return code.map(name, code.map("minimum", code.map("maximum", angle, -math.tau), math.tau))


def unshared_fill(code: TensorCode, value: Scalar, dims: Sequence[Dim], dtype: str) -> Tensor:
    """IREE merges two equal fills, and then lets a scatter overwrite the one buffer for both.

    It also folds the comparison of a fill into a fill of bits, for which a reduction asks for unbounded stack.
    """
    return code.splat(code.hidden(code.constant(value, element_type(dtype))), dims, dtype)


def sealed_rename(code: TensorCode, tensor: Tensor, dims: Sequence[Dim]) -> Tensor:
    """IREE takes a tensor's sizes from any of its uses, even from a branch in which alone two dims are equal."""
    return code.held_by(code.hidden(code.handle(tensor)), dims, tensor.dtype)


class CpuCode(TensorCode):
    """The forms that only the CPU needs."""

    # The runtime's pool is made of slabs. It looks for free space in five of them, and else adds one, for good.
    SLAB_BYTES, LARGE_BYTES = 2**26, 2**22

    def capacity(self, frames: Ssa, frame_bytes: Size) -> Ssa:
        """A large cache outgrows a slab, and so stays out of the pool. Its untouched pages take no memory."""
        beyond_slab = self.index(self.SLAB_BYTES) // frame_bytes + 1
        return (frames * frame_bytes).compare("ge", self.LARGE_BYTES).select(frames.max(beyond_slab), frames)


class VulkanCode(TensorCode):
    """The forms that only Vulkan needs."""

    # lavapipe silently ends a shader's loops after 65,535 iterations in all.
    LONGEST_LOOP = 32768

    def map(self, name: str, *operands: Tensor | Scalar) -> Tensor:
        """SPIR-V has no log1p, and its stand-in loses all digits near 0; and x % inf is NaN there."""
        result, x = super().map(name, *operands), operands[0]
        if name == "log_plus_one" and isinstance(x, Tensor):
            series = x
            for power in range(6, 1, -1):
                series = self.map("multiply", x, self.map("add", self.map("multiply", series, (1 - power) / power), 1))
            return self.select(self.compare("lt", self.map("abs", x), 0.1), series, result)
        if name == "remainder" and result.dtype in FLOATS:
            is_smaller = self.compare("lt", *(self.map("abs", each) for each in operands))
            return self.select(is_smaller, x, result)
        return result

    def concat(self, tensors: Sequence[Tensor], axis: int, whole: Dim) -> Tensor:
        """IREE makes one shader with a branch for each piece, and then takes like branches for the same."""
        dims, start = [*tensors[0].dims[:axis], whole, *tensors[0].dims[axis + 1 :]], 0
        joined = self.empty(dims, tensors[0].dtype)
        for piece in tensors:
            joined = self.insert(joined, piece, axis, start)
            start += piece.dims[axis].size
        return joined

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
        if isinstance(length, Ssa):
            self.require(length.compare("le", self.LONGEST_LOOP), message)
        elif length > self.LONGEST_LOOP:
            raise DimcError(f"{message}, not {length}")


def _bound(dim: Dim) -> float:
    return dim.size if dim.is_static() else math.inf if dim.max is None else dim.max
