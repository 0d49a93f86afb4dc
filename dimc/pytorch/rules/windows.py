"""Rules for convolutions and pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import positions as indices_along
from dimc.pytorch.positional import Positional
from dimc.pytorch.rules.registry import RULES, AtenCall, per_axis, require, rule


@rule("convolution")
def _convolution(
    call: AtenCall,
    x: Positional,
    weight: Positional,
    bias: Positional | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Positional:
    """Translate a convolution, which may be transposed or grouped."""
    count = len(x.axes) - 2
    positions = range(1, len(x.axes))
    x, (channels, *spatial) = x.along(*positions)
    _, inner, *taps = (rf.Dim(int(call.sizes.size(dim)), name="filter") for dim in weight.axes)
    out = call.sizes.dim(call.shape[1], x.axes)
    options: dict[str, Any] = {"in_dim": channels, "out_dim": out, "in_spatial_dims": spatial, "filter_size": taps}
    options |= {"strides": per_axis(stride, count), "bias": bias and bias.spread([out], out)}
    if not transposed:
        axes = [out, channels if groups == 1 else inner, *taps]
        options |= {"padding": per_axis(padding, count), "dilation_rate": per_axis(dilation, count), "groups": groups}
        result, dims = rf.conv(x.tensor, filter=weight.spread(axes, *axes), **options)
        return x.replacing(result, positions, [out, *dims])
    if groups > 1 or set(dilation) != {1}:
        options |= {"dilation_rate": per_axis(dilation, count), "groups": groups}
        result, dims = _spaced_convolution(call, x, weight, options, per_axis(padding, count))
        return x.replacing(result, positions, [out, *dims])
    axes = [channels, out, *taps]
    options |= {"bias": None}
    result, dims = rf.transposed_conv(x.tensor, filter=weight.spread(axes, *axes), padding="valid", **options)
    # PyTorch's padding crops this result, and its output padding extends it with zeros.
    for at, start in enumerate(per_axis(padding, count)):
        piece = call.sizes.dim(call.shape[2 + at], [*x.axes[:1], out, *dims])
        result, dims[at] = rf.slice(result, axis=dims[at], start=start, size=piece)
    return x.replacing(result + bias.renamed([out]) if bias else result, positions, [out, *dims])


def _spaced_convolution(
    call: AtenCall,
    x: Positional,
    weight: Positional,
    options: dict[str, Any],
    padding: Sequence[int],
) -> tuple[rf.Tensor, list[rf.Dim]]:
    """Transpose a convolution by mirroring its filter, and putting zeros between the frames of its input."""
    channels, out, taps, groups = (options[name] for name in ("in_dim", "out_dim", "filter_size", "groups"))
    group, inner, outer = (
        rf.Dim(each, name="filter") for each in (groups, channels.size // groups, out.size // groups)
    )
    filter = rf.split_dims(
        weight.spread([channels, outer, *taps], channels, outer, *taps), axis=channels, dims=[group, inner]
    )
    filter, _ = rf.merge_dims(filter, dims=[group, outer], out_dim=out)
    source = x.tensor
    spaced: list[rf.Dim] = []
    for at, (old, tap, stride) in enumerate(zip(options["in_spatial_dims"], taps, options["strides"], strict=True)):
        filter = rf.reverse_sequence(filter, axis=tap)
        reach = options["dilation_rate"][at] * (tap.size - 1)
        spaced.append(call.sizes.dim(call.shape[2 + at] + reach, [*x.axes, out, *spaced]))
        place = indices_along(spaced[at]) + padding[at] - reach
        is_frame = (place % stride == 0) & (place >= 0) & (place // stride < old.get_size_tensor())
        source = rf.where(is_frame, rf.gather(source, indices=place // stride, axis=old, clip_to_valid=True), 0)
    filter = filter if groups > 1 else rf.replace_dim(filter, in_dim=inner, out_dim=channels)[0]
    options = options | {"in_spatial_dims": spaced, "strides": 1}
    result, dims = rf.conv(source, filter=filter, padding="valid", **options)
    return result, [*dims]


def _pooled(
    call: AtenCall,
    x: Positional,
    count: int,
    mode: str,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> Positional:
    """Translate pooling. An average counts no padding."""
    positions = range(-count, 0)
    x, spatial = x.along(*positions)
    options: dict[str, Any] = {
        "pool_size": size,
        "strides": stride or size,
        "padding": padding,
        "dilation_rate": dilation,
    }
    options = {name: per_axis(each, count) for name, each in options.items()}
    source = x.tensor
    is_inside = rf.ones_like(source)
    if ceil_mode:  # The last window may reach beyond the padding.
        beyond = [(0, each) for each in options["strides"]]
        source, longer = rf.pad(source, axes=spatial, padding=beyond, value=-math.inf if mode == "max" else 0)
        is_inside, spatial = rf.pad(is_inside, axes=spatial, padding=beyond, out_dims=longer)
    result, dims = rf.pool(source, mode=mode, in_spatial_dims=spatial, **options)
    if ceil_mode and mode == "avg":
        result /= rf.pool(is_inside, mode=mode, in_spatial_dims=spatial, out_spatial_dims=dims, **options)[0]
    for at in positions if ceil_mode else ():
        result, dims[at] = rf.slice(result, axis=dims[at], size=call.sizes.dim(call.shape[at], [*x.axes, *dims]))
    return x.replacing(result, positions, dims)


def _max_pool(
    count: int,
    call: AtenCall,
    x: Positional,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Positional:
    return _pooled(call, x, count, "max", size, stride, padding, dilation, ceil_mode)


def _avg_pool(
    count: int,
    call: AtenCall,
    x: Positional,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Positional:
    require(divisor_override is None, "pooling with divisor_override")
    if count_include_pad and any(amounts := per_axis(padding, count)):
        x, spatial = x.along(*range(-count, 0))
        padded, dims = rf.pad(x.tensor, axes=spatial, padding=[(each, each) for each in amounts])
        x = x.replacing(padded, range(-count, 0), dims)
        padding = 0
    return _pooled(call, x, count, "avg", size, stride, padding, 1, ceil_mode)


def _adaptive_pool(mode: str, call: AtenCall, x: Positional, sizes: Sequence[Any]) -> Positional:
    """Translate adaptive pooling, one axis at a time: as a masked reduction, or a plain one for the size 1."""
    for at in range(-len(sizes), 0):
        x, (old,) = x.along(at)
        if call.shape[at] == 1:
            x = x.without(rf.reduce(x.tensor, mode=mode, axis=old), [at], keeps=True)
            continue
        new = call.sizes.dim(call.shape[at], x.axes)
        length, count = (dim.get_size_tensor() for dim in (old, new))
        start = indices_along(new) * length // count
        stop = rf.ceil_divide((indices_along(new) + 1) * length, count)
        is_inside = (indices_along(old) >= start) & (indices_along(old) < stop)
        if mode == "max":
            pooled = rf.reduce_max(rf.where(is_inside, x.tensor, -math.inf), axis=old)
        else:
            pooled = rf.matmul(x.tensor, rf.cast(is_inside, call.dtype), reduce=old) / rf.cast(stop - start, call.dtype)
        x = x.replacing(pooled, [at], [new])
    return x


def _adaptive_max_pool(call: AtenCall, x: Positional, sizes: Sequence[Any]) -> list[Positional]:
    require(not any(each.args[1] and each.users for each in call.node.users), "adaptive pooling that gives its indices")
    return [_adaptive_pool("max", call, x, sizes)]


for _count in (1, 2, 3):
    RULES[f"max_pool{_count}d"] = partial(_max_pool, _count)
    RULES[f"avg_pool{_count}d"] = partial(_avg_pool, _count)
    RULES[f"adaptive_avg_pool{_count}d"] = partial(_adaptive_pool, "mean")
    RULES[f"adaptive_max_pool{_count}d"] = _adaptive_max_pool
