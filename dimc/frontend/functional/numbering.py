"""Numbers the elements of several dims in row-major order, with no holes where a dim is ragged."""

import math
from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.core.creation import cast, convert_to_tensor, full
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.index_arithmetic import divide, positions, read
from dimc.frontend.core.ragged import zero_padding
from dimc.frontend.core.tensor import Tensor, apply, as_tensor
from dimc.frontend.functional.reductions import cumsum, reduce_sum
from dimc.ir import ops
from dimc.ir.dims import unique, with_outer_dims


def are_nested(dims: Sequence[Dim]) -> bool:
    """Whether the lengths of one range over another, as those of `time` do over `batch`."""
    return any(outer in dims for dim in dims for outer in dim.over)


class Grid:
    """Every combination of positions along `dims`, which have these sizes: by default their lengths."""

    def __init__(self, dims: Sequence[Dim], sizes: Sequence[Tensor] | None = None) -> None:
        self.dims = dims
        self.sizes = sizes or [dim.get_size_tensor() for dim in dims]

    @broadcasting()
    def numbers(self) -> Tensor:
        number = positions(self.dims[0])
        for dim, size in zip(self.dims[1:], self.sizes[1:], strict=True):
            number = number * size + positions(dim)
        return number

    def coordinates(self, number: Tensor) -> dict[Dim, Tensor]:
        found = {}
        for dim, size in zip(self.dims[:0:-1], self.sizes[:0:-1], strict=True):
            number, found[dim] = divide(number, size)
        return {dim: found.get(dim, number) for dim in self.dims}


class Selection:
    """Numbers the elements along `dims` where a mask holds, or all that are no padding.

    The numbers start anew for each position along the mask's other dims.
    """

    def __init__(self, dims: Sequence[Dim], mask: Tensor | None = None) -> None:
        if not dims or (mask is not None and as_tensor(mask).dtype != "bool"):
            raise DimcError("a selection needs at least one dim, and a mask of dtype bool")
        held = with_outer_dims(unique([*(() if mask is None else mask.dims), *dims]), of=dims)
        chosen = cast(full(dims=held, fill_value=True if mask is None else mask), "int32")
        self.count = reduce_sum(chosen, axis=dims)
        widths = [convert_to_tensor(dim.get_dim_value_tensor()) for dim in dims]
        self._grid = Grid(dims, widths)
        self._flat = dims[0]
        if len(dims) > 1:
            self._flat = Dim(math.prod(dim.get_dim_value_tensor() for dim in dims), name="flat")
            chosen = read(zero_padding(chosen, dims), self._grid.coordinates(positions(self._flat)))
        self._so_far = cumsum(chosen, spatial_dim=self._flat)

    def numbers(self) -> Tensor:
        """Number the selected elements.

        An element that is not selected gets the number of the last selected one before it.
        """
        return read(self._so_far, {self._flat: self._grid.numbers()}) - 1

    def coordinates(self, number: Tensor) -> dict[Dim, Tensor]:
        return self._grid.coordinates(search_running_sum(self._so_far, self._flat, number))


def numbering(dims: Sequence[Dim]) -> Grid | Selection:
    return Selection(dims) if are_nested(dims) else Grid(dims)


def search_running_sum(sums: Tensor, dim: Dim, number: Tensor) -> Tensor:
    """The first position along `dim` at which `sums` exceeds `number`."""
    return apply(ops.SearchSorted(dim), sums, number)
