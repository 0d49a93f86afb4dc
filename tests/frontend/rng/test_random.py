import math

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.frontend.core.tensor import apply
from dimc.frontend.rng.state import scoped_seed
from dimc.ir import ops
from tests.support.suite import Suite, batch, floats, ints, time

pytestmark = pytest.mark.thorough_on_gpus

many = rf.Dim(20_000, name="many")
vocab = rf.Dim(3, name="vocab")
pair = rf.Dim(2, name="pair")
model = rf.Module()
model.state = rf.Parameter([pair], "int32", initial=np.array([0, 5]), non_critical_for_restore=True)
suite = Suite(model)
suite.weights = {}

# Random123's known answers for threefry2x32 with 20 rounds: key, counter, result.
KNOWN = np.array(
    [
        [0, 0, 0, 0, 0x6B200159, 0x99BA4EFE],
        [0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0x1CB996FC, 0xBB002BE7],
        [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0],
    ],
    "uint32",
).view("int32")


@suite.export
def threefry(a=ints(batch), b=ints(batch), c=ints(batch), d=ints(batch)):
    return {str(word): apply(ops.Threefry(word), a, b, c, d) for word in (0, 1)}


def test_known_answers(backend):
    result = suite.on(backend).threefry(**dict(zip("abcd", KNOWN.T, strict=False)))
    assert [result["0"].tolist(), result["1"].tolist()] == KNOWN.T[4:].tolist()


@suite.export
def distributions(seed=ints()):
    rf.set_random_seed(seed)
    logits = rf.log(rf.convert_to_tensor([0.1, 0.0, 0.9], dims=[vocab]))
    return {
        "uniform": rf.random_uniform([many], minval=-1, maxval=3),
        "mean ignored": rf.random_uniform([many], mean=5, stddev=3),
        "bound": rf.random([many], distribution="uniform", bound=2),
        "normal": rf.random_normal([many], mean=1, stddev=2),
        "truncated": rf.random_truncated_normal([many], mean=1, stddev=2),
        "one sided": rf.random_truncated_normal([many], minval=0, maxval=math.inf),
        "labels": rf.random_uniform([many], sparse_dim=vocab),
        "large": rf.random_uniform([many], dtype="int32", minval=-5, maxval=2**31 - 9),
        "dropped": rf.dropout(rf.ones([many, pair]), 0.2, axis=many, on_forward=True),
        "sampled": rf.sample_with_temperature(rf.expand_dim(logits, many), axis=vocab, temperature=2.0),
        "greedy": rf.sample_with_temperature(logits, axis=vocab, temperature=0),
    }


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def test_distributions(backend):
    result = suite.on(backend).distributions(seed=7)
    for name, cdf in {
        "uniform": lambda x: (x + 1) / 4,
        "mean ignored": lambda x: x,
        "bound": lambda x: (x + 2) / 4,
        "normal": lambda x: normal_cdf((x - 1) / 2),
        "truncated": lambda x: (normal_cdf((x - 1) / 2) - normal_cdf(-2)) / (1 - 2 * normal_cdf(-2)),
        "one sided": lambda x: 2 * normal_cdf(x) - 1,
        "large": lambda x: x / 2**31,
    }.items():
        # Kolmogorov and Smirnov's bound at a level of 0.1%.
        assert abs(cdf(np.sort(result[name])) - np.linspace(0, 1, many.size)).max() < 1.95 / many.size**0.5, name
    assert result["truncated"].min() >= -3 and result["truncated"].max() <= 5
    assert abs(np.corrcoef(result["uniform"], result["bound"])[0, 1]) < 0.03
    np.testing.assert_allclose(np.bincount(result["labels"]) / many.size, [1 / 3] * 3, atol=0.015)
    np.testing.assert_allclose(np.bincount(result["sampled"]) / many.size, [0.25, 0, 0.75], atol=0.015)
    assert np.unique(result["dropped"], axis=0).tolist() == [[0, 0], [1.25, 1.25]]
    assert abs(result["dropped"].mean() - 1) < 0.015 and result["greedy"] == 2


def test_a_seed_gives_the_same_on_every_target(backend):
    expected = suite.on("numpy").distributions(seed=-3)
    result = suite.on(backend).distributions(seed=-3)
    for name in ("uniform", "labels", "large", "dropped"):
        np.testing.assert_array_equal(result[name], expected[name])
    np.testing.assert_allclose(result["normal"], expected["normal"], atol=1e-4)
    assert (suite.on(backend).distributions(seed=4)["uniform"] != result["uniform"]).mean() > 0.999


@suite.export
def draws(s=floats(batch, time)):
    return {
        "running": rf.random_uniform(s.dims),
        "static": rf.random_uniform(s.dims, static=True),
        "static again": rf.random_uniform(s.dims, static=True),
        "seeded": rf.random_uniform(s.dims, seed=[1, 2]),
        "explicit": rf.random_uniform(s.dims, explicit_state=model.state),
        "state": model.state,
    }


def test_draws_are_new_on_each_call_and_ignore_the_other_rows(backend):
    first, second = (suite.on(backend).draws(s=[np.zeros(9), np.zeros(length)]) for length in (3, 20))
    same = {name: bool((first[name][0] == second[name][0, :9]).all()) for name in first if name != "state"}
    assert same == {"running": False, "static": True, "static again": True, "seeded": False, "explicit": False}
    assert (first["static"][0] != first["static again"][0]).all()
    assert (first["static"][0, :3] != first["static"][1, :3]).all()
    assert (second["state"] - first["state"]).tolist() == [1, 0]


def test_a_model_begins_with_the_seed_that_it_was_made_under():
    def calls(seed):
        with scoped_seed():
            rf.set_random_seed(seed)
            function = dimc.interpret(dimc.export({})(lambda: rf.random_normal([])))
        return [function()["output"].item() for _ in range(2)]

    assert calls(1) == calls(1) and len({*calls(1), *calls(2), *calls(2**32 + 1)}) == 6


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int64"])
def test_uniform_stays_below_its_bound(dtype):
    high = 2**50 if dtype == "int64" else 1
    values = dimc.interpret(dimc.export({})(lambda: rf.random_uniform([many], dtype=dtype, maxval=high)))()["output"]
    assert values.dtype.name == dtype and values.min() >= 0 and values.max() < high
    assert abs(values.astype(float).mean() / high - 0.5) < 0.01


def test_exports_run_in_inference_mode():
    assert rf.get_run_ctx().train_flag is False
    assert rf.dropout(rf.ones([pair]), 0.9).raw_tensor.tolist() == [1, 1]
