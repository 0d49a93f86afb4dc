"""Normalisation layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from dimc.errors import DimcError
from dimc.frontend.compat.behavior import current_behavior
from dimc.frontend.core.arithmetic import maximum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, copy, ones, widened
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.run_context import get_run_ctx
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.activations import rsqrt, square
from dimc.frontend.functional.reductions import Axes, moments, num_elements_of_shape, reduce_any, reduce_mean
from dimc.frontend.functional.shape import broadcast, expand_dim, merge_dims, split_dims
from dimc.frontend.nn.module import Module
from dimc.ir.dims import with_outer_dims


def normalize(a: Tensor, *, axis: Axes, epsilon: float = 1e-6) -> Tensor:
    """Shift and scale to mean 0 and variance 1 along `axis`."""
    mean, variance = moments(a, axis)
    return cast((a - mean) * rsqrt(variance + epsilon), as_float(a).dtype)


class _ScaledNorm(Module):
    def __init__(self, in_dim: Axes, eps: float, with_bias: bool) -> None:
        self.in_dim = in_dim
        self.eps = eps
        self.scale = Parameter(as_dims(in_dim, "in_dim"), initial=1.0)
        self.bias = Parameter(self.scale.dims, initial=0.0) if with_bias else None

    def _apply(self, x: Tensor, normalized: Callable[[Tensor], Tensor]) -> Tensor:
        x = as_float(x)
        x.type.require(self.scale.dims, type(self).__name__)
        out = normalized(widened(x)) * self.scale
        return cast(out if self.bias is None else out + self.bias, x.dtype)


class LayerNorm(_ScaledNorm):
    """`(x - mean) / sqrt(variance + eps) * scale + bias` over `in_dim`."""

    def __init__(self, in_dim: Axes, *, eps: float = 1e-6, with_bias: bool = True) -> None:
        super().__init__(in_dim, eps, with_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._apply(x, self._normalize)

    def _normalize(self, x: Tensor) -> Tensor:
        return normalize(x, axis=self.in_dim, epsilon=self.eps)


class RMSNorm(_ScaledNorm):
    """`x / sqrt(mean(x**2) + eps) * scale + bias` over `in_dim`."""

    def __init__(self, in_dim: Axes, *, eps: float = 1e-6, with_bias: bool = False) -> None:
        super().__init__(in_dim, eps, with_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._apply(x, self._normalize)

    def _normalize(self, x: Tensor) -> Tensor:
        return x * rsqrt(reduce_mean(square(x), axis=self.in_dim) + self.eps)


class GroupNorm(_ScaledNorm):
    """`LayerNorm` within each of `num_groups` consecutive groups of `in_dim`.

    It takes its moments at each position on its own. Called with `spatial_dims`, it also takes them along those, as
    PyTorch's does.
    """

    def __init__(self, in_dim: Dim, *, num_groups: int | Dim, eps: float = 1e-6) -> None:
        super().__init__(as_dim(in_dim, "in_dim"), eps, with_bias=True)
        self.num_groups = num_groups if isinstance(num_groups, Dim) else Dim(num_groups, name="groups")
        if not self.num_groups.size or in_dim.size % self.num_groups.size:
            raise DimcError(f"{in_dim} does not divide into {self.num_groups.size} groups")
        self.in_group_dim = in_dim // self.num_groups

    def __call__(self, x: Tensor, *, spatial_dims: Axes = ()) -> Tensor:
        return self._apply(x, partial(self._normalize, spatial_dims=as_dims(spatial_dims, "spatial_dims")))

    def _normalize(self, x: Tensor, spatial_dims: Sequence[Dim]) -> Tensor:
        """Normalise each group of channels, together with any spatial dims."""
        (whole,) = self.scale.dims
        parts = [self.num_groups, self.in_group_dim]
        if not spatial_dims:
            normalised = normalize(split_dims(x, axis=whole, dims=parts), axis=parts[1], epsilon=self.eps)
            return merge_dims(normalised, dims=parts, out_dim=whole)[0]

        def mean(values: Tensor) -> Tensor:
            """Return, for each channel, the mean of its group.

            Only the small tensor of the channels' own means is split.
            """
            by_group = split_dims(reduce_mean(values, axis=spatial_dims), axis=whole, dims=parts)
            return merge_dims(expand_dim(reduce_mean(by_group, axis=parts[1]), parts[1]), dims=parts, out_dim=whole)[0]

        centred = x - mean(x)
        return centred * rsqrt(mean(square(centred)) + self.eps)


class GroupNormSpatial(GroupNorm):
    """`GroupNorm` that also takes its moments along `spatial_dim`, as PyTorch's does."""

    def __call__(self, x: Tensor, *, spatial_dim: Axes) -> Tensor:  # type: ignore[override]
        return super().__call__(x, spatial_dims=spatial_dim)


class Normalize(Module):
    """`normalize` along the axis of the call, times `scale` plus `bias`, which have `param_dims`."""

    def __init__(self, *, param_dims: Axes, epsilon: float = 1e-6, scale: bool = True, bias: bool = True) -> None:
        dims = as_dims(param_dims, "param_dims")
        self.epsilon = epsilon
        self.scale = Parameter(dims, initial=1.0) if scale else None
        self.bias = Parameter(dims, initial=0.0) if bias else None

    def __call__(self, a: Tensor, *, axis: Axes) -> Tensor:
        out = normalize(a, axis=axis, epsilon=self.epsilon)
        out = out if self.scale is None else out * self.scale
        return out if self.bias is None else out + self.bias


class RunningMean(Module):
    """Gives `mean`, which in training first moves by `alpha` towards the input's mean over all dims but `in_dim`."""

    def __init__(
        self,
        in_dim: Axes,
        *,
        alpha: float,
        dtype: str | None = None,
        is_prob_distribution: bool | None = None,
        update_only_in_train: bool = True,
    ) -> None:
        self.in_dim = in_dim
        self.shape = as_dims(in_dim, "in_dim")
        self.alpha = alpha
        self.is_prob_distribution = is_prob_distribution
        self.update_only_in_train = update_only_in_train
        initial = 1 / math.prod(dim.size for dim in self.shape) if is_prob_distribution else 0.0
        self.mean = Parameter(self.shape, dtype, initial=initial, auxiliary=True)

    def __call__(self, x: Tensor) -> Tensor:
        others = with_outer_dims(as_tensor(x).remaining_dims(self.shape))
        if not self.update_only_in_train or get_run_ctx().is_train_flag_enabled(func=RunningMean.__call__):
            is_filled = reduce_any(ones(others, dtype="bool"), axis=others)
            mean = reduce_mean(broadcast(x, [*others, *self.shape]), axis=others)
            self.mean.assign_add(where(is_filled, self.alpha * (mean - self.mean), 0))
        return copy(self.mean)


class BatchNorm(Module):
    """`(x - mean) / sqrt(variance + eps) * gamma + beta`, with `running_mean` and `running_variance`.

    In training, and without `track_running_stats`, it takes the moments of the batch at hand, and so mixes rows.
    """

    def __init__(
        self,
        in_dim: Dim,
        *,
        affine: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-3,
        track_running_stats: bool = True,
        use_mask: bool | None = None,
        distributed: bool | None = None,
    ) -> None:
        self.in_dim = as_dim(in_dim, "in_dim")
        self.affine = affine
        self.distributed = current_behavior().distributes_batch_norm if distributed is None else distributed
        self.momentum = momentum
        self.eps = eps
        self.use_mask = use_mask
        self._masks_in_returnn = current_behavior().masks_batch_norm
        self.running_mean, self.running_variance = (
            Parameter([in_dim], initial=value, auxiliary=True) if track_running_stats else None for value in (0.0, 1.0)
        )
        self.gamma = Parameter([in_dim], initial=1.0) if affine else None
        self.beta = Parameter([in_dim], initial=0.0) if affine else None

    def __call__(self, source: Tensor) -> Tensor:
        x = widened(as_float(source))
        others = source.remaining_dims(self.in_dim)
        running = [each for each in (self.running_mean, self.running_variance) if each is not None]
        if running and not get_run_ctx().is_train_flag_enabled(func=BatchNorm.__call__):
            mean, variance = map(widened, running)
        else:
            mean, variance = moments(x, others, use_mask=self.use_mask is not False)
            is_filled = reduce_any(ones(others, dtype="bool"), axis=others)
            for average, moment in zip(running, (mean, self._tracked(variance, others)), strict=False):
                average.assign_add(where(is_filled, self.momentum * (moment - average), 0))
        out = (x - mean) * rsqrt(variance + self.eps)
        if self.gamma is not None and self.beta is not None:
            out = out * self.gamma + self.beta
        return cast(out, as_float(source).dtype)

    def _tracked(self, variance: Tensor, dims: Sequence[Dim]) -> Tensor:
        """The variance that the running one moves towards."""
        masks = self._masks_in_returnn if self.use_mask is None else self.use_mask
        if not current_behavior().has_unbiased_variance or self.distributed or (masks and any(d.over for d in dims)):
            return variance
        count = convert_to_tensor(num_elements_of_shape(dims, use_mask=self.use_mask is not False))
        return variance * cast(count, variance.dtype) / cast(maximum(count - 1, 1), variance.dtype)
