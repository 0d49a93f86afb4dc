"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable

from dimc.frontend.arithmetic import maximum, where
from dimc.frontend.creation import as_float, cast, widened
from dimc.frontend.tensor import Tensor, apply, as_tensor
from dimc.ir import ops
from dimc.runtime.dtypes import FLOATS, float_info


def _primitive(kind: str) -> Callable[[Tensor], Tensor]:
    return lambda a: apply(ops.Unary(kind), a).labelled_like(a)


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Integers become float32; 16-bit floats are computed in float32 and rounded once."""
    return lambda a: cast(function(widened(as_float(a))), as_float(a).dtype)


def _rounding(kind: str) -> Callable[[Tensor], Tensor]:
    return lambda a: _on_floats(_primitive(kind))(a) if as_tensor(a).dtype in FLOATS else a


neg = _primitive("neg")
abs = _primitive("abs")
logical_not = _primitive("not")
exp = _on_floats(_primitive("exp"))
expm1 = _on_floats(_primitive("expm1"))
log = _on_floats(_primitive("log"))
log1p = _on_floats(_primitive("log1p"))
sqrt = _on_floats(_primitive("sqrt"))
rsqrt = _on_floats(_primitive("rsqrt"))
tanh = _on_floats(_primitive("tanh"))
erf = _on_floats(_primitive("erf"))
sin = _on_floats(_primitive("sin"))
cos = _on_floats(_primitive("cos"))
floor = _rounding("floor")
ceil = _rounding("ceil")
round = _rounding("round")  # Halves go to the even neighbour.


def identity(a: Tensor) -> Tensor:
    return a


def square(a: Tensor) -> Tensor:
    return as_tensor(a) * a


def reciprocal(a: Tensor) -> Tensor:
    return 1 / as_tensor(a)


def relu(a: Tensor) -> Tensor:
    return where(as_tensor(a) <= 0, 0, a)  # Unlike the maximum, this has no slope at 0.


def relu_square(a: Tensor) -> Tensor:
    return square(relu(a))


@_on_floats
def sigmoid(a: Tensor) -> Tensor:
    return 1 / (1 + exp(-a))


@_on_floats
def log_sigmoid(a: Tensor) -> Tensor:
    is_negative = a < 0  # One test for both terms, so that every derivative is right at 0.
    return where(is_negative, a, 0) - log1p(exp(where(is_negative, a, -a)))


@_on_floats
def silu(a: Tensor) -> Tensor:
    return a / (1 + exp(-a))


swish = silu


@_on_floats
def gelu(a: Tensor) -> Tensor:
    """The exact form, with the error function."""
    return 0.5 * a * (1 + erf(a * math.sqrt(0.5)))


@_on_floats
def elu(a: Tensor) -> Tensor:
    return where(a > 0, a, expm1(a))


@_on_floats
def selu(a: Tensor) -> Tensor:
    return 1.0507009873554805 * where(a > 0, a, 1.6732632423543772 * expm1(a))


def safe_log(a: Tensor, *, eps: float | None = None) -> Tensor:
    """`log(max(a, eps))`. `eps` defaults to the dtype's smallest positive number."""
    if eps is None:
        eps = float(float_info(as_float(a).dtype).smallest_subnormal)
    # The bound is applied last, since CPU code takes subnormal numbers for 0.
    return maximum(log(relu(a)), math.log(eps) if eps else -math.inf)


def is_finite(a: Tensor) -> Tensor:
    return abs(a) < math.inf


def is_infinite(a: Tensor) -> Tensor:
    return abs(a) == math.inf


def is_neg_infinite(a: Tensor) -> Tensor:
    return as_tensor(a) == -math.inf
