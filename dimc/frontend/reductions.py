"""Functions that work along dims: reductions, softmax and the running sum."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import dimc.frontend as rf
from dimc.errors import DimcError, suggest
from dimc.frontend.activations import exp, is_finite, log, square
from dimc.frontend.arithmetic import combine_bc, maximum, where
from dimc.frontend.creation import as_float, cast, convert_to_tensor, copy, ones, range_over_dim, widened
from dimc.frontend.dims import Dim, as_dim, as_dims
from dimc.frontend.overflow import checked
from dimc.frontend.padding import as_dense, as_ragged, with_lengths_of
from dimc.frontend.tensor import Operand, Tensor, apply, as_tensor
from dimc.ir import ops
from dimc.ir.dims import show

Axes = Dim | Sequence[Dim]
_Along = Callable[[Tensor, tuple[Dim, ...]], Tensor]


def _along(function: _Along, source: Tensor, axis: Axes, use_mask: bool, what: str) -> Tensor:
    axes = as_dims(axis, f"{what}'s axis")
    as_tensor(source).type.require(axes, what)
    if use_mask:
        nested = [dim for dim in source.dims if dim not in axes and any(outer in axes for outer in dim.over)]
        return function(with_lengths_of(source, [*axes, *nested], what), axes)
    dense, dense_axes = as_dense(source, axes)
    return as_ragged(function(dense, tuple(dense_axes)))


def _in_floats(function: _Along) -> _Along:
    return lambda source, axes: cast(function(widened(as_float(source)), axes), as_float(source).dtype)


def _fold(kind: str, source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    return apply(ops.Reduce(kind, axes), source).labelled_like(source) if axes else source


def _sum(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    source = cast(source, "int32") if source.dtype == "bool" else source
    total = copy(cast(_fold("sum", widened(source), axes), source.dtype))
    total.sparse_dim = None
    return total


def _count_factors(axes: Sequence[Dim], beside: Sequence[Dim] = ()) -> tuple[int, list[Tensor]]:
    """A reduction over `axes` takes in as many elements as their product, in a tensor that also holds `beside`."""
    nested = [dim for dim in (*axes, *beside) if any(outer in axes for outer in dim.over)]
    tangled = [dim for dim in axes if dim in nested or any(dim in inner.over for inner in nested)]
    static = math.prod(dim.size for dim in axes if dim.is_static() and dim not in tangled)
    dynamic = [dim.get_size_tensor() for dim in axes if dim.is_dynamic() and dim not in tangled]
    if tangled:
        every = ones(list(dict.fromkeys([*tangled, *nested])), dtype="int32")
        dynamic.append(reduce_sum(every, axis=tangled))
    return static, dynamic


def _divisor(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    """The factors are multiplied as floats, which do not wrap."""
    static, dynamic = _count_factors(axes, source.dims)
    count = convert_to_tensor(float(max(static, 1)), dtype=source.dtype)
    for factor in dynamic:
        count = combine_bc(cast(maximum(factor, 1), source.dtype), "mul", count)
    return count


def _mean(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    return combine_bc(_sum(source, axes), "truediv", _divisor(source, axes))


def _shift(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    """The maximum, for a function whose result does not depend on it."""
    return apply(ops.Detach(0), _fold("max", source, axes)).labelled_like(source)


def _logsumexp(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    largest = _shift(source, axes)
    shift = where(is_finite(largest), largest, 0)
    return log(_sum(exp(source - shift), axes)) + shift


def _logmeanexp(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    return combine_bc(_logsumexp(source, axes), "sub", log(_divisor(source, axes)))


def _first_extreme(kind: str, source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    if len(axes) != 1:
        raise DimcError(f"arg{kind} takes one axis; merge_dims makes one of several")
    # Positions as floats, where those are exact, let both reductions share a kernel.
    is_exact = source.dtype == "float32" and axes[0].is_static() and axes[0].size <= 2**24
    position, nowhere = cast(range_over_dim(axes[0]), "float32" if is_exact else "int32"), 2**31 - 1
    is_extreme = (source == _fold(kind, source, axes)) | (source != source)  # NaN wins, as it does in max and min.
    first = _fold("min", where(is_extreme, position, nowhere), axes)
    index = cast(where(first == nowhere, 0, first), "int32")
    index.sparse_dim = axes[0]
    return index


_MODES: dict[str, _Along] = {
    "sum": _sum,
    "max": partial(_fold, "max"),
    "min": partial(_fold, "min"),
    "mean": _in_floats(_mean),
    "logsumexp": _in_floats(_logsumexp),
    "logmeanexp": _in_floats(_logmeanexp),
    "any": lambda source, axes: _fold("max", cast(source, "bool"), axes),
    "all": lambda source, axes: _fold("min", cast(source, "bool"), axes),
    "argmax": partial(_first_extreme, "max"),
    "argmin": partial(_first_extreme, "min"),
}


def reduce(source: Tensor, *, mode: str, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """Over an empty row, sum, mean, argmax and argmin give 0, and the other modes give their identity."""
    if mode not in _MODES:
        raise DimcError(f"reduce has no mode {mode!r}{suggest(mode, _MODES)}")
    return _along(_MODES[mode], source, axis, use_mask, f"reduce_{mode}")


class _Reduction(Protocol):
    def __call__(self, source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor: ...


reduce_sum: _Reduction = partial(reduce, mode="sum")
reduce_max: _Reduction = partial(reduce, mode="max")
reduce_min: _Reduction = partial(reduce, mode="min")
reduce_mean: _Reduction = partial(reduce, mode="mean")
reduce_logsumexp: _Reduction = partial(reduce, mode="logsumexp")
reduce_logmeanexp: _Reduction = partial(reduce, mode="logmeanexp")
reduce_any: _Reduction = partial(reduce, mode="any")
reduce_all: _Reduction = partial(reduce, mode="all")
reduce_argmax: _Reduction = partial(reduce, mode="argmax")
reduce_argmin: _Reduction = partial(reduce, mode="argmin")


def num_elements_of_shape(
    dims: Axes,
    *,
    use_mask: bool = True,
    source: Tensor | None = None,
    distributed: bool = False,
    device: str | None = None,
) -> int | Tensor:
    """How many elements `dims` span together, padding left out."""
    axes = as_dims(dims, "num_elements_of_shape")
    if use_mask:
        static, dynamic = _count_factors(axes)
    else:
        static = math.prod(dim.size for dim in axes if dim.is_static())
        dynamic = [convert_to_tensor(dim.get_dim_value_tensor()) for dim in axes if dim.is_dynamic()]
    if not dynamic:
        return static
    count, *others = dynamic if static == 1 else [*dynamic, convert_to_tensor(static)]
    for factor in others:
        count = checked("mul", factor, count, f"the number of elements of {show(axes)}")
    return count


def moments(
    x: Tensor,
    axis: Axes,
    *,
    use_mask: bool = True,
    correction: Operand = 0,
    distributed: bool = False,
    compute_dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean and the variance, the latter divided by the count less `correction`."""

    def variance(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
        biased = _mean(square(source - _mean(source, axes)), axes)
        if isinstance(correction, Tensor) or correction:
            count = _divisor(source, axes)
            return combine_bc(biased, "mul", count / (count - correction))
        return biased

    x = cast(x, compute_dtype) if compute_dtype else widened(as_float(x))
    return _along(_mean, x, axis, use_mask, "moments"), _along(variance, x, axis, use_mask, "moments")


def softmax(a: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
    def along(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
        weights = exp(source - _fold("max", source, axes))
        return weights / _sum(weights, axes)

    return _along(_in_floats(along), a, axis, use_mask, "softmax")


def log_softmax(a: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
    def along(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
        shifted = source - _shift(source, axes)
        return shifted - log(_sum(exp(shifted), axes))

    return _along(_in_floats(along), a, axis, use_mask, "log_softmax")


def cumsum(source: Tensor, *, spatial_dim: Dim, exclusive: bool = False) -> Tensor:
    """The running sum along `spatial_dim`. With `exclusive`, an element is not part of its own sum."""
    source = cast(source, "int32") if as_tensor(source).dtype == "bool" else source
    sums = cast(apply(ops.Cumulate(as_dim(spatial_dim, "spatial_dim")), widened(source)), source.dtype)
    sums.feature_dim = source.feature_dim
    return rf.shift_right(sums, axis=spatial_dim, pad_value=0) if exclusive else sums
