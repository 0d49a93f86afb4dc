"""Adding elements before and after each row."""

import itertools
from collections.abc import Callable, Sequence

from dimc.errors import DimcError, suggest
from dimc.frontend.core.arithmetic import broadcasting, clip_by_value, maximum, minimum
from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.index_arithmetic import Amount, as_index, dim_with, moved, positions
from dimc.frontend.core.overflow import checked
from dimc.frontend.core.ragged import as_dense
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor


def _reflected(index: Tensor, length: Tensor) -> Tensor:
    return length - 1 - abs(index % maximum(2 * length - 2, 1) - (length - 1))


# Where each mode reads a position that lies outside its row.
_PAD_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "constant": lambda index, length: index,
    "replicate": lambda index, length: clip_by_value(index, 0, length - 1),
    "reflect": _reflected,
    "circular": lambda index, length: index % length,
}


@broadcasting()
def pad(
    source: Tensor,
    *,
    axes: Sequence[Dim],
    padding: Sequence[tuple[Amount, Amount]],
    out_dims: Sequence[Dim] | None = None,
    mode: str = "constant",
    value: Operand | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """Add elements before and after each row. An amount is a number, a dim or an integer tensor, and may be negative.

    `mode` is "constant" (`value`, by default 0), "replicate", "reflect" or "circular". An empty row is padded with 0.
    """
    axes = as_dims(axes, "pad's axes")
    as_tensor(source).type.require(axes, "pad")
    if mode not in _PAD_MODES:
        raise DimcError(f"pad has no mode {mode!r}{suggest(mode, _PAD_MODES)}")
    if len(padding) != len(axes) or len(out_dims or axes) != len(axes) or any(len(pair) != 2 for pair in padding):
        raise DimcError("pad takes one (left, right) pair, and one of out_dims, for each of its axes")
    padded = []
    for axis, (left, right), out_dim in zip(axes, padding, out_dims or itertools.repeat(None), strict=False):
        if handle_dynamic_dims is False and axis.over and not (out_dim and out_dim.over):
            source, (axis,) = as_dense(source, [axis])
        padded.append(dim_with(_padded_lengths(axis, left, right), out_dim, "padded"))
        index = _PAD_MODES[mode](positions(padded[-1]) - as_index(left, "padding"), axis.get_size_tensor())
        source = moved(source, axis, index, padded[-1], 0 if value is None else value)
    return source, padded


def _padded_lengths(axis: Dim, left: Amount, right: Amount) -> Dim | Tensor:
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        amounts = as_index(left, "padding"), as_index(right, "padding")
        what = "the length of a padded row"
        grown = checked("add", axis.get_size_tensor(), maximum(*amounts), what)
        return maximum(checked("add", maximum(grown, 0), minimum(*amounts), what), 0)
    return axis + (left + right)
