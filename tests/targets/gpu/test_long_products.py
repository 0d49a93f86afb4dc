"""A product along a long dim, whose result has few tiles, is split into spans of that dim."""

import numpy as np
import pytest

import dimc.frontend as rf
from tests.support.suite import Suite, batch, floats, poisoned, random_rows, time

pytestmark = [pytest.mark.thorough, pytest.mark.parametrize("backend", ["vulkan", "cuda"], indirect=True)]

suite = Suite()
rows = rf.Dim(24, name="rows")
columns = rf.Dim(17, name="columns")
depth = rf.Dim(4100, name="depth")


@suite.export
def over_tokens(x=floats(batch, time, rows), g=floats(batch, time, columns)):
    return rf.matmul(x, g, reduce=[batch, time]).copy_transpose([rows, columns])


@suite.export
def of_fixed_depth(x=floats(rows, depth), g=floats(depth, columns)):
    return rf.matmul(x, g, reduce=depth).copy_transpose([rows, columns])


@pytest.mark.parametrize("lengths", [[0], [3], [1024], [700, 0, 1400, 5]])
def test_it_sums_the_true_tokens(backend, lengths):
    x = random_rows(lengths, rows.size)
    g = random_rows(lengths, columns.size, seed=1)
    result = suite.on(backend).over_tokens(x=poisoned(x), g=poisoned(g), time=lengths)["output"]
    np.testing.assert_allclose(result, np.float64(np.concatenate(x)).T @ np.concatenate(g), atol=2e-4)


def test_a_static_depth_may_end_within_a_span(backend):
    x, g = (each[0] for each in (random_rows([rows.size], depth.size), random_rows([depth.size], columns.size)))
    np.testing.assert_allclose(suite.on(backend).of_fixed_depth(x=x, g=g)["output"], np.float64(x) @ g, atol=3e-4)
