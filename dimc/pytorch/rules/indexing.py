"""Rules for the ops that read a tensor at indices."""

import math
from collections.abc import Sequence
from typing import Any

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import positions as indices_along
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.traits import Trait
from dimc.pytorch.positional import Positional, common_axes
from dimc.pytorch.rules.registry import CHECKED_ON_ENTRY, AtenCall, require, rule


def _read(source: rf.Tensor, axis: rf.Dim | None, places: rf.Tensor, *, is_checked: bool = False) -> rf.Tensor:
    if not is_checked:
        require_in_range(places, axis)
    return rf.gather(source, indices=places, axis=axis) if axis in source.dims else source


def require_in_range(places: rf.Tensor, axis: rf.Dim | None) -> None:
    """Check that the indices are in range.

    The frontend would clamp or drop such an index. PyTorch raises an error, so the call is refused here too.
    """
    if not _lies_within(places.value_in(current_trace()), (axis.dimension or 0) if axis else 1):
        length = axis.get_size_tensor() if axis else 1
        rf.assert_((places >= 0) & (places < length), "an index is out of range")


def _lies_within(places: Value, size: int) -> bool:
    """Whether the indices are sure to be below that size, as those from a model's own buffer of positions are."""
    if isinstance(places.op, ops.Constant):
        return bool(((places.op.value.array >= 0) & (places.op.value.array < size)).all())
    if isinstance(places.op, ops.Iota):
        return (places.op.dim.dimension or places.op.dim.max or math.inf) <= size
    only_moves = places.op.has(Trait.VIEW) or isinstance(places.op, ops.Gather | ops.Broadcast)
    return only_moves and _lies_within(places.operands[0], size)


@rule("embedding")
def _embedding(call: AtenCall, table: Positional, ids: Positional, *_: Any, **__: Any) -> Positional:
    return _index(call, table, [ids], wraps=False, is_checked=call.node.meta.get(CHECKED_ON_ENTRY, False))


@rule("index_select")
def _index_select(call: AtenCall, x: Positional, dim: int, index: Positional) -> Positional:
    return _index(call, x, [*[None] * (dim % len(x.axes)), Positional(index.tensor, index.axes or [None])], wraps=False)


@rule("index.Tensor _unsafe_index")
def _index(
    call: AtenCall, x: Positional, indices: Sequence[Positional | None], wraps: bool = True, is_checked: bool = False
) -> Positional:
    """Index by tensors.

    As in NumPy, the axes of the indices replace the indexed axes, or come first if those are not adjacent.
    """
    given = {at: each for at, each in enumerate(indices) if each}
    if any(each.tensor.dtype == "bool" for each in given.values()):
        require(len(given) == 1, "a mask beside another index")
        return _selected(x, *given.popitem())
    new = common_axes(call.sizes, [each.axes for each in given.values()])
    axes: list[rf.Dim | None] = []
    for dim in x.axes:
        axes.append(call.sizes.dim(call.sizes.size(dim), [*new, *x.axes, *axes]) if dim and dim in new else dim)
    tensor = x.renamed(axes)
    for at, index in given.items():
        places = index.renamed(new)
        if wraps:
            places = rf.where(places < 0, places + call.number(call.sizes.size(axes[at])), places)
        tensor = _read(tensor, axes[at], places, is_checked=is_checked)
    kept = [dim for at, dim in enumerate(axes) if at not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    return Positional(tensor, [*kept[:start], *new, *kept[start:]])


def _selected(x: Positional, start: int, mask: Positional) -> Positional:
    """The elements where the mask holds, along one axis in place of the mask's."""
    stop = start + len(mask.axes)
    x, dims = x.along(*range(start, stop))
    selected, kept = rf.masked_select(x.tensor, mask=mask.spread(dims, *dims), dims=dims)
    return Positional(selected, [*x.axes[:start], kept, *x.axes[stop:]])


@rule("unfold")
def _unfold(call: AtenCall, x: Positional, dim: int, size: int, step: int) -> Positional:
    x, (axis,) = x.along(dim)
    count = call.sizes.dim(call.shape[dim % len(x.axes)], x.axes)
    window = call.sizes.dim(call.shape[-1], [*x.axes, count])
    places = indices_along(count) * call.number(step) + indices_along(window)
    x = x.replacing(rf.gather(x.tensor, indices=places, axis=axis), [dim], [count])
    return Positional(x.tensor, [*x.axes, window])


@rule("diagonal")
def _diagonal(call: AtenCall, x: Positional, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Positional:
    x, (rows, columns) = x.along(dim1, dim2)
    along = call.sizes.dim(call.shape[-1], x.axes)
    tensor = rf.gather(x.tensor, indices=indices_along(along) + max(-offset, 0), axis=rows)
    x = x.without(rf.gather(tensor, indices=indices_along(along) + max(offset, 0), axis=columns), [dim1, dim2])
    return Positional(x.tensor, [*x.axes, along])


@rule("gather")
def _gather(call: AtenCall, x: Positional, dim: int, index: Positional, **_: Any) -> Positional:
    at = dim % len(x.axes)
    size = call.sizes.size
    is_alike = [size(own) == size(other) for own, other in zip(x.axes, index.axes, strict=True)]
    axes: list[rf.Dim | None] = []
    for place, own in enumerate(x.axes):
        is_shared = own is None or (place != at and is_alike[place])
        axes.append(own and index.axes[place] if is_shared else call.sizes.dim(size(own), [*index.axes, *axes]))
    tensor = _read(x.renamed(axes), axes[at], index.tensor)
    # Along another axis, the index may be shorter than the source.
    for own, other in zip(axes, index.axes, strict=True):
        if own is not None and own != other and own in tensor.dims:
            tensor = rf.gather(tensor, indices=indices_along(other) if other else 0, axis=own)
    return Positional(tensor, index.axes)
