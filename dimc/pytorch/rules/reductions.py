"""Rules for the ops that reduce or run along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dimc.frontend as rf
from dimc.pytorch.positional import Positional
from dimc.pytorch.rules.registry import RULES, AtenCall, require, rule

Positions = int | Sequence[int] | None

# These compute in the type of their result.
_REDUCTIONS: dict[str, Callable[..., rf.Tensor]] = {
    "sum": rf.reduce_sum,
    "mean": rf.reduce_mean,
    "prod": rf.reduce_prod,
    "any": rf.reduce_any,
    "amax": rf.reduce_max,
    "amin": rf.reduce_min,
    "max.default": rf.reduce_max,
    "min.default": rf.reduce_min,
}
_ALONG_ONE_AXIS: dict[str, Callable[[rf.Tensor, rf.Dim], rf.Tensor]] = {
    "_softmax": lambda x, axis: rf.softmax(x, axis=axis),
    "_log_softmax": lambda x, axis: rf.log_softmax(x, axis=axis),
    "cumprod": lambda x, axis: rf.cumprod(x, spatial_dim=axis),
    "cumsum": lambda x, axis: rf.cumsum(x, spatial_dim=axis),
}


def _reduced(function: Callable[..., rf.Tensor], x: Positional, dim: Positions, keepdim: bool) -> Positional:
    positions = [dim] if isinstance(dim, int) else dim or range(len(x.axes))
    if not x.axes:
        return x
    x, axes = x.along(*positions)
    return x.without(function(x.tensor, axis=axes), positions, keeps=keepdim)


def _plain(
    function: Callable[..., rf.Tensor],
    call: AtenCall,
    x: Positional,
    dim: Positions = None,
    keepdim: bool = False,
    **_: Any,
) -> Positional:
    tensor = x.tensor != 0 if call.dtype == "bool" != x.tensor.dtype else rf.cast(x.tensor, call.dtype)
    return _reduced(function, Positional(tensor, x.axes), dim, keepdim)


def _along_axis(
    function: Callable[[rf.Tensor, rf.Dim], rf.Tensor], call: AtenCall, x: Positional, dim: int, *_: Any, **__: Any
) -> Positional:
    x, (axis,) = x.along(dim)
    return Positional(function(rf.cast(x.tensor, call.dtype), axis), x.axes)


def _best_place(
    function: Callable[..., rf.Tensor], call: AtenCall, x: Positional, dim: int | None = None, keepdim: bool = False
) -> Positional:
    require(dim is not None or len(x.axes) == 1, "an argmax or argmin over several axes")
    return _reduced(lambda tensor, axis: function(tensor, axis=axis[0]), x, dim, keepdim)


def _best_and_place(name: str, call: AtenCall, x: Positional, dim: int, keepdim: bool = False) -> list[Positional]:
    return [RULES[f"{prefix}{name}"](call, x, dim, keepdim) for prefix in ("a", "arg")]


RULES.update({name: partial(_plain, function) for name, function in _REDUCTIONS.items()})
RULES.update({name: partial(_along_axis, function) for name, function in _ALONG_ONE_AXIS.items()})
RULES.update(argmax=partial(_best_place, rf.reduce_argmax), argmin=partial(_best_place, rf.reduce_argmin))
RULES.update({f"{name}.dim": partial(_best_and_place, name) for name in ("max", "min")})


@rule("var.correction")
def _var(
    call: AtenCall, x: Positional, dim: Positions = None, correction: float | None = None, keepdim: bool = False
) -> Positional:
    less = 1 if correction is None else correction
    return _reduced(lambda tensor, axis: rf.moments(tensor, axis, correction=less)[1], x, dim, keepdim)


@rule("linalg_vector_norm")
def _norm(
    call: AtenCall, x: Positional, order: float = 2, dim: Positions = None, keepdim: bool = False, **_: Any
) -> Positional:
    require(order > 0, "a norm of this order")

    def norm(tensor: rf.Tensor, axis: Sequence[rf.Dim]) -> rf.Tensor:
        if order == math.inf:
            return rf.reduce_max(abs(tensor), axis=axis)
        total = rf.reduce_sum(abs(tensor) ** order, axis=axis)
        return rf.sqrt(total) if order == 2 else total ** (1 / order)

    return _reduced(norm, x, dim, keepdim)


@rule("topk")
def _top_k(call: AtenCall, x: Positional, k: Any, dim: int = -1, largest: bool = True, *_: Any) -> list[Positional]:
    x, (axis,) = x.along(dim)
    ranks = call.sizes.dim(call.shape[dim], x.axes)
    values, indices, _ranks = rf.top_k(x.tensor if largest else -x.tensor, axis=axis, k_dim=ranks)
    assert isinstance(indices, rf.Tensor)
    return [x.replacing(each, [dim], [ranks]) for each in (values if largest else -values, indices)]


@rule("sort")
def _sort(call: AtenCall, x: Positional, dim: int = -1, descending: bool = False, **_: Any) -> list[Positional]:
    x, (axis,) = x.along(dim)
    values, indices, ranks = rf.sort(x.tensor, axis=axis, descending=descending)
    return [x.replacing(each, [dim], [ranks]) for each in (values, indices)]
