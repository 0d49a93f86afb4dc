"""A tensor with PyTorch's numbered axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dimc.frontend as rf
from dimc.pytorch.sizes import SymbolicSizes

Axes = Sequence[rf.Dim | None]


@dataclass(frozen=True)
class Positional:
    """A tensor whose dims have PyTorch's positions.

    An axis of size 1 has None for its dim. `tensor` may lack the dims along which it is constant, and may also have
    the batch dim, which is none of the `axes`.
    """

    tensor: rf.Tensor
    axes: Axes

    def along(self, *positions: int) -> tuple["Positional", list[rf.Dim]]:
        """Return this tensor with a dim for each of these axes, and those dims."""
        axes = [*self.axes]
        tensor = self.tensor
        for at in positions:
            dim = axes[at] or rf.Dim(1, name="one")
            axes[at] = dim
            tensor = tensor if dim in tensor.dims else rf.expand_dim(tensor, dim)
        return Positional(tensor, axes), [*filter(None, (axes[at] for at in positions))]

    def renamed(self, axes: Axes) -> rf.Tensor:
        """Return the tensor with its last axes renamed to these dims. An axis of size 1 still gets no dim."""
        pairs = zip(reversed(self.axes), reversed(axes), strict=False)
        changes = [(old, new) for old, new in pairs if old is not None and old in self.tensor.dims and old != new]
        tensor = self.tensor
        if any(new in tensor.dims for _, new in changes):  # Two may swap their names.
            for number, (old, new) in enumerate(changes):
                tensor, alias = rf.replace_dim(tensor, in_dim=old)
                changes[number] = alias, new
        for old, new in changes:
            tensor = rf.replace_dim(tensor, in_dim=old, out_dim=new)[0] if new else rf.squeeze(tensor, old)
        return tensor

    def spread(self, axes: Axes, *needed: rf.Dim) -> rf.Tensor:
        """Return the tensor as `renamed` does, broadcast to the `needed` dims."""
        tensor = self.renamed(axes)
        return rf.expand_dims(tensor, [dim for dim in needed if dim not in tensor.dims])

    def replacing(self, tensor: rf.Tensor, positions: Sequence[int], dims: Axes) -> "Positional":
        """Wrap a result whose axes are these, except for new `dims` at these positions."""
        axes = [*self.axes]
        for at, dim in zip(positions, dims, strict=True):
            axes[at] = dim
        return Positional(tensor, axes)

    def without(self, tensor: rf.Tensor, positions: Sequence[int], *, keeps: bool = False) -> "Positional":
        """Drop the axes at these positions. With `keeps`, the axes stay with the size 1."""
        if keeps:
            return self.replacing(tensor, positions, [None] * len(positions))
        gone = {at % len(self.axes) for at in positions}
        return Positional(tensor, [dim for at, dim in enumerate(self.axes) if at not in gone])


def common_axes(sizes: SymbolicSizes, operands: Sequence[Axes], taken: Axes = ()) -> list[rf.Dim | None]:
    """Return the axes that NumPy's broadcasting gives these operands. Earlier operands keep their dims if they can."""
    axes: list[rf.Dim | None] = [None] * max(map(len, operands), default=0)
    for own in operands:
        for at, dim in enumerate(own, len(axes) - len(own)):
            if dim and not axes[at]:
                axes[at] = sizes.dim(sizes.size(dim), [*axes, *taken]) if dim in (*axes, *taken) else dim
    return axes


def broadcast(sizes: SymbolicSizes, operands: Sequence[Any]) -> tuple[list[Any], Axes]:
    """Rename the operands to common dims, and return them with their result's axes. Numbers stay as they are."""
    tensors = sorted(
        (each for each in operands if isinstance(each, Positional)), key=lambda each: -len(each.tensor.dims)
    )
    axes = common_axes(sizes, [each.axes for each in tensors])
    return [each.renamed(axes) if isinstance(each, Positional) else each for each in operands], axes
