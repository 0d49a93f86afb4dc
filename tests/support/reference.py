"""Plain NumPy on one unpadded row, in float64."""

import math

import numpy as np


def softmax(x, axis=-1):
    weights = np.exp(x - np.max(x, axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def gelu(x):
    return x * 0.5 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))


def linear(x, weights, name):
    return x.astype(float) @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def layer_norm(x, weights, name, eps=1e-6):
    x = x.astype(float)
    normalised = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return normalised * weights[f"{name}.scale"] + weights[f"{name}.bias"]


def attention(q, k, v, scale=None):
    """All are [tokens, heads, features]."""
    scores = np.einsum("qhd,khd->hqk", q.astype(float), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    return np.einsum("hqk,khd->qhd", softmax(scores), v)


def windows(x, sizes, padding, strides, dilations, fill=0.0):
    """[places..., taps..., channels] of an array [spatial..., channels]."""
    margins = []
    counts = []
    for length, size, stride, dilation in zip(x.shape, sizes, strides, dilations, strict=False):
        reach = (size - 1) * dilation
        left = {"same": reach // 2, "valid": 0}.get(padding, padding)
        margins.append((left, reach + left))
        counts.append(len(range(0, length if padding == "same" else length + 2 * left - reach, stride)))
    wide = np.pad(x.astype(float), [*margins, (0, 0)], constant_values=fill)
    out = np.zeros((*counts, *sizes, x.shape[-1]))
    for at in np.ndindex(*counts, *sizes):
        out[at] = wide[tuple(np.multiply(at[: len(sizes)], strides) + np.multiply(at[len(sizes) :], dilations))]
    return out


def conv(x, weights, name, padding="same", strides=None, dilations=None):
    """The filter is [out, in / groups, taps...]."""
    filters = weights[f"{name}.filter"]
    (outputs, inputs) = filters.shape[:2]
    sizes = filters.shape[2:]
    taps = windows(x, sizes, padding, strides or [1] * len(sizes), dilations or [1] * len(sizes))
    channels = []
    for number, kernel in enumerate(filters):
        first = number // (outputs * inputs // x.shape[-1]) * inputs
        channels.append(np.tensordot(taps[..., first : first + inputs], np.moveaxis(kernel, 0, -1), len(sizes) + 1))
    return np.stack(channels, -1) + weights.get(f"{name}.bias", 0)


def sinusoids(positions, size, steps):
    angles = np.outer(positions, 1e4 ** (-np.arange(size // 2) / steps))
    return np.hstack([np.sin(angles), np.cos(angles)])
