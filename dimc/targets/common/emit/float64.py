"""The float64 functions that IREE's CPU code cannot link, or has only to a few digits near 0."""

import math
from collections.abc import Callable, Iterable

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.remainder import exact_remainder

# Pi in pieces, of which the first two have exact products with a number of 26 bits.
_PI_HIGH = math.floor(math.pi * 2**25) / 2**25
_PI = (_PI_HIGH, math.pi - _PI_HIGH, math.sin(math.pi))


def _series(x: Ssa, step: Ssa, ratios: Iterable[float]) -> Ssa:
    """`x` plus terms of which each is the one before it times `step` times its ratio."""
    total = x.like(1)
    for ratio in reversed(list(ratios)):
        total = total * step * ratio + 1
    return x * total


def _near_zero(x: Ssa, ratios: Iterable[float], otherwise: Ssa) -> Ssa:
    return x.call("math.absf").compare("lt", 0.125).select(_series(x, x, ratios), otherwise)


def _expm1(x: Ssa) -> Ssa:
    return _near_zero(x, (1 / power for power in range(2, 13)), x.call("math.exp") - 1)


def _log1p(x: Ssa) -> Ssa:
    return _near_zero(x, ((1 - power) / power for power in range(2, 19)), (x + 1).call("math.log"))


def _tanh(x: Ssa) -> Ssa:
    grown = _expm1(x.min(20) * 2)
    return grown / (grown + 2)


def _wave(x: Ssa, phase: float) -> Ssa:
    """The sine of `x + phase * pi`."""
    whole = (x / math.pi + phase).call("math.roundeven")
    for piece in _PI:
        x -= (whole - phase) * piece
    x = x.min(2).max(-2)  # Of a huge angle no digit is left, but the result stays a sine.
    sine = _series(x, x * x, (-1 / (power * (power - 1)) for power in range(3, 27, 2)))
    return (whole * 0.5).call("math.floor").compare("eq", whole * 0.5).select(sine, sine * -1)


FUNCTIONS: dict[str, Callable[..., Ssa]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "sin": lambda x: _wave(x, 0),
    "cos": lambda x: _wave(x, 0.5),
    "rem": exact_remainder,
}
