"""Lets a kernel read slices, splits and broadcasts of a tensor in place, through strides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.targets.code import Size, Ssa
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.host import product
from dimc.targets.lowering import Lowering
from dimc.targets.tensors import Tensor, TensorCode


@dataclass(frozen=True)
class View:
    """An element lies at `offset` plus its position along each dim times that dim's stride. The host knows these."""

    tensor: Tensor
    offset: Size
    strides: Mapping[Dim, Size]

    @classmethod
    def whole(cls, code: TensorCode, tensor: Tensor) -> "View":
        return cls(tensor, 0, row_major(code, tensor.dims))

    def replaced(self, old: Dim, factors: Mapping[Dim, Size], start: int = 0) -> "View":
        kept = {dim: stride for dim, stride in self.strides.items() if dim != old}
        new = {dim: factor * self.strides[old] for dim, factor in factors.items()}
        return View(self.tensor, self.offset + start * self.strides[old] if start else self.offset, kept | new)


def view_of(low: Lowering, value: Value) -> View:
    match value.op:
        case ops.Rename(old, new):
            return view_of(low, value.operands[0]).replaced(old, {new: 1})
        case ops.Slice(whole, part, start):
            return view_of(low, value.operands[0]).replaced(whole, {part: 1}, start)
        case ops.Split(whole, parts):
            return view_of(low, value.operands[0]).replaced(whole, row_major(low.code, parts))
        case ops.Broadcast(dims):
            inner = view_of(low, value.operands[0])
            return View(inner.tensor, inner.offset, {dim: inner.strides.get(dim, 0) for dim in dims})
    return View.whole(low.code, low[value])


def located(kernel: Kernel, views: Sequence[View], dims: Sequence[Dim], number: Ssa) -> list[Memory]:
    """The place in each view of the `number`th position of `dims`, in row-major order."""
    distances = offsets(kernel, [view.strides for view in views], dims, number)
    return [
        kernel.input(view.tensor) + kernel.stride(view.offset) + far for view, far in zip(views, distances, strict=True)
    ]


def offsets(kernel: Kernel, layouts: Sequence[Mapping[Dim, Size]], dims: Sequence[Dim], number: Ssa) -> list[Size]:
    found: list[Size] = [0] * len(layouts)
    for dim in reversed(dims):
        width = kernel.size(kernel.low.code.width(dim))
        number, position = number // width, number % width
        found = [far + position * kernel.stride(each.get(dim, 0)) for far, each in zip(found, layouts, strict=True)]
    return found


def row_major(code: TensorCode, dims: Sequence[Dim]) -> dict[Dim, Size]:
    return {dim: product(map(code.width, dims[axis + 1 :])) for axis, dim in enumerate(dims)}
