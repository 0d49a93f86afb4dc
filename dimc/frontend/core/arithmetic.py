"""Elementwise functions of two or more operands: how they line up, which dtype they get, and what they compute."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from numbers import Real

import numpy as np

import dimc.frontend as rf
from dimc.errors import DimcError, suggest
from dimc.format.dtypes import COMPLEX, DTYPES, FLOATS, float_info, kind_of
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, ones_like, widened
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.ir import ops
from dimc.ir.dims import show, unique
from dimc.ir.types import lookalike

_WIDTHS = (*DTYPES, *COMPLEX)
_NARROWEST = {"integer": "int32", "float": "float16", "complex": "complex64"}
_is_broadcasting = ContextVar("dimc_broadcasting", default=False)


def promoted(*operands: Operand) -> list[Tensor]:
    """Convert the operands to the widest dtype among the tensors.

    A Python number widens that only if it is of a higher kind, as a float is beside integers.
    """
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Tensor)}
    dtype = "float32" if dtypes == {"float16", "bfloat16"} else max(dtypes, key=_WIDTHS.index, default="bool")
    for operand in operands:
        if not isinstance(operand, Tensor):
            if not isinstance(operand, int | float | complex | np.generic | np.ndarray) or np.ndim(operand):
                as_tensor(operand)  # It raises, and names the likely mistake.
            kind = "complex" if np.iscomplexobj(operand) else kind_of(np.asarray(operand).dtype)
            if _WIDTHS.index(dtype) < _WIDTHS.index(_NARROWEST.get(kind, "bool")):
                dtype = "float32" if kind == "float" else _NARROWEST[kind]
    if dtype in COMPLEX and "float64" in dtypes:
        dtype = "complex128"
    return [convert_to_tensor(operand, dtype=dtype) for operand in operands]


def _needs_float32(tensor: Operand, number: Operand) -> bool:
    """Whether float16 would turn the number into infinity, or lose digits of it on the way to 0."""
    if not isinstance(tensor, Tensor) or tensor.dtype != "float16" or not isinstance(number, Real):
        return False
    size = abs(float(number))
    limits = float_info("float16")
    return 0 < size < float(limits.smallest_normal) or float(limits.max) < size < math.inf


def _outgrows_float16(a: Operand, b: Operand) -> bool:
    return _needs_float32(a, b) or _needs_float32(b, a)


def _paired(a: Operand, b: Operand) -> list[Tensor]:
    if _outgrows_float16(a, b):
        return [convert_to_tensor(each, dtype="float32") for each in (a, b)]
    return promoted(a, b)


@contextmanager
def broadcasting() -> Iterator[None]:
    """Let a library function's operands combine in all their dims. It must not call the user's code."""
    token = _is_broadcasting.set(True)
    try:
        yield
    finally:
        _is_broadcasting.reset(token)


def _lined_up(
    what: str,
    function: Callable[..., Tensor],
    operands: Sequence[Tensor],
    allow_broadcast_all_sources: bool | None,
    dim_order: Sequence[Dim] | None = None,
) -> Tensor:
    """Apply an elementwise function to operands that line up by dim, and refuse an unintended outer product."""
    dims = unique(dim for operand in operands for dim in operand.dims)
    is_allowed = allow_broadcast_all_sources or _is_broadcasting.get()
    if not is_allowed and all(len(operand.dims) < len(dims) for operand in operands):
        first = max(operands, key=lambda operand: len(operand.dims))
        lacking = [dim for dim in dims if dim not in first.dims]
        hint = lookalike(
            lacking, [dim for dim in first.dims if any(dim not in each.dims for each in operands if each.dims)]
        )
        raise DimcError(
            f"{what} of {' and '.join(show(operand.dims) for operand in operands)}: each has a dim that another lacks. "
            f"For all their combinations, use combine_bc, compare_bc or allow_broadcast_all_sources=True{hint}"
        )
    order = unique([*(dim for dim in dim_order or () if dim in dims), *dims])
    with broadcasting():
        result = function(*operands).copy_transpose(order)
    result.feature_dim = _agreed([operand.feature_dim for operand in operands])
    result.sparse_dim = _agreed([operand.sparse_dim for operand in operands]) if "int" in result.dtype else None
    return result


def _agreed(dims: Sequence[Dim | None]) -> Dim | None:
    named = {dim for dim in dims if dim}
    return named.pop() if len(named) == 1 else None


def _binary(kind: str, a: Tensor, b: Tensor) -> Tensor:
    return apply(ops.Binary(kind), a, b)


def _in_float32(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Wrap a binary function so that it computes in float32.

    A function that is made of several ops then rounds 16-bit floats only once.
    """

    def in_float32(a: Tensor, b: Tensor) -> Tensor:
        result = function(widened(a), widened(b))
        return cast(result, a.dtype) if a.dtype in FLOATS else result

    return in_float32


def _mod(a: Tensor, b: Tensor) -> Tensor:
    remainder = _binary("rem", a, b)
    remainder = where((remainder != 0) & ((remainder < 0) != (b < 0)), remainder + b, remainder)
    return remainder if a.dtype in FLOATS else where(b == 0, 0, remainder)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    remainder = _binary("rem", a, b)
    rounded_up = cast((remainder != 0) & ((remainder < 0) != (b < 0)), a.dtype)
    if a.dtype in FLOATS:
        return where(b == 0, _binary("div", a, b), apply(ops.Unary("round"), (a - remainder) / b) - rounded_up)
    return where(b == 0, 0, _binary("div", a, b) - rounded_up)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype in FLOATS:
        return _binary("pow", base, exponent)
    # Only the bases 0, 1 and -1 do not overflow beyond 6 bits of exponent, and for those its parity is enough.
    bits = where((exponent < 0) | (exponent > 63), 62 + exponent % 2, exponent)
    factor = where((exponent < 0) & (abs(base) > 1), 0, base)
    result = ones_like(factor)
    for _ in range(6):
        result = where(bits % 2 == 1, result * factor, result)
        factor = factor * factor
        bits = bits // 2
    return result


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    is_first = a >= b  # One test for both terms, so that every derivative is right where they are equal.
    larger = where(is_first, a, b)
    smaller = where(is_first, b, a)
    difference = where((a == b) & rf.is_infinite(a), 0, smaller - larger)
    return larger + rf.log1p(rf.exp(difference))


def _integer_power(base: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return base if exponent else ones_like(base)
    half = _integer_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


_COMBINATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": partial(_binary, "add"),
    "sub": partial(_binary, "sub"),
    "mul": partial(_binary, "mul"),
    "truediv": lambda a, b: _binary("div", as_float(a), as_float(b)),
    "floordiv": _in_float32(_floor_divide),
    "mod": _in_float32(_mod),
    "pow": _in_float32(_power),
    "maximum": partial(_binary, "max"),
    "minimum": partial(_binary, "min"),
    "logical_and": partial(_binary, "and"),
    "logical_or": partial(_binary, "or"),
    "logaddexp": _in_float32(_log_add_exp),
    "squared_difference": lambda a, b: _integer_power(_binary("sub", a, b), 2),
}
_SPELLINGS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"}
_SPELLINGS |= {"max": "maximum", "min": "minimum", "and": "logical_and", "or": "logical_or"}
_COMPARISONS = {"==": "eq", "!=": "ne", "<>": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_COMPARISONS |= {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"}
_COMPARISONS |= {"greater": "gt", "greater_equal": "ge"}


def combine(
    a: Operand,
    kind: str,
    b: Operand,
    *,
    allow_broadcast_all_sources: bool | None = None,
    dim_order: Sequence[Dim] | None = None,
) -> Tensor:
    """`a <kind> b`, where `kind` is a name such as "add" or "maximum", or an operator such as "+"."""
    kind = _SPELLINGS.get(kind, kind)
    if kind not in _COMBINATIONS:
        raise DimcError(f"combine has no kind {kind!r}{suggest(kind, _COMBINATIONS)}")
    function = _COMBINATIONS[kind]
    if kind == "pow" and isinstance(b, int | float) and b in range(17):
        function = _in_float32(lambda base, _: _integer_power(base, int(b)))
    result = _lined_up(kind, function, _paired(a, b), allow_broadcast_all_sources, dim_order)
    return cast(result, "float16") if _outgrows_float16(a, b) else result


def compare(
    a: Operand,
    kind: str,
    b: Operand,
    *,
    allow_broadcast_all_sources: bool | None = None,
    dim_order: Sequence[Dim] | None = None,
) -> Tensor:
    """`a <kind> b`, where `kind` is a name such as "less_equal", or an operator such as "<="."""
    if kind not in _COMPARISONS:
        raise DimcError(f"compare has no kind {kind!r}{suggest(kind, _COMPARISONS)}")
    function = partial(apply, ops.Compare(_COMPARISONS[kind]))
    return _lined_up("comparison", function, _paired(a, b), allow_broadcast_all_sources, dim_order)


def combine_bc(a: Operand, kind: str, b: Operand, *, dim_order: Sequence[Dim] | None = None) -> Tensor:
    """`combine` for operands that each have a dim the other lacks."""
    return combine(a, kind, b, allow_broadcast_all_sources=True, dim_order=dim_order)


def compare_bc(a: Operand, kind: str, b: Operand, *, dim_order: Sequence[Dim] | None = None) -> Tensor:
    """`compare` for operands that each have a dim the other lacks."""
    return compare(a, kind, b, allow_broadcast_all_sources=True, dim_order=dim_order)


def add(a: Operand, b: Operand) -> Tensor:
    """`a + b`."""
    return combine(a, "add", b)


def sub(a: Operand, b: Operand) -> Tensor:
    """`a - b`."""
    return combine(a, "sub", b)


def mul(a: Operand, b: Operand) -> Tensor:
    """`a * b`."""
    return combine(a, "mul", b)


def true_divide(a: Operand, b: Operand) -> Tensor:
    """`a / b`. Integers become float32."""
    return combine(a, "truediv", b)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """`a // b`, which rounds down as in Python. An integer divided by 0 gives 0."""
    return combine(a, "floordiv", b)


def mod(a: Operand, b: Operand) -> Tensor:
    """`a % b`, which has the sign of `b` as in Python."""
    return combine(a, "mod", b)


def pow(a: Operand, b: Operand) -> Tensor:
    """`a ** b`."""
    return combine(a, "pow", b)


def squared_difference(a: Operand, b: Operand) -> Tensor:
    """`(a - b) ** 2`."""
    return combine(a, "squared_difference", b)


def log_add_exp(a: Operand, b: Operand) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    return combine(a, "logaddexp", b)


def logical_and(a: Operand, b: Operand) -> Tensor:
    """`a & b`, of truth values."""
    return combine(a, "logical_and", b)


def logical_or(a: Operand, b: Operand) -> Tensor:
    """`a | b`, of truth values."""
    return combine(a, "logical_or", b)


def equal(a: Operand, b: Operand) -> Tensor:
    """`a == b`."""
    return compare(a, "equal", b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    """`a != b`."""
    return compare(a, "not_equal", b)


def less(a: Operand, b: Operand) -> Tensor:
    """`a < b`."""
    return compare(a, "less", b)


def less_equal(a: Operand, b: Operand) -> Tensor:
    """`a <= b`."""
    return compare(a, "less_equal", b)


def greater(a: Operand, b: Operand) -> Tensor:
    """`a > b`."""
    return compare(a, "greater", b)


def greater_equal(a: Operand, b: Operand) -> Tensor:
    """`a >= b`."""
    return compare(a, "greater_equal", b)


def ceil_divide(a: Operand, b: Operand) -> Tensor:
    """`a / b`, rounded up."""
    dividend, divisor = promoted(a, b)
    return -(-dividend // divisor)


def maximum(a: Operand, b: Operand, *other_tensors: Operand) -> Tensor:
    """The greatest of the operands, element by element. NaN wins."""
    return reduce(maximum, other_tensors, combine(a, "maximum", b))


def minimum(a: Operand, b: Operand, *other_tensors: Operand) -> Tensor:
    """The least of the operands, element by element. NaN wins."""
    return reduce(minimum, other_tensors, combine(a, "minimum", b))


def where(cond: Operand, true_: Operand, false_: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """`true_` where `cond` holds, else `false_`. The branch not taken has no effect, even if it is NaN."""
    operands = [convert_to_tensor(cond), *promoted(true_, false_)]
    return _lined_up("where", partial(apply, ops.Select()), operands, allow_broadcast_all_sources)


def clip_by_value(
    x: Tensor,
    clip_value_min: Operand | None = None,
    clip_value_max: Operand | None = None,
    *,
    allow_broadcast_all_sources: bool = False,
) -> Tensor:
    """`x`, kept between the bounds that are given."""
    for kind, bound in (("maximum", clip_value_min), ("minimum", clip_value_max)):
        if bound is not None:
            x = combine(x, kind, bound, allow_broadcast_all_sources=allow_broadcast_all_sources)
    return x


def lerp(start: Operand, end: Operand, weight: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """`start + (end - start) * weight`."""
    operands = promoted(start, end, weight)
    return _lined_up("lerp", lambda a, b, fraction: a + (b - a) * fraction, operands, allow_broadcast_all_sources)
