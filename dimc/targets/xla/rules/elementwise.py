"""Ops that work element by element."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from dimc.format.dtypes import FLOATS, HALVES, INTEGERS
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.saturation import saturating_convert
from dimc.targets.xla.builder import HloBuilder, HloTensor
from dimc.targets.xla.lowering import HloLowering, rule

# For each type: from where on erf rounds to 1, and the degree of the series that reaches the type's precision.
_ERF_SERIES = {"float32": (4.0, 14), "float64": (6.0, 52)}


def widened(code: HloBuilder, tensor: HloTensor) -> HloTensor:
    return code.convert(tensor, "float32") if tensor.dtype in HALVES else tensor


@rule
def _unary(low: HloLowering, op: ops.Unary, value: Value) -> HloTensor:
    code = low.code
    (x,) = low.operands(value)
    return code.convert(_erf(code, widened(code, x)), x.dtype) if op.kind == "erf" else code.map(op.kind, x)


@cache
def _erf_coefficients(end: float, degree: int) -> list[float]:
    """The Chebyshev series of `atanh(erf(x)) / x` from 0 to `end`."""
    count = degree + 1
    angles = [math.pi * (node + 0.5) / count for node in range(count)]
    points = [end * math.cos(angle / 2) ** 2 for angle in angles]
    values = [math.log1p(2 * math.erf(x) / math.erfc(x)) / (2 * x) for x in points]
    sums = [math.fsum(np.cos(order * np.array(angles)) * values) for order in range(count)]
    return [sums[0] / count, *(2 * each / count for each in sums[1:])]


def _erf(code: HloBuilder, x: HloTensor) -> HloTensor:
    """Approximate the error function.

    StableHLO has no erf. As the tanh of a series, it is precise near 0, and saturates at exactly 1.
    """
    end, degree = _ERF_SERIES[x.dtype]
    first, *middle, last = _erf_coefficients(end, degree)
    point = code.map("sub", code.map("mul", code.map("min", code.map("abs", x), end), 2 / end), 1)
    doubled = code.map("add", point, point)
    current = code.full(last, x.dtype, x.dims)
    previous = code.full(0, x.dtype, x.dims)
    for coefficient in reversed(middle):  # Clenshaw's recurrence.
        following = code.map("add", code.map("sub", code.map("mul", doubled, current), previous), coefficient)
        previous = current
        current = following
    series = code.map("add", code.map("sub", code.map("mul", point, current), previous), first)
    return code.map("tanh", code.map("mul", x, series))


@rule
def _binary(low: HloLowering, op: ops.Binary, value: Value) -> HloTensor:
    code = low.code
    left, right = low.operands(value)
    if op.kind == "scale":
        return code.select(code.compare("eq", left, 0), left, code.map("mul", left, right))
    return code.map(op.kind, left, right)


@rule
def _compare(low: HloLowering, op: ops.Compare, value: Value) -> HloTensor:
    return low.code.compare(op.kind, *low.operands(value))


@rule
def _select(low: HloLowering, op: ops.Select, value: Value) -> HloTensor:
    return low.code.select(*low.operands(value))


@rule
def _cast(low: HloLowering, op: ops.Cast, value: Value) -> HloTensor:
    (x,) = low.operands(value)
    if x.dtype in FLOATS and op.dtype in INTEGERS:
        return saturating_convert(low.code, x, op.dtype)
    return low.code.convert(x, op.dtype)


@rule
def _marker(low: HloLowering, op: ops.Marker, value: Value) -> HloTensor:
    return low[value.operands[0]]


@dataclass(frozen=True)
class _HloWord:
    """A tensor with the operators that Threefry's rounds are written in."""

    code: HloBuilder
    tensor: HloTensor

    def _with(self, kind: str, other: _HloWord | int) -> _HloWord:
        return _HloWord(self.code, self.code.map(kind, self.tensor, other if isinstance(other, int) else other.tensor))

    def __add__(self, other: _HloWord | int) -> _HloWord:
        return self._with("add", other)

    def __xor__(self, other: _HloWord | int) -> _HloWord:
        return self._with("xor", other)

    def rotated(self, bits: int) -> _HloWord:
        return self._with("shift_left", bits)._with("or", self._with("shift_right_logical", 32 - bits))


@rule
def _threefry(low: HloLowering, op: ops.Threefry, value: Value) -> HloTensor:
    words = [_HloWord(low.code, each) for each in low.code.aligned(*low.operands(value))]
    encrypted: _HloWord = op.encrypt(words, _HloWord.rotated)
    return encrypted.tensor
