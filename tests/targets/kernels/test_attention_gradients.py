"""The gradients of attention on each row, against the formulas in NumPy."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.frontend.core.arithmetic import broadcasting
from dimc.ir import ops
from tests.support.programs import after, traced
from tests.support.suite import Suite, assert_rows, batch, floats, load, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_on_gpus

suite = Suite()
heads = rf.Dim(2, name="heads")
group = rf.Dim(3, name="group")
feat = rf.Dim(20, name="feat")
wide = rf.Dim(70, name="wide")
QUERIES = [70, 1, 0, 33, 5]
KEYS = [9, 66, 4, 0, 35]
WINDOW = 20


def with_gradients(result, g, **factors):
    grads = rf.gradients(rf.reduce_sum(result * g, axis=g.dims), [*factors.values()])
    return {"result": result.copy_transpose(g.dims), **dict(zip(factors, grads, strict=True))}


@suite.export
def across(
    q=floats(batch, time, heads, feat),
    k=floats(batch, other, heads, feat),
    v=floats(batch, other, heads, wide),
    g=floats(batch, time, heads, wide),
):
    return with_gradients(rf.dot_attention(q, k, v, key_dim=feat, axis=other), g, q=q, k=k, v=v)


@suite.export
@broadcasting()
def dropping(
    q=floats(batch, time, heads, group, feat),
    k=floats(batch, time, heads, feat),
    v=floats(batch, time, heads, feat),
    g=floats(batch, time, heads, group, feat),
):
    """Grouped heads in a window, with a soft cap, and with weights that are dropped after the softmax."""
    keys, axis = rf.replace_dim(k, in_dim=time)
    values, _ = rf.replace_dim(v, in_dim=time, out_dim=axis)
    distance = rf.range_over_dim(time) - rf.range_over_dim(axis)
    scores = rf.where((distance >= 0) & (distance < WINDOW), rf.tanh(rf.matmul(q, keys, reduce=feat)), -np.inf)
    weights = rf.where(distance == 2, 0.0, 1.25 * rf.softmax(scores, axis=axis))
    return with_gradients(rf.matmul(weights, values, reduce=axis), g, q=q, k=k, v=v)


def by_formula(q, k, v, g, *, drops=False):
    """For one row. The queries and the cotangent are [time, heads, group, features]."""
    q, k, v, g = (np.float64(each) for each in (q, k, v, g))
    distance = np.arange(len(q))[:, None] - np.arange(len(k))
    products = np.einsum("qhgd,khd->hgqk", q, k)
    scores = np.tanh(products) if drops else products * feat.size**-0.5
    slope = 1 - scores**2 if drops else feat.size**-0.5
    kept = 1.25 * (distance != 2) if drops else 1
    powers = np.exp(scores) * ((distance >= 0) & (distance < WINDOW) if drops else 1)
    weights = powers / powers.sum(-1, keepdims=True)
    to_weights = np.einsum("qhgd,khd->hgqk", g, v) * kept
    to_products = weights * (to_weights - (to_weights * weights).sum(-1, keepdims=True)) * slope
    return {
        "result": np.einsum("hgqk,khd->qhgd", weights * kept, v),
        "q": np.einsum("hgqk,khd->qhgd", to_products, k),
        "k": np.einsum("hgqk,qhgd->khd", to_products, q),
        "v": np.einsum("hgqk,qhgd->khd", weights * kept, g),
    }


def rows_of(export, keys):
    return {
        name: random_rows(QUERIES if name in "qg" else keys, *(dim.size for dim in spec.dims[2:]), seed=seed)
        for seed, (name, spec) in enumerate(export.specs.items())
    }


def check_across(model, tolerance):
    rows = rows_of(across, KEYS)
    result = model.across(**{name: poisoned(each) for name, each in rows.items()}, time=QUERIES, other=KEYS)
    expected = [by_formula(q[:, :, None], k, v, g[:, :, None]) for q, k, v, g in zip(*rows.values(), strict=True)]
    for name in result:
        assert_rows(
            result.rows(name),
            [each[name][:, :, 0] if each[name].ndim > 3 else each[name] for each in expected],
            tolerance,
        )


def test_between_rows_of_different_lengths(backend):
    check_across(suite.on(backend), 2e-5)


def test_with_groups_a_window_a_cap_and_dropped_weights(backend):
    rows = rows_of(dropping, QUERIES)
    result = suite.on(backend).dropping(**{name: poisoned(each) for name, each in rows.items()}, time=QUERIES)
    expected = [by_formula(*each, drops=True) for each in zip(*rows.values(), strict=True)]
    for name in result:
        assert_rows(result.rows(name), [each[name] for each in expected], 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"], indirect=True)
def test_a_row_has_the_same_bits_alone(backend):
    rows = rows_of(across, KEYS)
    together = suite.on(backend).across(**rows)
    alone = suite.on(backend).across(**{name: each[-1:] for name, each in rows.items()})
    for name in alone:
        np.testing.assert_array_equal(alone.rows(name)[0], together.rows(name)[-1])


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_in_bfloat16(backend):
    check_across(load(dimc.compile(across, target=backend, precision="bfloat16")), 0.08)


@pytest.mark.parametrize("target", ["cpu", "vulkan", "cuda"])
@pytest.mark.parametrize("export", [across, dropping])
def test_no_tensor_has_both_queries_and_keys(export, target):
    values = after(traced(export), ["fuse"], target).values()
    assert any(isinstance(each.op, ops.AttentionSum) for each in values)
    assert all(sum(bool(dim.over) for dim in each.dims) < 2 for each in values)
