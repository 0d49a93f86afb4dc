"""Rotary encodings and group norms. The model families test grouped-query attention against transformers."""

import numpy as np
import pytest

import dimc.frontend as rf
from tests.support.suite import random_weights
from tests.support.table import Table, feat, time

pytestmark = pytest.mark.thorough_if_compiled

model = rf.GroupNorm(feat, num_groups=2)
weights = random_weights(model)


def rotary_case(first, second, rates, **options):
    def turned(x):
        pairs = (x[:, first] + 1j * x[:, second]) * np.exp(1j * np.outer(range(len(x)), rates))
        out = np.empty(x.shape)
        out[:, first] = pairs.real
        out[:, second] = pairs.imag
        return out

    return lambda x: rf.RotaryEncoding(feat, **options)(x, rf.range_over_dim(time)), turned


def group_norm(x):
    if not len(x):
        return x
    groups = x.reshape(-1, 2, 2)
    centred = groups - groups.mean(axis=(0, 2), keepdims=True)
    normalised = centred / np.sqrt(groups.var(axis=(0, 2), keepdims=True) + 1e-6)
    return normalised.reshape(x.shape) * weights["scale"] + weights["bias"]


test_rows = Table(
    {
        "halves": rotary_case([0, 1], [2, 3], [1, 0.01]),
        "interleaved": rotary_case([0, 2], [1, 3], [1, 0.1], base=100, layout="interleaved"),
        "linear scaling": rotary_case([0, 1], [2, 3], [0.25, 0.0025], factor=4),
        "llama 3": rotary_case([0, 1], [2, 3], [1, 0.0025], factor=4, original_length=100),
        "group norm": (lambda x: model(x, spatial_dims=time), group_norm),
    },
    model,
).test()
