"""Quantizes a weight to integers or to float8. It needs no calibration data."""

import math
from collections.abc import Sequence

import numpy as np

from dimc.format.dtypes import FLOAT8, Array, numpy_dtype
from dimc.ir.ops.contraction import GROUP_SIZE, LANE_NORM, LARGEST_FLOAT8, largest_lane_square

_LARGEST = 127
_STEPS = 15  # Between the lowest and the highest of the 4-bit levels.
_LOWEST = -8
# Each group tries these multiples of the scale that would just span it, and keeps the one with the least error.
_STRETCHES = (0.94, 0.97, 1.0, 1.03)
_GROUPS_AT_ONCE = 2048  # They stay in the cache.
# Each channel of float8s tries these multiples of the levels that would just span it.
_SHRINKS = np.exp2(-np.arange(64, dtype=np.float32) / 64)
_SIGNIFICAND_BITS = 9


def to_8_bits(weight: Array, axes: Sequence[int], grouped: Sequence[int] = ()) -> tuple[Array, Array]:
    """Return the levels, and a scale for each channel. A channel's elements lie along `axes`.

    Along the `grouped` ones among those, the levels meet groups of int8 inputs, and so stay within `LANE_NORM`.
    """
    scale = np.abs(weight).max(tuple(axes), keepdims=True) / np.float32(_LARGEST)
    levels = weight / np.where(scale > 0, scale, 1)
    for axis in grouped:
        norms = np.expand_dims(np.sqrt(largest_lane_square(np.moveaxis(levels, axis, -1))), axis)
        excess = np.maximum(norms.max(tuple(axes), keepdims=True) / np.float32(LANE_NORM), 1)
        levels /= excess
        scale *= excess
    return np.rint(levels).clip(-_LARGEST, _LARGEST).astype(np.int8), scale.squeeze(tuple(axes))


def to_float8(weight: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """Like `to_8_bits`, but the levels are float8s, and each channel takes the scale with the least error."""
    scale = np.abs(weight).max(tuple(axes), keepdims=True) / np.float32(LARGEST_FLOAT8)
    scale /= _best_shrinks(weight / np.where(scale > 0, scale, 1), scale.shape)
    levels = (weight / np.where(scale > 0, scale, 1)).clip(-LARGEST_FLOAT8, LARGEST_FLOAT8)
    return levels.astype(numpy_dtype(FLOAT8)), scale.squeeze(tuple(axes))


def _best_shrinks(levels: Array, channels: Sequence[int]) -> Array:
    """Choose for each channel the factor in `_SHRINKS` that gives the least error.

    A float's relative error depends on its significand alone, so one histogram of those rates all the factors.
    """
    bins = 2**_SIGNIFICAND_BITS
    dropped = 23 - _SIGNIFICAND_BITS
    starts = np.arange(math.prod(channels)).reshape(channels) * bins
    places = starts + (levels.view(np.int32) + 2 ** (dropped - 1) >> dropped & bins - 1)
    squares = np.bincount(places.ravel(), np.square(levels).ravel(), starts.size * bins).reshape(-1, bins)
    shrunk = (1 + np.arange(bins)[:, None] / bins) * _SHRINKS
    errors = np.square(shrunk.astype(numpy_dtype(FLOAT8)).astype(np.float64) / shrunk - 1)
    best: Array = _SHRINKS[(squares @ errors).argmin(1)].reshape(channels)
    return best


def to_4_bits(weight: Array, axes: Sequence[int]) -> tuple[Array, Array, Array, Array]:
    """The levels, each channel's scale, and each group's scale and zero point. Groups lie along the last of `axes`.

    An element is `(level - zero point) * group scale * channel scale`, and all but the last are small integers.
    """
    inner = range(-len(axes), 0)
    by_channel = np.moveaxis(weight, axes, inner)
    channels = by_channel.shape[: -len(axes)]
    # With the members of a group first, each reduction over them is a few long vector operations.
    groups = np.ascontiguousarray(by_channel.reshape(-1, GROUP_SIZE).T)
    low = groups.min(0, initial=0)
    high = groups.max(0, initial=0)
    spans = (high / _STEPS - low / _STEPS).reshape(*channels, -1)
    scale = spans.max(-1, keepdims=True) / np.float32(_LARGEST)
    unit = np.broadcast_to(np.where(scale > 0, scale, 1), spans.shape).ravel()
    pieces = [slice(start, start + _GROUPS_AT_ONCE) for start in range(0, len(unit), _GROUPS_AT_ONCE)]
    fitted = [_fit(groups[:, at] / unit[at], low[at] / unit[at], high[at] / unit[at]) for at in pieces]
    levels, group_scales, zero_points = (
        np.moveaxis(np.concatenate(parts).reshape(*by_channel.shape[:-1], -1), inner, axes)
        for parts in zip(*fitted, strict=True)
    )
    return levels, scale[..., 0], group_scales, zero_points


def _fit(groups: Array, low: Array, high: Array) -> list[Array]:
    """The levels, scales and zero points of the columns of `groups`. The zero point keeps 0 exact."""

    def levels_at(scales: Array, zero_points: Array) -> Array:
        levels: Array = np.rint(groups / scales + zero_points).clip(_LOWEST, _LOWEST + _STEPS)
        return levels

    def error_at(scales: Array, zero_points: Array) -> Array:
        error: Array = np.square((levels_at(scales, zero_points) - zero_points) * scales - groups).sum(0)
        return error

    scales = np.rint(np.array(_STRETCHES, np.float32)[:, None] * (high - low) / _STEPS).clip(1, _LARGEST)
    zero_points = np.rint(_LOWEST + _STEPS / 2 - (high + low) / 2 / scales).clip(_LOWEST, _LOWEST + _STEPS)
    best = np.argmin([*map(error_at, scales, zero_points)], axis=0), np.arange(len(low))
    found = levels_at(scales[best], zero_points[best]).T, scales[best], zero_points[best]
    return [each.astype(np.int8, order="C") for each in found]
