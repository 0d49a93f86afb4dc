"""Attention with int16 products, which the quantized modes use on x86."""

import dataclasses
import functools

import numpy as np
import pytest

import dimc.frontend as rf
from dimc.driver.compiler import Artifact, trace_build
from dimc.targets.cpu import cpu_target, machine
from tests.support import reference
from tests.support.kernel_builds import needs_avx2
from tests.support.suite import Suite, assert_rows, batch, floats, load, other, poisoned, random_rows, time

pytestmark = needs_avx2
heads = rf.Dim(2, name="heads")
key = rf.Dim(48, name="key")
value = rf.Dim(16, name="value")
QUERIES = [150, 0, 1, 37, 9]
KEYS = [201, 3, 1, 0, 64]
TOLERANCE = 1e-3  # Of the largest value that a query sees.
suite = Suite()


@suite.export
def attend(q=floats(batch, time, heads, key), k=floats(batch, other, heads, key), v=floats(batch, other, heads, value)):
    options = {"key_dim": key, "axis": other}
    results = {
        "plain": rf.dot_attention(q, k, v, **options),
        "causal": rf.dot_attention(q, k, v, window=(1000, 0), query_spatial_dim=time, **options),
    }
    return {name: each.copy_transpose([batch, time, heads, value]) for name, each in results.items()}


@functools.cache
def built(unit):
    target = cpu_target(None)
    if unit == "pmaddwd":
        target = dataclasses.replace(target, machine=dataclasses.replace(machine.AVX2, instruction_sets=("ssse3",)))
    target = dataclasses.replace(target, machine=dataclasses.replace(target.machine, has_amx=False))
    build = trace_build(attend, target, {}, lambda _: None).quantized("w8a8")
    assert any(name in build.lowered.text for name in ("pmadd", "vpdpwssd"))
    return load(Artifact(build)).attend


@pytest.fixture(params=["host", pytest.param("pmaddwd", marks=pytest.mark.thorough)])
def attention(request):
    def call(q, k, v):
        lengths = {"time": [*map(len, q)], "other": [*map(len, k)]}
        return built(request.param)(q=poisoned(q), k=poisoned(k), v=poisoned(v), **lengths)

    return call


def factors():
    return random_rows(QUERIES, 2, 48), random_rows(KEYS, 2, 48, seed=1), random_rows(KEYS, 2, 16, seed=2)


def assert_close(rows, q, k, v):
    for row, *own in zip(rows, q, k, v, strict=True):
        wanted = reference.attention(*own) if len(own[1]) else np.zeros(row.shape)
        np.testing.assert_allclose(row, wanted, rtol=0, atol=TOLERANCE * np.abs(own[2]).max(initial=0))


@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_it_is_close_to_float32_at_any_magnitude(attention, scale):
    q, k, v = factors()
    q = [each * scale for each in q]
    k = [each / scale for each in k]
    v = [each * scale for each in v]
    assert_close(attention(q, k, v).rows("plain"), q, k, v)


def test_the_largest_levels_do_not_overflow(attention):
    q, k, v = ([np.full_like(row, -3) for row in rows] for rows in factors())
    assert_close(attention(q, k, v).rows("plain"), q, k, v)


def test_a_key_that_is_not_seen_changes_no_bit(attention):
    q, k, v = factors()
    before = attention(q, k, v).rows("causal")[0]
    np.testing.assert_allclose(before[70], reference.attention(q[0][70:71], k[0][:71], v[0][:71])[0], atol=4e-3)
    k[0][71:] *= 1e4
    v[0][71:] *= 1e6
    np.testing.assert_array_equal(attention(q, k, v).rows("causal")[0][:71], before[:71])


@pytest.mark.parametrize("factor", range(3))
def test_nan_reaches_its_row_and_no_other(attention, factor):
    given = factors()
    given[factor][4][5, 1, 3] = np.nan
    together = attention(*given).rows("plain")
    assert np.isnan(together[4][5, 1, 3])
    assert_rows(attention(*(rows[:1] for rows in given)).rows("plain"), together[:1], 0)
