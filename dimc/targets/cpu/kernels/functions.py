"""Functions for which the kernels have a faster form than IREE's."""

import math
from collections.abc import Iterable
from functools import cache, reduce

import numpy as np

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I32

# erf(x) / x as a ratio of polynomials in x**2: a minimax fit up to where erf is 1 in float32. It is good to 4e-7.
_ERF_LIMIT = 3.92
_ERF_ABOVE = (2.05009128e-06, 0.000284883943, 0.00376564245, 0.0527488036, 0.190406962, 1.12837915)
_ERF_BELOW = (3.80918221e-05, 0.00116254292, 0.0149692671, 0.11410933, 0.502076517, 1.0)


def _polynomial(x: Ssa, coefficients: Iterable[float]) -> Ssa:
    first, *others = coefficients
    return reduce(lambda total, coefficient: total.fma(x, coefficient), others, x.like(first))


@cache
def _exp2_coefficients(degree: int) -> list[float]:
    """The Chebyshev interpolant of 2**x on [-1/2, 1/2], from the highest power down."""
    interpolant = np.polynomial.Chebyshev.interpolate(np.exp2, degree, [-0.5, 0.5])
    return [*interpolant.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _clamped(x: Ssa, limit: float) -> Ssa:
    """Clamp to [-limit, limit]. It keeps NaN, and takes two instructions on x86."""
    x = x.like(limit).compare("lt", x).select(x.like(limit), x)
    return x.like(-limit).compare("gt", x).select(x.like(-limit), x)


def erf(x: Ssa) -> Ssa:
    if not x.type.is_vector:
        return x.call("math.erf")
    x = _clamped(x, _ERF_LIMIT + 0.5)  # There the ratio has passed 1, with or without fused multiplication.
    square = x * x
    return _clamped(x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW), 1)


def exp2(x: Ssa, degree: int = 6) -> Ssa:
    """2**x for x <= 128. It keeps NaN, and is 0 from -127 down, where slow subnormal numbers would begin.

    A polynomial of degree 6 is good to float32's last bit, and one of degree 4 to 4e-6.
    """
    x = x.compare("lt", -126).select(x.like(-127), x)
    # Adding this rounds x to an integer, and leaves that plus float32's exponent bias in the lowest bits.
    rounder = 1.5 * 2**23 + 127
    shifted = x + rounder
    fraction = x - (shifted - rounder)
    power = _polynomial(fraction, _exp2_coefficients(degree))
    return power * shifted.convert("arith.bitcast", I32).call("arith.shli", 23).convert("arith.bitcast", F32)


def exp(x: Ssa) -> Ssa:
    """e**x, as exact as softmax needs it: its error grows with x, as that of x itself does."""
    power = x * math.log2(math.e)
    return exp2(power.compare("gt", 128).select(x.like(128), power))


FUNCTIONS = {"erf": erf}
