"""Rules for convolutions, pooling and resampling."""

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
    require(groups == 1 and set(dilation) == {1}, "a transposed convolution with groups or dilation")
    axes = [channels, out, *taps]
    options |= {"bias": None}
    result, dims = rf.transposed_conv(x.tensor, filter=weight.spread(axes, *axes), padding="valid", **options)
    # PyTorch's result is a piece of that one, which may go on with zeros.
    for at, start in enumerate(per_axis(padding, count)):
        piece = call.sizes.dim(call.shape[2 + at], [*x.axes[:1], out, *dims])
        result, dims[at] = rf.slice(result, axis=dims[at], start=start, size=piece)
    return x.replacing(result + bias.renamed([out]) if bias else result, positions, [out, *dims])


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
    """An average counts no padding."""
    require(not ceil_mode or mode == "max", "average pooling with ceil_mode")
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
    if ceil_mode:  # The last window may reach beyond the padding.
        beyond = [(0, each) for each in options["strides"]]
        source, spatial = rf.pad(source, axes=spatial, padding=beyond, value=-math.inf)
    result, dims = rf.pool(source, mode=mode, in_spatial_dims=spatial, **options)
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


def _adaptive_avg_pool(call: AtenCall, x: Positional, sizes: Sequence[Any]) -> Positional:
    """A weighted sum along each axis, unless it is a plain mean."""
    for at in range(-len(sizes), 0):
        x, (old,) = x.along(at)
        if call.shape[at] == 1:
            x = x.without(rf.reduce_mean(x.tensor, axis=old), [at], keeps=True)
            continue
        new = call.sizes.dim(call.shape[at], x.axes)
        length, count = (dim.get_size_tensor() for dim in (old, new))
        start = indices_along(new) * length // count
        stop = rf.ceil_divide((indices_along(new) + 1) * length, count)
        is_inside = (indices_along(old) >= start) & (indices_along(old) < stop)
        total = rf.matmul(x.tensor, rf.cast(is_inside, call.dtype), reduce=old)
        x = x.replacing(total / rf.cast(stop - start, call.dtype), [at], [new])
    return x


def _resampled(mode: str, call: AtenCall, x: Positional, sizes: Sequence[Any] | None, *options: Any) -> Positional:
    *aligns, factors = options
    for at in range(2, len(x.axes)):
        x, (old,) = x.along(at)
        amount = {"scale_factor": factors[at - 2]} if factors else {"size": call.sizes.dim(call.shape[at], x.axes)}
        result, new = rf.interpolate(x.tensor, axis=old, mode=mode, align_corners=any(aligns), **amount)
        x = x.replacing(result, [at], [new])
    return x


for _count, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    RULES[f"max_pool{_count}d"] = partial(_max_pool, _count)
    RULES[f"avg_pool{_count}d"] = partial(_avg_pool, _count)
    RULES[f"adaptive_avg_pool{_count}d"] = _adaptive_avg_pool
    RULES[f"upsample_nearest{_count}d.vec"] = partial(_resampled, "nearest")
    RULES[f"upsample_{_linear}{_count}d.vec"] = partial(_resampled, "linear")
