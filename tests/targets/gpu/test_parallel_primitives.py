"""Running sums, scatters and selection on a GPU, at the borders of their tiles and chunks."""

import functools

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.gpus import compile_for, require_device
from tests.support.suite import Suite, batch, floats, ints, load, random_rows, time
from tools import cudasim

pytestmark = pytest.mark.thorough

steps = rf.Dim(name="steps")
feat = rf.Dim(3, name="feat")
slots = rf.Dim(5, name="slots")
wide = rf.Dim(1500, name="wide")
suite = Suite()


@suite.export
def along_rows(x=floats(batch, time)):
    return rf.cumsum(x, spatial_dim=time)


@suite.export
def along_both(x=ints(steps, feat)):
    return {"steps": rf.cumsum(x, spatial_dim=steps), "feat": rf.cumsum(x, spatial_dim=feat)}


@suite.export
def scattered(x=floats(batch, time, feat), ids=ints(batch, time)):
    return rf.scatter(x, indices=ids, indices_dim=time, out_dim=slots)


@suite.export
def few(x=ints(steps, feat), ids=ints(steps, feat)):
    return rf.scatter(x, indices=ids, indices_dim=feat, out_dim=slots, mode="max", fill_value=-1)


@suite.export
def marked(x=dimc.Spec([steps], "bool"), ids=ints(steps)):
    return rf.scatter(x, indices=ids, indices_dim=steps, out_dim=slots, mode="max")


@suite.export
def best(x=floats(batch, time)):
    return rf.top_k(x, axis=time, k=11)[1]


@suite.export
def order(x=floats(batch, time)):
    return rf.sort(x, axis=time, descending=True)[1]


@suite.export
def many_best(x=ints(steps, wide)):
    return rf.top_k(x, axis=wide, k=200)[1]


@functools.cache
def built(build):
    return load(compile_for(build, suite.exports))


@pytest.fixture(params=["vulkan", "cuda"])
def model(request):
    require_device(request, request.param)
    return built(request.param)


def assert_rounded_once(result, exact):
    np.testing.assert_allclose(result, exact, rtol=2**-23, atol=1e-9)


def test_running_sums_are_as_exact_as_in_float64(model):
    rows = random_rows([0, 1, 255, 256, 257, 66_000])
    together = model.along_rows(x=rows).rows("output")
    for result, row in zip(together, rows, strict=True):
        assert_rounded_once(result, row.astype(float).cumsum())
    np.testing.assert_array_equal(model.along_rows(x=rows[4:5]).rows("output")[0], together[4])


def test_an_infinity_or_nan_reaches_only_later_sums(model):
    row = np.ones(900, "float32")
    row[[300, 700]] = np.inf, np.nan
    np.testing.assert_array_equal(model.along_rows(x=[row]).rows("output")[0], row.cumsum())


@pytest.mark.parametrize("length", [0, 1, 129, 33_000])
def test_running_sums_of_integers_wrap_around(model, length):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (length, 3), "int32")
    result = model.along_both(x=x)
    np.testing.assert_array_equal(result["steps"], x.cumsum(0, "int32"))
    np.testing.assert_array_equal(result["feat"], x.cumsum(1, "int32"))


def test_groups_of_every_size_are_summed_as_in_float64(model):
    generator = np.random.default_rng(0)
    named = [-7, 0, 1, 2, 3, 4, 5]
    sizes = [[130, 127, 16_384 + 300, 0, 128, 257, 130], [0, 1, 300, 129, 0, 256, 0]]
    ids = [generator.permutation(np.repeat(named, each)).astype("int32") for each in sizes]
    rows = random_rows(map(len, ids), 3)
    together = model.scattered(x=rows, ids=ids)["output"]
    for result, row, own in zip(together, rows, ids, strict=True):
        assert_rounded_once(result, [row[own == slot].astype(float).sum(0) for slot in range(5)])
    np.testing.assert_array_equal(model.scattered(x=rows[1:], ids=ids[1:])["output"][0], together[1])


def test_nothing_to_scatter(model):
    result = model.scattered(x=[np.zeros((0, 3), "float32")], ids=[np.zeros(0, "int32")])
    np.testing.assert_array_equal(result["output"], np.zeros((1, 5, 3)))


def test_a_few_updates(model):
    result = model.few(x=np.int32([[1, 7, 3], [4, 5, 6]]), ids=np.int32([[2, 2, 0], [-1, 4, 5]]))
    np.testing.assert_array_equal(result["output"], [[3, -1, 7, -1, -1], [-1, -1, -1, -1, 5]])


def test_truth_values(model):
    ids = np.arange(1000, dtype="int32") % 4
    result = model.marked(x=np.isin(np.arange(1000), [1, 999]), ids=ids)
    np.testing.assert_array_equal(result["output"], [False, True, False, True, False])


@pytest.mark.parametrize("lengths", [[0], [3, 1], [11, 12, 87], [89, 5, 4097]])
def test_the_best_of_ragged_rows_keep_their_order(model, lengths):
    generator = np.random.default_rng(0)
    rows = [generator.integers(-150, 150, length).astype("float32") for length in lengths]
    for result, row in zip(model.best(x=rows)["output"], rows, strict=True):
        np.testing.assert_array_equal(result, [*np.argsort(-row, kind="stable"), *range(len(row), 11)][:11])


@pytest.mark.parametrize("lengths", [[0], [1024, 0, 130], [1025, 3, 5000]])
def test_a_sort_is_stable_and_takes_nan_as_the_greatest(model, lengths):
    generator = np.random.default_rng(0)
    special = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-30])
    rows = [generator.choice([*special, *generator.normal(size=500)], length).astype("float32") for length in lengths]
    for result, row in zip(model.order(x=rows).rows("output"), rows, strict=True):
        np.testing.assert_array_equal(result, np.lexsort([-row, ~np.isnan(row)]))


def test_many_of_the_best_integers(model):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (3, wide.size), "int32")
    x[1] = -(2**31)
    np.testing.assert_array_equal(model.many_best(x=x)["output"], np.argsort(~x, kind="stable")[:, :200])


def test_no_thread_goes_through_a_row(simulator):
    def longest_warps(length):
        row = np.ones(length, "float32")
        with cudasim.recording() as log:
            built("cuda").along_rows(x=[row])["output"]
            built("cuda").marked(x=row > 0, ids=np.zeros(length, "int32"))["output"]
            built("cuda").best(x=[row])["output"]
            built("cuda").order(x=[row])["output"]
        return max(launch["longest_warp"] for launch in log.launches)

    assert longest_warps(20_000) < 3 * longest_warps(2000)
