"""Rules for the ops that map elements, and for those that fill a tensor."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import positions as indices_along
from dimc.pytorch.positional import Positional, broadcast
from dimc.pytorch.rules.registry import RULES, AtenCall, dtype_of, rule

_ALIKE = """
    atan2 ceil cos erf exp expm1 floor log log1p maximum minimum neg
    reciprocal relu rsqrt sigmoid sign silu sin sqrt tanh
"""
# These compute in the type of their result.
_ARITHMETIC: dict[str, Callable[..., Any]] = {name: getattr(rf, name) for name in _ALIKE.split()} | {
    "add": lambda x, y, alpha=1: x | y if x.dtype == "bool" else x + (y if alpha == 1 else y * alpha),
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else y * alpha),
    "mul": lambda x, y: x & y if x.dtype == "bool" else x * y,
    "div": lambda x, y, rounding_mode=None: _divided(x, y, rounding_mode),
    "remainder": operator.mod,
    "fmod": lambda x, y: rf.sign(x) * (abs(x) % abs(y)),
    "pow": operator.pow,
    "round.default": rf.round,
    "gelu": lambda x, approximate="none": rf.gelu(x) if approximate == "none" else rf.gelu_tanh(x),
    "leaky_relu": lambda x, slope=0.01: rf.leaky_relu(x, negative_slope=slope),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: scale * rf.where(x > 0, x, alpha * rf.expm1(x * input_scale)),
    "hardtanh": lambda x, least=-1.0, most=1.0: rf.clip_by_value(x, least, most),
    "clamp": rf.clip_by_value,
    "bitwise_and": lambda x, y: x % (y + 1) if x.dtype != "bool" and _is_low_bits(y) else x & y,
    "logical_and": operator.and_,
    **dict.fromkeys(["logical_or", "bitwise_or"], operator.or_),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], operator.xor),
    **dict.fromkeys(["logical_not", "bitwise_not"], operator.invert),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {
    "isnan": lambda x: x != x,
    "isinf": rf.is_infinite,
}
_KEEPING_SIGNS = ("unsqueeze", "expand", "view")


def _is_low_bits(mask: Any) -> bool:
    return isinstance(mask, int) and 0 <= mask < 2**30 and not mask & (mask + 1)


def _divided(x: rf.Tensor, y: Any, rounding: str | None) -> Any:
    if rounding == "trunc":
        return rf.sign(x) * rf.sign(rf.convert_to_tensor(y, dtype=x.dtype)) * (abs(x) // abs(y))
    return x // y if rounding else x / y


def _in_type(call: AtenCall, operand: Any, dtype: str) -> Any:
    """Convert an operand to a dtype. A Python number stays one, so that the frontend sees it."""
    if not isinstance(operand, rf.Tensor | None):
        operand = call.number(operand)
    if isinstance(operand, rf.Tensor):
        return rf.cast(operand, dtype)
    return operand if operand is None else np.dtype(dtype).type(operand).item()


def _mapped(
    function: Callable[..., Any], call: AtenCall, *operands: Any, dtype: str = "", **options: Any
) -> Positional:
    aligned, axes = broadcast(call.sizes, operands)
    first, *others = (_in_type(call, each, dtype or call.dtype) for each in aligned)
    return Positional(function(rf.convert_to_tensor(first, dtype=dtype or call.dtype), *others, **options), axes)


def _compared(function: Callable[..., Any], call: AtenCall, *operands: Any) -> Positional:
    if function is operator.ge and isinstance(operands[1], int) and operands[1] <= 0 and _counts_up(call.node.args[0]):
        return call.filled(True)  # That is how transformers writes a mask which hides nothing.
    examples = [each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in call.node.args]
    stand_ins = [{torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(each), each) for each in examples]
    return _mapped(function, call, *operands, dtype=dtype_of(torch.result_type(stand_ins[0], stand_ins[-1])))


def _counts_up(node: Any) -> bool:
    """Return whether the node holds the positions 0, 1, 2, ..."""
    name = str(node.target).removeprefix("aten.").partition(".")[0]
    if name in _KEEPING_SIGNS or (name == "add" and node.args[1] == 0):
        return _counts_up(node.args[0])
    return name == "arange" and (len(node.args) == 1 or (len(node.args) == 2 and node.args[0] == 0))


RULES.update({name: partial(_mapped, function) for name, function in _ARITHMETIC.items()})
RULES.update({name: partial(_compared, function) for name, function in _COMPARISONS.items()})


@rule("abs")
def _abs(call: AtenCall, x: Positional) -> Positional:
    return Positional(abs(x.tensor), x.axes)


@rule("complex")
def _complex(call: AtenCall, *parts: Positional) -> Positional:
    aligned, axes = broadcast(call.sizes, parts)
    return Positional(rf.make_complex(*aligned), axes)


@rule("where.self")
def _where(call: AtenCall, *operands: Positional) -> Positional:
    (condition, *branches), axes = broadcast(call.sizes, operands)
    return Positional(rf.where(condition, *(_in_type(call, each, call.dtype) for each in branches)), axes)


@rule("alias clone")
def _same(call: AtenCall, x: Positional, **_: Any) -> Positional:
    return x


@rule("_to_copy")
def _converted(call: AtenCall, x: Positional, **_: Any) -> Positional:
    return Positional(x.tensor != 0, x.axes) if call.dtype == "bool" != x.tensor.dtype else x


@rule("copy")
def _copy(call: AtenCall, target: Positional, source: Positional, *_: Any) -> Positional:
    return _converted(call, Positional(source.renamed(target.axes), target.axes))


@rule("full full_like")
def _full(call: AtenCall, like: Any, value: Any, **_: Any) -> Positional:
    return call.filled(value)


@rule("scalar_tensor")
def _scalar(call: AtenCall, value: Any, **_: Any) -> Positional:
    return call.filled(value)


@rule("empty empty_strided empty_permuted")
def _empty(call: AtenCall, *_: Any, **__: Any) -> Positional:
    return call.filled(0)


@rule("arange.start_step")
def _arange(call: AtenCall, start: Any, end: Any, step: Any = 1, **_: Any) -> Positional:
    (dim,) = call.axes()
    places = _in_type(call, indices_along(dim) if dim else rf.convert_to_tensor(0), call.dtype)
    places = places if step == 1 else places * _in_type(call, step, call.dtype)
    return Positional(places if start == 0 else places + _in_type(call, start, call.dtype), [dim])
