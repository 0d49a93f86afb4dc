"""Functions that work along dims: reductions, softmax and the running sum."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import dimc.frontend as rf
from dimc.errors import DimcError, suggest
from dimc.frontend.core.arithmetic import combine_bc, maximum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, copy, ones, range_over_dim, widened
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.overflow import checked
from dimc.frontend.core.ragged import as_dense, as_ragged, with_lengths_of
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.frontend.functional.activations import exp, is_finite, log, square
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


def _reduced(kind: str, source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    return apply(ops.Reduce(kind, axes), source).labelled_like(source) if axes else source


def _sum(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    source = cast(source, "int32") if source.dtype == "bool" else source
    total = copy(cast(_reduced("sum", widened(source), axes), source.dtype))
    total.sparse_dim = None
    return total


def _count_factors(axes: Sequence[Dim], beside: Sequence[Dim] = ()) -> tuple[int, list[Tensor]]:
    """Return the static and the dynamic factors of a count of elements.

    A reduction over `axes` takes in as many elements as their product, in a tensor that also holds `beside`.
    """
    nested = [dim for dim in (*axes, *beside) if any(outer in axes for outer in dim.over)]
    coupled = [dim for dim in axes if dim in nested or any(dim in inner.over for inner in nested)]
    static = math.prod(dim.size for dim in axes if dim.is_static() and dim not in coupled)
    dynamic = [dim.get_size_tensor() for dim in axes if dim.is_dynamic() and dim not in coupled]
    if coupled:
        every = ones(list(dict.fromkeys([*coupled, *nested])), dtype="int32")
        dynamic.append(reduce_sum(every, axis=coupled))
    return static, dynamic


def _divisor(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    """Return the number by which a mean divides. The factors are multiplied as floats, which do not wrap."""
    static, dynamic = _count_factors(axes, source.dims)
    count = convert_to_tensor(float(max(static, 1)), dtype=source.dtype)
    for factor in dynamic:
        count = combine_bc(cast(maximum(factor, 1), source.dtype), "mul", count)
    return count


def _mean(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    return combine_bc(_sum(source, axes), "truediv", _divisor(source, axes))


def _shift(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
    """Return the maximum that is subtracted for numerical stability. It has no gradient, since it cancels out."""
    return apply(ops.Detach(0), _reduced("max", source, axes)).labelled_like(source)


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
    position = cast(range_over_dim(axes[0]), "float32" if is_exact else "int32")
    nowhere = 2**31 - 1
    is_extreme = (source == _reduced(kind, source, axes)) | (source != source)  # NaN wins, as it does in max and min.
    first = _reduced("min", where(is_extreme, position, nowhere), axes)
    index = cast(where(first == nowhere, 0, first), "int32")
    index.sparse_dim = axes[0]
    return index


_MODES: dict[str, _Along] = {
    "sum": _sum,
    "max": partial(_reduced, "max"),
    "min": partial(_reduced, "min"),
    "mean": _in_floats(_mean),
    "logsumexp": _in_floats(_logsumexp),
    "logmeanexp": _in_floats(_logmeanexp),
    "any": lambda source, axes: _reduced("max", cast(source, "bool"), axes),
    "all": lambda source, axes: _reduced("min", cast(source, "bool"), axes),
    "argmax": partial(_first_extreme, "max"),
    "argmin": partial(_first_extreme, "min"),
}


def reduce(source: Tensor, *, mode: str, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """Reduce along `axis` as `mode` says.

    Over an empty row, sum, mean, argmax and argmin give 0, and the other modes give their identity.
    """
    if mode not in _MODES:
        raise DimcError(f"reduce has no mode {mode!r}{suggest(mode, _MODES)}")
    return _along(_MODES[mode], source, axis, use_mask, f"reduce_{mode}")


def reduce_sum(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """The sum along `axis`. Truth values are counted."""
    return reduce(source, mode="sum", axis=axis, use_mask=use_mask)


def reduce_max(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """The maximum along `axis`. An empty row gives the dtype's lowest value."""
    return reduce(source, mode="max", axis=axis, use_mask=use_mask)


def reduce_min(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """The minimum along `axis`. An empty row gives the dtype's highest value."""
    return reduce(source, mode="min", axis=axis, use_mask=use_mask)


def reduce_mean(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """The mean along `axis`. An empty row gives 0."""
    return reduce(source, mode="mean", axis=axis, use_mask=use_mask)


def reduce_logsumexp(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """`log(sum(exp(source)))` along `axis`, without overflow."""
    return reduce(source, mode="logsumexp", axis=axis, use_mask=use_mask)


def reduce_logmeanexp(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """`log(mean(exp(source)))` along `axis`, without overflow."""
    return reduce(source, mode="logmeanexp", axis=axis, use_mask=use_mask)


def reduce_any(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """Whether any element along `axis` is true."""
    return reduce(source, mode="any", axis=axis, use_mask=use_mask)


def reduce_all(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """Whether all elements along `axis` are true."""
    return reduce(source, mode="all", axis=axis, use_mask=use_mask)


def reduce_argmax(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """The first position of the maximum along `axis`, sparse over that dim."""
    return reduce(source, mode="argmax", axis=axis, use_mask=use_mask)


def reduce_argmin(source: Tensor, *, axis: Axes, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """The first position of the minimum along `axis`, sparse over that dim."""
    return reduce(source, mode="argmin", axis=axis, use_mask=use_mask)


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
    """`exp(a)`, scaled so that it adds up to 1 along `axis`."""

    def along(source: Tensor, axes: tuple[Dim, ...]) -> Tensor:
        weights = exp(source - _reduced("max", source, axes))
        return weights / _sum(weights, axes)

    return _along(_in_floats(along), a, axis, use_mask, "softmax")


def log_softmax(a: Tensor, *, axis: Axes, use_mask: bool = True) -> Tensor:
    """The logarithm of `softmax`, without overflow."""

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
