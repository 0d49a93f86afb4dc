"""The simulator's instructions against NumPy, on PTX that nvcc makes from kernels.cu."""

import functools
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.cuda_driver import launch

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc here")]
INTS = np.random.default_rng(0).integers(-(2**31), 2**31, 128, np.int32)


@pytest.fixture(scope="module")
def run(simulator, tmp_path_factory):
    ptx = tmp_path_factory.mktemp("cudasim") / "kernels.ptx"
    subprocess.run(["nvcc", "-arch=sm_80", "-ptx", Path(__file__).with_name("kernels.cu"), "-o", ptx], check=True)
    return functools.partial(launch, ptx.read_text())


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_maths(run, random):
    for dtype in (np.float32, np.float64):
        given = (random.normal(size=128) * 10.0 ** random.integers(-3, 12, 128)).astype(dtype)
        x = given.astype(np.float64)
        size = np.abs(given.astype(np.float64))
        want = [np.sin(x), np.tan(x), np.exp(-size), np.log(size), np.tanh(x), np.arctan(x), np.cbrt(x)]
        want += [
            size ** float(dtype(0.3)),
            np.fmod(x, 3),
            [*map(math.erf, x)],
            np.rint(x),
            np.trunc(x + np.sign(x) / 2),
        ]
        want += [np.floor(x), 1 / x, np.sqrt(size), np.log1p(size)]
        got = run(f"maths{8 * given.itemsize}", 2, 64, np.zeros((128, 16), dtype), given)
        assert_allclose(got.T, want, rtol=4 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def test_integers(run):
    def signed(value, bits):
        return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if a * b > 0 else -1)

    x = INTS.tolist()
    for i, got in enumerate(run("integers", 2, 64, np.zeros((128, 16), np.int64), INTS).tolist()):
        a = x[i]
        b = x[i ^ 1] >> 20 | 1
        u = x[i] % 2**32
        wide = signed(x[i] * x[i ^ 2] * 3, 64)
        want = [quotient(a, b), a - b * quotient(a, b), u // 7, quotient(wide, b), a * b >> 32, wide * wide >> 64]
        want += [u.bit_count(), 32 - (u >> b % 32).bit_length(), int(f"{u:032b}"[::-1], 2)]
        want += [int.from_bytes(u.to_bytes(4, "little"), "big"), (u << b % 32 | u >> 32 - b % 32) % 2**32]
        want += [
            signed(a, 16) >> 3,
            signed(a >> 8, 8),
            min(u, b % 2**32),
            min(max(int(np.float32(a)) * 4, -(2**31)), 2**31 - 1),
        ]
        assert got == [*want, 5 + sum(signed(a >> k, 8) * signed(b >> k, 8) for k in (0, 8, 16, 24))], i


def test_halves(run, random):
    def to_bf16(values):
        fraction, exponent = np.frexp(values.astype(np.float64))
        return np.ldexp(np.rint(fraction * 256), exponent - 8)

    x = (random.normal(size=(64, 2)) * 10.0 ** random.integers(-6, 2, (64, 2))).astype(np.float16)
    z = np.zeros(64, np.float32)
    other = x[np.arange(64) ^ 1]
    assert_array_equal(run("halves", 1, 64, np.zeros_like(x), z, x), np.maximum(x * other, x[:, ::-1] - other))
    assert_array_equal(z, to_bf16(to_bf16(x[:, 0]) * 3))


def test_across_lanes(run):
    x = INTS[:32]
    lane = np.arange(32)
    sources = [
        np.where(lane < 3, lane, lane - 3),
        np.where(lane % 8 > 5, lane, lane + 2),
        lane ^ 5,
        lane // 16 * 16 + 1,
    ]
    ballot = np.sum((x & 1) << lane).astype(np.int32)
    assert_array_equal(
        run("across_lanes", 1, 32, np.zeros((32, 6), np.int32), x).T, [*x[sources], [ballot] * 32, [x.min()] * 32]
    )


def test_divergence_and_calls(run):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    want = np.reshape([steps(n + 1) for n in range(192)], (6, 32)).sum(1)
    assert_array_equal(run("divergent", 2, 96, np.zeros(6, np.int32)), want)


def test_atomics(run):
    largest = np.zeros(1, np.int32)
    assert_array_equal(run("histogram", 2, 64, np.zeros(8, np.float32), largest, INTS), np.bincount(INTS & 7))
    assert largest[0] == INTS.max()


def test_tensor_cores(run, random):
    a, b = (random.normal(size=(16, n)).astype(np.float16) for n in (16, 8))
    want = a.astype(float) @ (b * (np.arange(8) < 6))
    assert_allclose(run("product16", 1, 32, np.zeros((16, 8), np.float32), a, b), want, atol=1e-5)
    a, b = (random.normal(size=(n, 8)).astype(np.float32) for n in (16, 8))
    want = np.matmul(*((each.view(np.int32) & ~0x1FFF).view(np.float32) for each in (a, b)))
    assert_allclose(run("product32", 1, 32, np.zeros((16, 8), np.float32), a, b), want, atol=1e-5)
