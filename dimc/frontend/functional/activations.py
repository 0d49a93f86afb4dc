"""Elementwise functions of one tensor."""

import math
from functools import wraps
from typing import Protocol

from dimc.format.dtypes import FLOATS, float_info
from dimc.frontend.core.arithmetic import maximum, where
from dimc.frontend.core.creation import as_float, cast, widened
from dimc.frontend.core.keywords import also_named
from dimc.frontend.core.tensor import Tensor, apply, as_tensor
from dimc.ir import ops


class _Activation(Protocol):
    def __call__(self, a: Tensor) -> Tensor: ...


def _unary(kind: str, a: Tensor) -> Tensor:
    return apply(ops.Unary(kind), a).labelled_like(a)


def _on_floats(function: _Activation) -> _Activation:
    """Make a function take any dtype.

    Integers become float32; 16-bit floats are computed in float32 and rounded once.
    """

    @wraps(function)
    def on_floats(a: Tensor) -> Tensor:
        return cast(function(widened(as_float(a))), as_float(a).dtype)

    return on_floats


def _rounded(kind: str, a: Tensor) -> Tensor:
    """Round floats as `kind` says. An integer is whole already."""
    return cast(_unary(kind, widened(a)), a.dtype) if as_tensor(a).dtype in FLOATS else a


def neg(a: Tensor) -> Tensor:
    """`-a`."""
    return _unary("neg", a)


def abs(a: Tensor) -> Tensor:
    """The absolute value, or the magnitude of a complex number."""
    return _unary("abs", a)


def logical_not(a: Tensor) -> Tensor:
    """`~a`, of truth values."""
    return _unary("not", a)


@_on_floats
def exp(a: Tensor) -> Tensor:
    """The exponential function."""
    return _unary("exp", a)


@_on_floats
def expm1(a: Tensor) -> Tensor:
    """`exp(a) - 1`, without losing digits near 0."""
    return _unary("expm1", a)


@_on_floats
def log(a: Tensor) -> Tensor:
    """The natural logarithm."""
    return _unary("log", a)


@_on_floats
def log1p(a: Tensor) -> Tensor:
    """`log(1 + a)`, without losing digits near 0."""
    return _unary("log1p", a)


@_on_floats
def sqrt(a: Tensor) -> Tensor:
    """The square root."""
    return _unary("sqrt", a)


@_on_floats
def rsqrt(a: Tensor) -> Tensor:
    """`1 / sqrt(a)`."""
    return _unary("rsqrt", a)


@_on_floats
def tanh(a: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _unary("tanh", a)


@_on_floats
def erf(a: Tensor) -> Tensor:
    """The error function."""
    return _unary("erf", a)


@_on_floats
def sin(a: Tensor) -> Tensor:
    """The sine of an angle in radians."""
    return _unary("sin", a)


@_on_floats
def cos(a: Tensor) -> Tensor:
    """The cosine of an angle in radians."""
    return _unary("cos", a)


def floor(a: Tensor) -> Tensor:
    """The greatest integer that is not above `a`, in its dtype."""
    return _rounded("floor", a)


def ceil(a: Tensor) -> Tensor:
    """The least integer that is not below `a`, in its dtype."""
    return _rounded("ceil", a)


def round(a: Tensor) -> Tensor:
    """The nearest integer. Halves go to the even neighbour."""
    return _rounded("round", a)


def sign(a: Tensor) -> Tensor:
    """The sign as -1, 0 or 1, in the dtype of `a`. NaN stays NaN."""
    return where(as_tensor(a) != a, a, cast(a > 0, a.dtype) - cast(a < 0, a.dtype))


@also_named(x="a")
def identity(a: Tensor) -> Tensor:
    """`a` as it is."""
    return a


def square(a: Tensor) -> Tensor:
    """`a * a`."""
    return as_tensor(a) * a


def reciprocal(a: Tensor) -> Tensor:
    """`1 / a`."""
    return 1 / as_tensor(a)


def relu(a: Tensor) -> Tensor:
    """`max(a, 0)`."""
    return where(as_tensor(a) <= 0, 0, a)  # Unlike the maximum, this has no slope at 0.


@also_named(x="a")
def relu_square(a: Tensor) -> Tensor:
    """`relu(a) ** 2`."""
    return square(relu(a))


@_on_floats
def sigmoid(a: Tensor) -> Tensor:
    """The logistic function, `1 / (1 + exp(-a))`."""
    return 1 / (1 + exp(-a))


@_on_floats
def log_sigmoid(a: Tensor) -> Tensor:
    """`log(sigmoid(a))`, without overflow."""
    is_negative = a < 0  # One test for both terms, so that every derivative is right at 0.
    return where(is_negative, a, 0) - log1p(exp(where(is_negative, a, -a)))


@_on_floats
def silu(a: Tensor) -> Tensor:
    """`a * sigmoid(a)`."""
    return a / (1 + exp(-a))


def swish(a: Tensor) -> Tensor:
    """`a * sigmoid(a)`, which is another name for `silu`."""
    return silu(a)


@_on_floats
def gelu(a: Tensor) -> Tensor:
    """The Gaussian error linear unit in its exact form, with the error function."""
    return 0.5 * a * (1 + erf(a * math.sqrt(0.5)))


@_on_floats
def gelu_tanh(a: Tensor) -> Tensor:
    """The approximation of `gelu` with tanh, as in GPT-2."""
    return a * sigmoid(2 * math.sqrt(2 / math.pi) * (a + 0.044715 * a * a * a))


def leaky_relu(a: Tensor, *, negative_slope: float = 0.01) -> Tensor:
    """`a` where it is positive, and elsewhere `a * negative_slope`."""
    return where(as_tensor(a) > 0, a, a * negative_slope)


@_on_floats
def softplus(a: Tensor) -> Tensor:
    """`log(1 + exp(a))`, without overflow."""
    return -log_sigmoid(-a)


@_on_floats
def elu(a: Tensor) -> Tensor:
    """`a` where it is positive, and elsewhere `exp(a) - 1`."""
    return where(a > 0, a, expm1(a))


@_on_floats
def selu(a: Tensor) -> Tensor:
    """The scaled `elu` of self-normalising networks."""
    return 1.0507009873554805 * where(a > 0, a, 1.6732632423543772 * expm1(a))


def safe_log(a: Tensor, *, eps: float | None = None) -> Tensor:
    """`log(max(a, eps))`. `eps` defaults to the dtype's smallest positive number."""
    if eps is None:
        eps = float(float_info(as_float(a).dtype).smallest_subnormal)
    # The bound is applied last, since CPU code takes subnormal numbers for 0.
    return maximum(log(relu(a)), math.log(eps) if eps else -math.inf)


def is_finite(a: Tensor) -> Tensor:
    """Whether `a` is neither infinite nor NaN."""
    return abs(a) < math.inf


def is_infinite(a: Tensor) -> Tensor:
    """Whether `a` is infinite, of either sign."""
    return abs(a) == math.inf


def is_neg_infinite(a: Tensor) -> Tensor:
    """Whether `a` is -inf."""
    return as_tensor(a) == -math.inf
