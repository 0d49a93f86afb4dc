"""Sums over very many terms, against float64. The terms are nearly equal, so that rounding errors add up."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.suite import Suite, batch, floats, ints, load, other, time

pytestmark = pytest.mark.thorough_if_compiled

one = rf.Dim(1, name="one")
pair = rf.Dim(2, name="pair")
feat = rf.Dim(16, name="feat")
deep = rf.Dim(30_000, name="deep")
suite = Suite(rf.Sequential(rf.Linear(one, pair), rf.Linear(deep, feat)))
suite.weights |= {"0.weight": np.float32([[1, 2]]), "0.bias": np.zeros(2, "float32")}
suite.weights |= {"1.weight": np.full((deep.size, 16), 0.7, "float32"), "1.bias": np.zeros(16, "float32")}
widen, layer = suite.model

TOLERANCE = 2e-5


def terms(*shape):
    return np.float32(0.1 + 1e-5 * np.random.default_rng(0).normal(size=shape))


def longest(backend, on_the_cpu):
    """Vulkan refuses a contraction over more than 32768 elements, and the simulator is slow."""
    return on_the_cpu if backend in ("numpy", "cpu") else 32_000


def assert_close(result, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(result[name], value, rtol=TOLERANCE, err_msg=name)


@suite.export
def along_rows(x=floats(batch, time), ids=ints(batch, time)):
    packed = widen(rf.expand_dim(x, one))
    return {
        "sum": rf.reduce_sum(x, axis=time),
        "mean of all": rf.reduce_mean(x, axis=[batch, time]),
        "dot": rf.matmul(x, x, reduce=time),
        "cumsum": rf.cumsum(x, spatial_dim=time),
        "softmax": rf.softmax(x, axis=time),
        "scatter": rf.scatter(x, indices=ids, indices_dim=time, out_dim=pair),
        "packed sum": rf.reduce_sum(packed, axis=time),
        "packed cumsum": rf.cumsum(packed, spatial_dim=time),
    }


def call_along_rows(backend, rows):
    return suite.on(backend).along_rows(x=rows, ids=[np.zeros(len(row), "int32") for row in rows])


def test_reductions_running_sums_and_scatters(backend):
    row = terms(100_000 if backend == "cuda" else 400_000)
    exact = row.astype(float)
    widened = np.outer(exact, [1, 2])
    expected = {
        "sum": [exact.sum()],
        "mean of all": exact.mean(),
        "dot": [exact @ exact],
        "cumsum": [exact.cumsum()],
        "softmax": [reference.softmax(exact)],
        "scatter": [[exact.sum(), 0]],
        "packed sum": [widened.sum(0)],
        "packed cumsum": [widened.cumsum(0)],
    }
    assert_close(call_along_rows(backend, [row]), expected)


def test_a_rows_bits_do_not_depend_on_its_batch(backend):
    generator = np.random.default_rng(0)
    row, longer, shorter = (generator.normal(size=length).astype("float32") for length in (2500, 9000, 37))
    alone = call_along_rows(backend, [row])
    together = call_along_rows(backend, [shorter, longer, row])
    for name in alone.keys() - {"mean of all"}:
        np.testing.assert_array_equal(together.rows(name)[2], alone.rows(name)[0], err_msg=name)


@suite.export
def contractions(x=floats(batch, time, feat), wide=floats(batch, deep)):
    renamed, columns = rf.replace_dim(x, in_dim=feat)
    return {"gram": rf.matmul(x, renamed, reduce=time).copy_transpose([batch, feat, columns]), "layer": layer(wide)}


def test_contractions(backend):
    x = terms(longest(backend, 400_000), 16)
    wide = terms(1, deep.size)
    expected = {"gram": [x.T.astype(float) @ x], "layer": wide.astype(float) @ suite.weights["1.weight"]}
    assert_close(suite.on(backend).contractions(x=[x], wide=wide), expected)


@suite.export
def attentions(queries=floats(batch, other, feat), keys=floats(batch, time, feat)):
    first = rf.gather(queries, indices=0, axis=other)
    return {
        "many": rf.dot_attention(queries, keys, keys, key_dim=feat, axis=time),
        "one": rf.dot_attention(first, keys, keys, key_dim=feat, axis=time),
    }


def test_attention(backend):
    queries = terms(2, 16)
    keys = terms(longest(backend, 400_000), 16)
    keys[len(keys) // 2] = 3  # The running maximum grows in a later span.
    expected = reference.attention(queries[:, None], keys[:, None], keys[:, None])[:, 0]
    assert_close(
        suite.on(backend).attentions(queries=[queries], keys=[keys]), {"many": [expected], "one": expected[:1]}
    )


@pytest.mark.thorough
def test_a_mean_of_more_elements_than_int32_counts():
    rows = rf.Dim(name="rows")
    columns = rf.Dim(name="columns")

    @dimc.export({"x": floats(rows), "y": floats(columns)})
    def mean(x, y):
        return rf.reduce_mean(rf.combine_bc(x, "add", y), axis=[rows, columns])

    assert_close(load(dimc.compile(mean)).mean(x=np.ones(50_000), y=np.ones(50_000)), {"output": 2})
