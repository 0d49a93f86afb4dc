"""Reductions that share a launch, and the launches that attention shares with its backward pass."""

import numpy as np
import pytest

import dimc.frontend as rf
from tests.support.suite import Suite, assert_rows, batch, floats, poisoned, random_rows, time
from tools import cudasim

feat = rf.Dim(24, name="feat")
long = rf.Dim(9000, name="long")
few = rf.Dim(5, name="few")
LENGTHS = [70, 1, 0, 33, 5]
SCALES = (0.25, 0.5)
suite = Suite()
on_gpus = pytest.mark.parametrize("backend", ["vulkan", "cuda"], indirect=True)


@suite.export
def reductions(x=floats(long, feat), y=floats(few, feat), z=floats(long, feat)):
    total = rf.reduce_sum(x * x, axis=x.dims)
    independent = 3 * rf.reduce_max(y, axis=y.dims) + rf.reduce_sum(z, axis=long)
    return {"columns": independent + rf.reduce_min(y + total, axis=y.dims), "apart": rf.reduce_min(z, axis=long)}


@suite.export
def attend(q=floats(batch, time, feat), k=floats(batch, time, feat), v=floats(batch, time, feat)):
    """Two causal softmaxes of the same queries and keys, which must not get each other's statistics."""
    keys, axis = rf.replace_dim(k, in_dim=time)
    values, _ = rf.replace_dim(v, in_dim=time, out_dim=axis)
    is_seen = rf.compare_bc(rf.range_over_dim(axis), "<=", rf.range_over_dim(time))
    gradients = []
    for scale, factors in zip(SCALES, ((q, keys), (keys, q)), strict=True):
        weights = rf.softmax(rf.where(is_seen, rf.matmul(*factors, reduce=feat) * scale, -np.inf), axis=axis)
        loss = rf.reduce_sum(rf.matmul(weights, values, reduce=axis) ** 2, axis=q.dims) / 2
        gradients.append(rf.gradients(loss, [q, k, v]))
    # Each result is computed only on demand, so the first three share no launch.
    apart, (to_q, to_k, to_v) = gradients
    return {**dict(zip("qkv", apart, strict=True)), "together": to_q + 2 * to_k + 4 * to_v}


def gradients_by_formula(q, k, v, scale):
    q, k, v = (np.float64(each) for each in (q, k, v))
    powers = np.tril(np.exp(q @ k.T * scale))
    weights = powers / powers.sum(-1, keepdims=True)
    g = weights @ v
    to_products = weights * (g @ v.T - (g * g).sum(-1, keepdims=True)) * scale
    return {"q": to_products @ k, "k": to_products.T @ q, "v": weights.T @ g}


def reduction_inputs():
    random = np.random.default_rng(0)
    return {
        name: np.float32(random.integers(-9, 9, shape))
        for name, shape in zip("xyz", ((9000, 24), (5, 24), (9000, 24)), strict=True)
    }


def attention_inputs():
    return {name: random_rows(LENGTHS, feat.size, seed=seed) for seed, name in enumerate("qkv")}


@on_gpus
def test_reductions_of_several_shapes(backend):
    x, y, z = (inputs := reduction_inputs()).values()
    result = suite.on(backend).reductions(**inputs)
    np.testing.assert_array_equal(result["columns"], 3 * y.max() + z.sum(0) + y.min() + (x * x).sum())
    np.testing.assert_array_equal(result["apart"], z.min(0))


@on_gpus
def test_the_gradients_of_two_softmaxes(backend):
    rows = attention_inputs()
    result = suite.on(backend).attend(**{name: poisoned(each) for name, each in rows.items()}, time=LENGTHS)
    apart, together = (
        [gradients_by_formula(*row, scale) for row in zip(*rows.values(), strict=True)] for scale in SCALES
    )
    for name in rows:
        assert_rows(result.rows(name), [each[name] for each in apart], 2e-4)
    assert_rows(result.rows("together"), [each["q"] + 2 * each["k"] + 4 * each["v"] for each in together], 1e-3)


def test_the_launches(simulator):
    model = suite.on("cuda")
    with cudasim.recording() as log:
        dict(model.reductions(**reduction_inputs()))
    # Two stages that four reductions share, and the one that depends on them.
    assert sum("dimc_reduction" in each["kernel"] for each in log.launches) == 2 + 1
    with cudasim.recording() as log:
        dict(model.attend(**attention_inputs()))
    assert sum("attention" in each["kernel"] for each in log.launches) == 4 + 3
