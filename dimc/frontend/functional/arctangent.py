"""`atan2`, made of arithmetic alone, so that it runs in any kernel and has every derivative."""

import math

from dimc.frontend.core.arithmetic import promoted, where
from dimc.frontend.core.creation import as_float, cast, widened
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.frontend.functional.activations import is_infinite, sign, sqrt

_HALVINGS = 2
# The terms of the Taylor series. After the halvings, each is at most 1/25 of the one before.
_TERMS = {"float32": 5, "float64": 11}


def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y) in radians, from -pi to pi. Zeros and infinities count with their signs."""
    operands = [as_float(each) for each in promoted(y, x)]
    rise, run = map(widened, operands)
    is_steep = abs(rise) > abs(run)
    smaller = where(is_steep, run, rise)
    larger = where(is_steep, rise, run)
    ratio = smaller / where(larger == 0, 1, larger)
    ratio = where(is_infinite(rise) & is_infinite(run), sign(rise) * sign(run), ratio)
    angle = _arctangent(ratio)
    half_turn = (1 - 2 * cast(_has_sign_bit(rise), angle.dtype)) * math.pi
    angle = where(is_steep, half_turn / 2 - angle, where(_has_sign_bit(run), angle + half_turn, angle))
    return cast(angle, operands[0].dtype)


def _has_sign_bit(a: Tensor) -> Tensor:
    return (a < 0) | (1 / a < 0)


def _arctangent(ratio: Tensor) -> Tensor:
    """Compute the arctangent of a ratio from -1 to 1: halve the angle, sum its Taylor series, and double it back."""
    for _ in range(_HALVINGS):
        ratio = ratio / (1 + sqrt(1 + ratio * ratio))
    *coefficients, last = (1 / (2 * term + 1) for term in range(_TERMS[ratio.dtype]))
    series = ratio * ratio * last
    for coefficient in reversed(coefficients[1:]):
        series = ratio * ratio * (coefficient - series)
    return (ratio - ratio * series) * (1 << _HALVINGS)
