"""Random tensors, and what is made of them."""

import math
from collections.abc import Sequence
from typing import Any

from dimc.errors import DimcError
from dimc.format.dtypes import FLOATS, INTEGERS, float_info
from dimc.frontend.core.arithmetic import broadcasting, clip_by_value, maximum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, dtype_name, full, widened
from dimc.frontend.core.default_dtypes import get_default_float_dtype
from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.index_arithmetic import positions
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.run_context import get_run_ctx
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor
from dimc.frontend.functional.activations import cos, erf, exp, log, log1p, sqrt
from dimc.frontend.functional.reductions import Axes, reduce_argmax
from dimc.frontend.rng.state import Words, keyed_words, random_words
from dimc.ir.dims import unique, with_outer_dims

_LEAST_FRACTION = 2.0**-25  # So that Gumbel's noise is finite.


@broadcasting()
def random(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    distribution: str,
    mean: Operand | None = None,
    stddev: Operand | None = None,
    bound: Operand | None = None,
    minval: Operand | None = None,
    maxval: Operand | None = None,
    seed: Any = None,
    algorithm: str | None = None,
    explicit_state: Tensor | None = None,
    auto_update_state: bool | None = None,
    static: bool | None = None,
    out: Parameter | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """Draw from the "uniform", "normal" or "truncated_normal" distribution, anew on each call unless `static`.

    Uniform values lie in [minval, maxval): by default [0, 1), or the range of `sparse_dim`. Truncated values lie
    between them, by default within two `stddev` of the `mean`. `bound` stands for both, as -bound and bound.
    """
    dims = as_dims(dims, "dims")
    example = like if out is None else out
    dtype = dtype_name(
        dtype or ("int32" if sparse_dim else get_default_float_dtype() if example is None else example.dtype)
    )
    if bound is not None:
        minval = -convert_to_tensor(bound, dtype=dtype)
        maxval = bound
    words = random_words(dims, seed, algorithm, explicit_state, auto_update_state, static)
    if distribution == "uniform" and dtype in INTEGERS:
        if maxval is None and not sparse_dim:
            raise DimcError("random integers need maxval= or sparse_dim=")
        limits = (
            0 if minval is None else minval,
            sparse_dim.get_size_tensor() if sparse_dim and maxval is None else maxval,
        )
        values = _integers(words, *(convert_to_tensor(each, dtype=dtype) for each in limits))
    elif distribution == "uniform" and dtype in FLOATS:
        low, high = (convert_to_tensor(each, dtype=dtype) for each in (_or(minval, 0), _or(maxval, 1)))
        values = cast(widened(low) + _fraction(words, dtype) * (widened(high) - widened(low)), dtype)
        values = where(values < high, values, low)  # Rounding may have reached the upper bound.
    elif distribution in ("normal", "truncated_normal") and dtype in FLOATS:
        wide = "float64" if dtype == "float64" else "float32"
        centre, spread = (convert_to_tensor(each, dtype=wide) for each in (_or(mean, 0), _or(stddev, 1)))
        if distribution == "normal":
            values = centre + spread * _normal(words, wide)
        else:
            low = _or(minval, centre - 2 * spread)
            high = _or(maxval, centre + 2 * spread)
            standard = _normal_between(_fraction(words, wide), (low - centre) / spread, (high - centre) / spread)
            values = clip_by_value(where(spread == 0, centre, centre + spread * standard), low, high)
    else:
        raise DimcError(f"there is no {distribution!r} distribution of {dtype}")
    held = unique([*(dim for dim in values.dims if dim not in dims), *dims])
    values = full(dims=held, fill_value=values, dtype=dtype)
    values.sparse_dim = sparse_dim
    values.feature_dim = feature_dim
    if out is not None:
        out.assign(values)
    return values


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


def _low_bits(word: Tensor, count: int, dtype: str) -> Tensor:
    return cast(word % 2**count, dtype)


def _fraction(words: Words, dtype: str) -> Tensor:
    """Turn random words into floats in [0, 1), with as many bits as the dtype holds.

    A 16-bit fraction comes as float32.
    """
    if dtype == "float64":
        return (_low_bits(words[0], 27, dtype) + _low_bits(words[1], 26, dtype) / 2**26) / 2**27
    bits = float_info(dtype).nmant + 1
    return _low_bits(words[0], bits, "float32") / float(2**bits)


def _integers(words: Words, low: Tensor, high: Tensor) -> Tensor:
    """Turn random words into integers in [low, high).

    Portable Vulkan has no int64. So int32 takes the second word where the first would have a modulo bias.
    """
    count = maximum(high - low, 1)
    first, second = (where(word < 0, -1 - word, word) for word in words)
    if count.dtype == "int64":
        return low + (cast(first, "int64") * 2**32 + cast(words[1], "int64") % 2**32) % count
    is_fair = first - first % count <= 2**31 - 1 - (count - 1)
    return low + where(is_fair, first, second) % count


def _normal(words: Words, dtype: str) -> Tensor:
    """Turn random words into normal variates, by the Box-Muller transform."""
    radius, angle = (_low_bits(word, 30 if dtype == "float64" else 24, dtype) for word in words)
    scale = 2.0**-30 if dtype == "float64" else 2.0**-24
    return sqrt(maximum(-2 * log((radius + 1) * scale), 0)) * cos(angle * (math.tau * scale))


def _normal_between(fraction: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Turn uniform fractions into normal variates between `low` and `high`, by inverting the distribution function.

    The inverse of erf is Winitzki's estimate, refined by Newton's method.
    """
    first = erf(low * math.sqrt(0.5))
    last = erf(high * math.sqrt(0.5))
    edge = 1 - float(float_info(fraction.dtype).eps)
    target = clip_by_value(first + fraction * (last - first), -edge, edge)
    log_term = log1p(-target * target) / 0.147
    middle = 2 / (math.pi * 0.147) + log_term * 0.147 / 2
    root = sqrt(maximum(sqrt(middle * middle - log_term) - middle, 0))
    root = where(target < 0, -root, root)
    for _ in range(3 if fraction.dtype == "float64" else 1):
        root -= (erf(root) - target) * exp(root * root) * (math.sqrt(math.pi) / 2)
    return root * math.sqrt(2)


def random_uniform(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    mean: Operand | None = None,
    stddev: Operand | None = None,
    bound: Operand | None = None,
    minval: Operand | None = None,
    maxval: Operand | None = None,
    seed: Any = None,
    algorithm: str | None = None,
    explicit_state: Tensor | None = None,
    auto_update_state: bool | None = None,
    static: bool | None = None,
    out: Parameter | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """`random` with the uniform distribution, on which `mean` and `stddev` have no effect."""
    return random(
        dims,
        distribution="uniform",
        dtype=dtype,
        sparse_dim=sparse_dim,
        feature_dim=feature_dim,
        mean=mean,
        stddev=stddev,
        bound=bound,
        minval=minval,
        maxval=maxval,
        seed=seed,
        algorithm=algorithm,
        explicit_state=explicit_state,
        auto_update_state=auto_update_state,
        static=static,
        out=out,
        like=like,
        device=device,
    )


def random_normal(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    mean: Operand | None = None,
    stddev: Operand | None = None,
    bound: Operand | None = None,
    minval: Operand | None = None,
    maxval: Operand | None = None,
    seed: Any = None,
    algorithm: str | None = None,
    explicit_state: Tensor | None = None,
    auto_update_state: bool | None = None,
    static: bool | None = None,
    out: Parameter | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """`random` with the normal distribution."""
    return random(
        dims,
        distribution="normal",
        dtype=dtype,
        sparse_dim=sparse_dim,
        feature_dim=feature_dim,
        mean=mean,
        stddev=stddev,
        bound=bound,
        minval=minval,
        maxval=maxval,
        seed=seed,
        algorithm=algorithm,
        explicit_state=explicit_state,
        auto_update_state=auto_update_state,
        static=static,
        out=out,
        like=like,
        device=device,
    )


def random_truncated_normal(
    dims: Sequence[Dim],
    *,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    mean: Operand | None = None,
    stddev: Operand | None = None,
    bound: Operand | None = None,
    minval: Operand | None = None,
    maxval: Operand | None = None,
    seed: Any = None,
    algorithm: str | None = None,
    explicit_state: Tensor | None = None,
    auto_update_state: bool | None = None,
    static: bool | None = None,
    out: Parameter | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """`random` with the truncated normal distribution."""
    return random(
        dims,
        distribution="truncated_normal",
        dtype=dtype,
        sparse_dim=sparse_dim,
        feature_dim=feature_dim,
        mean=mean,
        stddev=stddev,
        bound=bound,
        minval=minval,
        maxval=maxval,
        seed=seed,
        algorithm=algorithm,
        explicit_state=explicit_state,
        auto_update_state=auto_update_state,
        static=static,
        out=out,
        like=like,
        device=device,
    )


@broadcasting()
def dropout(source: Tensor, drop_prob: Operand, *, axis: Axes | bool | None = None, on_forward: bool = False) -> Tensor:
    """In training, or with `on_forward`, zero each element with `drop_prob` and scale the others up to make up for it.

    With `axis`, one choice is made for each position along it, and shared along the other dims.
    """
    dims = as_tensor(source).dims if axis is None or axis is False else as_dims(axis, "dropout's axis")  # type: ignore[arg-type]
    source.type.require(dims, "dropout")
    if not isinstance(drop_prob, Tensor) and not 0 <= drop_prob < 1:  # type: ignore[operator]
        raise DimcError(f"drop_prob lies in [0, 1), unlike {drop_prob}")
    is_on = on_forward or get_run_ctx().is_train_flag_enabled(func=dropout)
    if not is_on or (not isinstance(drop_prob, Tensor) and drop_prob == 0):
        return source
    probability = drop_prob if isinstance(drop_prob, Tensor) else convert_to_tensor(drop_prob, dtype="float32")
    kept = where(random_uniform(dims, dtype="float32") < drop_prob, 0, widened(source) / (1 - probability))
    return cast(kept, as_float(source).dtype).copy_transpose(source.dims).labelled_like(source)


@broadcasting()
def sample_with_temperature(logits: Tensor, *, axis: Dim, temperature: Operand = 1.0) -> Tensor:
    """An index along `axis`, drawn from `softmax(logits / temperature)`. A temperature of 0 gives the argmax."""
    if isinstance(temperature, Tensor) or temperature != 0:
        logits = with_gumbel_noise(logits, temperature)
    return reduce_argmax(logits, axis=axis)


@broadcasting()
def sample_by_seed(logits: Tensor, axis: Dim, temperature: Operand, seed: int | Tensor, draw: Tensor) -> Tensor:
    """Draw as `sample_with_temperature` does, with noise that depends only on the row's seed and on `draw`."""
    fraction = _fraction(keyed_words(seed, [draw, positions(axis)]), "float32")
    return reduce_argmax(_perturbed(logits, maximum(fraction, _LEAST_FRACTION), temperature), axis=axis)


@broadcasting()
def with_gumbel_noise(logits: Tensor, scale: Operand) -> Tensor:
    fraction = random_uniform(with_outer_dims(as_tensor(logits).dims), dtype="float32", minval=_LEAST_FRACTION)
    return _perturbed(logits, fraction, scale)


def _perturbed(logits: Tensor, fraction: Tensor, temperature: Operand) -> Tensor:
    return widened(logits) - temperature * log(-log(fraction))
