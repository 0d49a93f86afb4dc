"""Every elementwise function against NumPy, on its own and as the epilogue of a linear kernel."""

import math
import operator

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.suite import Suite, batch, floats, ints

pytestmark = pytest.mark.thorough_on_gpus

one = rf.Dim(1, name="one")
suite = Suite()

UNARY = {
    **{name: getattr(np, name) for name in "exp expm1 log log1p sqrt square abs tanh sin cos ceil floor round".split()},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "log_sigmoid": lambda x: -np.logaddexp(0, -x),
    "relu": lambda x: np.maximum(x, 0),
    "relu_square": lambda x: np.maximum(x, 0) ** 2,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": reference.gelu,
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "softplus": lambda x: np.logaddexp(0, x),
    "sign": np.sign,
    "neg": np.negative,
    "reciprocal": np.reciprocal,
    "is_finite": np.isfinite,
    "is_infinite": np.isinf,
    "is_neg_infinite": np.isneginf,
}
BINARY = {
    **{name: getattr(np, name) for name in "add true_divide floor_divide mod maximum minimum".split()},
    **{name: getattr(np, name) for name in "equal not_equal less less_equal greater greater_equal".split()},
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    "squared_difference": lambda a, b: (a - b) ** 2,
    "ceil_divide": lambda a, b: -(-a // b),
}
ORDINARY = [0, 1e-6, -1e-6, 0.3, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3.75, -7, 20, -20, 80, -200, 1000.25, 31415.9]
SPECIAL = [np.inf, -np.inf, np.nan]


@suite.export
def unary(x=floats(batch)):
    return {name: getattr(rf, name)(x) for name in UNARY}


@suite.export
def as_tails(x=floats(batch, one)):
    # A factor of 1 for each function gives each a contraction of its own.
    factors = {name: rf.ones([one, rf.Dim(1)]) for name in UNARY}
    return {name: getattr(rf, name)(rf.matmul(x, factor, reduce=one)) for name, factor in factors.items()}


@suite.export
def binary(a=floats(batch), b=floats(batch)):
    return {name: getattr(rf, name)(a, b) for name in BINARY}


@suite.export
def binary_on_integers(a=ints(batch), b=ints(batch)):
    return {name: getattr(rf, name)(a, b) for name in BINARY}


@suite.export
def angle(y=floats(batch), x=floats(batch)):
    return rf.atan2(y, x)


@suite.export
def logic(a=dimc.Spec([batch], "bool"), b=dimc.Spec([batch], "bool")):
    return {"and": a & b, "or": a | b, "xor": a ^ b, "not": ~a, "where": rf.where(a, 1.5, b)}


@suite.export
def casts(x=floats(batch)):
    return {"int": rf.cast(x, "int32"), "bool": rf.cast(x, "bool"), "back": rf.cast(rf.cast(x, "bool"), "float32")}


@suite.export
def mixed(n=ints(batch), scale=floats()):
    return {
        "scaled": n * scale,
        "halved": n * 0.5,
        "reflected": 10 - 2**n + np.float32(1) / n,
        "clipped": rf.clip_by_value(n, 2, 3),
        "between": rf.lerp(10.0, 20.0, n * scale),
        "largest": rf.maximum(n, 2, 5 - n),
    }


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("function", ["unary", "as_tails"])
def test_unary(backend, function, name):
    x = np.array(ORDINARY + SPECIAL, "float32")
    result = suite.on(backend)[function](x=x if function == "unary" else x[:, None])[name].ravel()
    with np.errstate(all="ignore"):
        expected = UNARY[name](x.astype(float)).astype(result.dtype)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_expm1_and_log1p_are_exact_near_zero(backend):
    x = np.array([1e-10, -1e-7, 3e-5, -2e-3], "float32")
    result = suite.on(backend).unary(x=x)
    np.testing.assert_allclose(result["expm1"], np.expm1(x), rtol=1e-4)
    np.testing.assert_allclose(result["log1p"], np.log1p(x), rtol=1e-4)


@pytest.mark.parametrize("name", BINARY)
def test_binary(backend, name):
    values = [0, 1, -1, 2, -3, 0.5, -2.5, 7.25, *SPECIAL]
    a, b = (grid.ravel() for grid in np.meshgrid(np.array(values, "float32"), np.array(values, "float32")))
    with np.errstate(all="ignore"):
        expected = BINARY[name](a, b)
    result = suite.on(backend).binary(a=a, b=b)[name]
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_a_remainder_is_exact_at_any_quotient(backend):
    generator = np.random.default_rng(0)
    a, b = np.float32(generator.normal(size=(2, 500)) * 10 ** generator.uniform(-25, 37, (2, 500)))
    np.testing.assert_array_equal(suite.on(backend).binary(a=a, b=b)["mod"], a % b)


def test_atan2(backend):
    values = np.array(ORDINARY + SPECIAL, "float32")
    y, x = (grid.ravel() for grid in np.meshgrid(values, values))
    np.testing.assert_allclose(suite.on(backend).angle(y=y, x=x)["output"], np.arctan2(y, x), rtol=2e-6)


@pytest.mark.parametrize(("name", "python"), [("floor_divide", operator.floordiv), ("mod", operator.mod)])
def test_integer_division_floors_and_gives_zero_for_zero(backend, name, python):
    a, b = (grid.ravel() for grid in np.meshgrid([-7, -6, -1, 0, 1, 6, 7, 2**31 - 1], [-3, -1, 0, 1, 2, 3]))
    expected = [python(x, y) if y else 0 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert suite.on(backend).binary_on_integers(a=a, b=b)[name].tolist() == expected


def test_integer_power(backend):
    result = suite.on(backend).binary_on_integers(a=[2, -3, 0, 5, -1, -1, 2, 1], b=[30, 3, 0, 1, 1001, -2, -1, -5])
    assert result["pow"].tolist() == [2**30, -27, 1, 5, -1, 1, 0, 1]
    assert result["true_divide"].dtype == np.float32


def test_logic(backend):
    result = suite.on(backend).logic(a=[False, False, True, True], b=[False, True, False, True])
    assert {name: array.tolist() for name, array in result.items()} == {
        "and": [False, False, False, True],
        "or": [False, True, True, True],
        "xor": [False, True, True, False],
        "not": [True, True, False, False],
        "where": [0, 1, 1.5, 1.5],
    }
    assert result["and"].dtype == bool


def test_casts_truncate_and_saturate(backend):
    result = suite.on(backend).casts(x=[0, 1.9, -1.9, 3e9, -3e9, np.inf, np.nan])
    assert result["int"].tolist() == [0, 1, -1, 2**31 - 1, -(2**31), 2**31 - 1, 0]
    assert result["bool"].tolist() == [False] + [True] * 6
    assert result["back"].tolist() == [0] + [1] * 6


def test_numbers_and_mixed_dtypes(backend):
    result = suite.on(backend).mixed(n=[1, 2, 4], scale=0.25)
    assert {name: array.tolist() for name, array in result.items()} == {
        "scaled": [0.25, 0.5, 1],
        "halved": [0.5, 1, 2],
        "reflected": [9, 6.5, -5.75],
        "clipped": [2, 2, 3],
        "between": [12.5, 15, 20],
        "largest": [4, 3, 4],
    }
