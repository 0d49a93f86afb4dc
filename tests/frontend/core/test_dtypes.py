"""The dtypes other than float32 and int32, and the small functions that make tensors."""

import math

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.format.dtypes import float_info, numpy_dtype
from tests.support.suite import Suite, batch, time

pytestmark = pytest.mark.thorough_if_compiled

three = rf.Dim(3, name="three")
suite = Suite()
FUNCTIONS = {
    **{name: getattr(np, name) for name in "exp expm1 log1p sqrt tanh sin cos round".split()},
    "erf": np.vectorize(math.erf),
    "safe_log": np.log,
}
DTYPES = ["float16", "bfloat16", "float64", "int64"]
for dtype in DTYPES:

    def function(x=dimc.Spec([batch, time], dtype)):
        ordered, _, ranks = rf.sort(x, axis=time)
        return {
            "same": x + x - x,
            "sum": rf.reduce_sum(x, axis=time),
            "dot": rf.matmul(x, x, reduce=time),
            "max": rf.reduce_max(rf.cumsum(ordered, spatial_dim=ranks), axis=ranks),
            "slots": rf.scatter(x, indices=rf.range_over_dim(time) % 3, indices_dim=time, out_dim=three),
            "mod": -x % 3,
            "pow": x ** (x * 0 + 2),
            **({name: getattr(rf, name)(x) for name in FUNCTIONS} if "float" in x.dtype else {}),
        }

    function.__name__ = dtype
    suite.export(function)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["numpy", "cpu", "cuda"], indirect=True)
def test_nothing_is_lost(backend, dtype):
    exact = {"float16": 1.5, "bfloat16": 2.0**100, "float64": 1 + 2.0**-40, "int64": 2**40 + 1}[dtype]
    result = suite.on(backend)[dtype](x=[[1] * 3072, [exact], []])
    assert {array.dtype for array in result.values()} == {numpy_dtype(dtype)}
    assert (result["same"][1, 0], result["sum"].tolist(), result["dot"][0]) == (exact, [3072, exact, 0], 3072)
    assert (result["max"][:2].tolist(), result["slots"].tolist()) == (
        [3072, exact],
        [[1024] * 3, [exact, 0, 0], [0] * 3],
    )


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("backend", ["numpy", "cpu", "cuda"], indirect=True)
def test_functions_have_the_precision_of_their_dtype(backend, dtype):
    x = np.array([1e-4, 0.01, 0.124, 0.126, 0.7, 1.5, 2.5, 3.1, 9.9], numpy_dtype(dtype))
    result = suite.on(backend)[dtype](x=[x])
    for name, function in (FUNCTIONS | {"mod": lambda x: -x % 3, "pow": np.square}).items():
        expected = function(x.astype(float)).astype(x.dtype).astype(float)
        # A power is computed from its logarithm, and takes on that one's rounding.
        roundings = 8 + (name == "pow") * abs(np.log(expected.clip(1e-30, None))).max()
        np.testing.assert_allclose(result[name][0].astype(float), expected, roundings * float(float_info(dtype).eps))


def test_float64_far_from_zero():
    x = np.array([-12345.678, 1e7 + 0.1, np.inf, -np.inf, np.nan])
    result = suite.on("cpu").float64(x=[x])
    with np.errstate(invalid="ignore"):
        for name, function in {"sin": np.sin, "cos": np.cos, "tanh": np.tanh, "mod": lambda x: -x % 3}.items():
            np.testing.assert_allclose(result[name][0], function(x), rtol=1e-13, err_msg=name)


def test_a_float64_remainder_is_exact_at_any_quotient():
    x = np.array([1e17, -1e30, 2.0**1000, 1.7e308, 3e-300, 3.0])
    assert suite.on("cpu").float64(x=[x])["mod"][0].tolist() == (-x % 3).tolist()


@pytest.mark.thorough
def test_they_compile_for_cuda():
    assert ".f64" in dimc.compile(suite.exports, target="cuda").text("ptx")


def test_portable_vulkan_refuses_them():
    with pytest.raises(dimc.DimcError, match=r"test_dtypes.py:\d+: a portable Vulkan build has no float16"):
        dimc.compile(suite.exports, target="vulkan")


def test_small_functions():
    """Outside an export, constants are computed at once."""
    a = rf.convert_to_tensor([-1.0, 0.0, 2.0], dims=[three], device="cuda")
    half = rf.ones([three], dtype="float16")
    for tensor, expected in [
        (rf.constant(7, dims=[three], like=half), np.full(3, 7, "float16")),
        (rf.full(dims=[], fill_value=True), np.array(True)),
        (rf.zeros_like(half) + rf.ones_like(half), np.ones(3, "float16")),
        (rf.copy(rf.identity(a)), np.array([-1, 0, 2], "float32")),
        (rf.combine(a, "-", 1), np.array([-2, -1, 1], "float32")),
        (rf.logical_or(rf.compare(a, "<", 0), rf.logical_not(a < 1)), np.array([True, False, True])),
        (rf.log_add_exp(a, a), np.array([-1, 0, 2], "float32") + np.float32(math.log(2))),
        (rf.log_add_exp(a - math.inf, -math.inf), np.full(3, -np.inf, "float32")),
        (rf.safe_log(a, eps=0.5), np.log([0.5, 0.5, 2], dtype="float32")),
        (rf.safe_log(a - 2), np.full(3, -149 * math.log(2), "float32")),
        (rf.swish(a * 0), np.zeros(3, "float32")),
        (rf.dot(a, a, reduce=three), np.array(5, "float32")),
        (rf.reduce_logmeanexp(a * 0, axis=three) + rf.reduce_min(a, axis=three), np.array(-1, "float32")),
        (rf.reduce_logsumexp(a * 0, axis=three), np.array(math.log(3), "float32")),
    ]:
        np.testing.assert_allclose(tensor.raw_tensor, expected, rtol=1e-6, atol=1e-7, strict=True)
