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
