"""Rules for the ops that rearrange axes, or cut and join along them."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import sympy

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import positions as indices_along
from dimc.pytorch.positional import Positional, common_axes
from dimc.pytorch.rules.registry import AtenCall, require, rule

_NO_END = 2**31 - 1


@rule("permute")
def _permute(call: AtenCall, x: Positional, order: Sequence[int]) -> Positional:
    return Positional(x.tensor, [x.axes[at] for at in order])


@rule("expand")
def _expand(call: AtenCall, x: Positional, *_: Any, **__: Any) -> Positional:
    return Positional(x.tensor, call.axes(x.axes))


@rule("view.default _unsafe_view squeeze unsqueeze")
def _reshape(call: AtenCall, x: Positional, *_: Any) -> Positional:
    """Translate a reshape. Each run of axes whose size stays is merged, and then split."""
    old = [dim for dim in x.axes if dim]
    new = [size for size in call.shape if size != 1]
    tensor = x.tensor
    found: list[rf.Dim] = []
    generic = call.sizes.generic
    for before, after in _runs([generic(call.sizes.size(dim)) for dim in old], [*map(generic, new)]):
        dims = old[before]
        parts = dims
        if len(dims) > 1 or len(new[after]) > 1:
            parts = []
            for size in new[after]:
                parts.append(call.sizes.dim(size, [*old, *found, *parts]))
        if parts is not dims and any(dim in tensor.dims for dim in dims):
            tensor = rf.expand_dims(tensor, [dim for dim in dims if dim not in tensor.dims])
            whole = dims[0]
            if len(dims) > 1:
                tensor, whole = rf.merge_dims(tensor, dims=dims, out_dim=parts[0] if len(parts) == 1 else None)
            if len(parts) > 1:
                tensor = rf.split_dims(tensor, axis=whole, dims=parts, pad_to_multiples=False)
        found += parts
    remaining = iter(found)
    return Positional(tensor, [None if size == 1 else next(remaining) for size in call.shape])


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Pair up the shortest runs of axes of two shapes whose sizes have equal products."""
    require(math.prod(old) == math.prod(new) != 0, "this reshape")
    ends = {math.prod(new[:at]): at for at in range(len(new) + 1)}
    borders = [(at, ends[size]) for at in range(len(old) + 1) if (size := math.prod(old[:at])) in ends]
    return ((slice(start[0], stop[0]), slice(start[1], stop[1])) for start, stop in pairwise(borders))


def _from_start(call: AtenCall, place: Any, dim: rf.Dim | None, default: Any) -> Any:
    """A slice's border, counted from the start and kept within the axis."""
    size = call.sizes.size(dim)
    place = sympy.sympify(default if place is None else place)
    if place.is_number and place >= _NO_END:
        return call.number(size)
    if place.is_number and size.is_number:
        return slice(int(place), None).indices(int(size))[0]
    if place == 0:
        return 0
    length = call.number(size)
    number = rf.convert_to_tensor(call.number(place))
    return rf.clip_by_value(rf.where(number < 0, number + length, number), 0, length)


def _piece(call: AtenCall, x: Positional, at: int, start: Any, size: Any, step: int = 1) -> Positional:
    dim = x.axes[at]
    if size == call.sizes.size(dim):
        return x
    part = call.sizes.dim(size, x.axes)
    if dim is None or dim not in x.tensor.dims:
        return x.replacing(x.tensor, [at], [part])
    if step == 1 and isinstance(start, int) and size.is_number and dim.is_static():
        return x.replacing(rf.slice(x.tensor, axis=dim, start=start, size=part)[0], [at], [part])
    places = indices_along(part)
    places = places if step == 1 else places * step
    places = places if isinstance(start, int) and not start else places + start
    return x.replacing(rf.gather(x.tensor, indices=places, axis=dim), [at], [part])


@rule("slice")
def _slice(
    call: AtenCall, x: Positional, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Positional:
    return _piece(call, x, dim, _from_start(call, start, x.axes[dim], 0), call.shape[dim], step)


@rule("split_with_sizes")
def _split(call: AtenCall, x: Positional, sizes: Sequence[Any], dim: int = 0) -> list[Positional]:
    starts = accumulate(sizes, initial=0)
    return [
        _piece(call, x, dim, call.number(start), sympy.sympify(size))
        for size, start in zip(sizes, starts, strict=False)
    ]


@rule("select")
def _select(call: AtenCall, x: Positional, dim: int, index: Any) -> Positional:
    axis = x.axes[dim]
    if axis is None or axis not in x.tensor.dims:
        return x.without(x.tensor, [dim])
    return x.without(rf.gather(x.tensor, indices=_from_start(call, index, axis, 0), axis=axis), [dim])


@rule("slice_scatter")
def _slice_scatter(
    call: AtenCall, x: Positional, part: Positional, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Positional:
    first, stop = (_from_start(call, each, x.axes[dim], default) for each, default in ((start, 0), (end, _NO_END)))
    x, (axis,) = x.along(dim)
    own = call.sizes.dim(call.sizes.size(part.axes[dim]), x.axes)
    places = indices_along(axis)
    source = rf.cast(part.spread(x.replacing(x.tensor, [dim], [own]).axes, own), call.dtype)
    written = rf.gather(source, indices=(places - first) // step, axis=own)
    is_written = (places >= first) & (places < stop) & ((places - first) % step == 0)
    return Positional(rf.where(is_written, written, x.tensor), x.axes)


@rule("select_scatter")
def _select_scatter(call: AtenCall, x: Positional, part: Positional, dim: int, index: Any) -> Positional:
    place = _from_start(call, index, x.axes[dim], 0)
    x, (axis,) = x.along(dim)
    written = rf.cast(part.renamed(x.without(x.tensor, [dim]).axes), call.dtype)
    return Positional(rf.where(indices_along(axis) == place, written, x.tensor), x.axes)


@rule("cat")
def _cat(call: AtenCall, tensors: Sequence[Positional], dim: int = 0) -> Positional:
    at = dim % len(call.shape)
    parts = [each for each in tensors if len(each.axes) == len(call.shape) and call.sizes.size(each.axes[at]) != 0]
    others = common_axes(call.sizes, [[*each.axes[:at], *each.axes[at + 1 :]] for each in parts])
    pieces = []
    for each in parts:
        own = call.sizes.dim(call.sizes.size(each.axes[at]), others)
        pieces.append((rf.cast(each.spread([*others[:at], own, *others[at:]], own), call.dtype), own))
    joined, whole = rf.concat(*pieces, allow_broadcast=True)
    return Positional(joined, [*others[:at], whole, *others[at:]])


@rule("repeat")
def _repeat(call: AtenCall, x: Positional, counts: Sequence[Any]) -> Positional:
    x = Positional(x.tensor, [*[None] * (len(counts) - len(x.axes)), *x.axes])
    for at, (old, size) in enumerate(zip(x.axes, call.shape, strict=True)):
        if counts[at] != 1:
            new = call.sizes.dim(size, x.axes)
            tensor = x.tensor
            if old is not None and old in tensor.dims:
                tensor = rf.gather(tensor, indices=indices_along(new) % old.get_size_tensor(), axis=old)
            x = x.replacing(tensor, [at], [new])
    return x


@rule("flip")
def _flip(call: AtenCall, x: Positional, dims: Sequence[int]) -> Positional:
    tensor = x.tensor
    for axis in (x.axes[at] for at in dims):
        if axis is not None and axis in tensor.dims:
            tensor = rf.reverse_sequence(tensor, axis=axis)
    return Positional(tensor, x.axes)


@rule("pad constant_pad_nd")
def _pad(
    call: AtenCall, x: Positional, amounts: Sequence[Any], mode: Any = "constant", value: Any = None
) -> Positional:
    if not isinstance(mode, str):  # constant_pad_nd has no mode, so this is its value.
        return _pad(call, x, amounts, "constant", mode)
    pairs = {-1 - at: amounts[2 * at : 2 * at + 2] for at in range(len(amounts) // 2)}
    pairs = {at: pair for at, pair in pairs.items() if [*pair] != [0, 0]}
    x, axes = x.along(*pairs)
    padding = [(call.number(before), call.number(after)) for before, after in pairs.values()]
    fill = call.filled(value or 0).tensor if value else None
    padded, dims = rf.pad(x.tensor, axes=axes, padding=padding, mode=mode, value=fill)
    return x.replacing(padded, [*pairs], dims)
