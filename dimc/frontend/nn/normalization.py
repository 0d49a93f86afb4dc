"""Normalisation layers."""

from collections.abc import Callable, Sequence
from functools import partial

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import where
from dimc.frontend.core.creation import as_float, cast, ones, widened
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.run_context import get_run_ctx
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.activations import rsqrt, square
from dimc.frontend.functional.reductions import Axes, moments, reduce_any, reduce_mean
from dimc.frontend.functional.shape import expand_dim, merge_dims, split_dims
from dimc.frontend.nn.module import Module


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

    def __call__(self, x: Tensor, *, spatial_dims: Axes = ()) -> Tensor:
        return self._apply(x, partial(self._normalize, spatial_dims=as_dims(spatial_dims, "spatial_dims")))

    def _normalize(self, x: Tensor, spatial_dims: Sequence[Dim]) -> Tensor:
        (whole,) = self.scale.dims
        parts = [self.num_groups, whole // self.num_groups]
        if not spatial_dims:
            normalised = normalize(split_dims(x, axis=whole, dims=parts), axis=parts[1], epsilon=self.eps)
            return merge_dims(normalised, dims=parts, out_dim=whole)[0]

        def mean(values: Tensor) -> Tensor:
            """For each channel, that of its group. Only the small tensor of the channels' own means is split."""
            by_group = split_dims(reduce_mean(values, axis=spatial_dims), axis=whole, dims=parts)
            return merge_dims(expand_dim(reduce_mean(by_group, axis=parts[1]), parts[1]), dims=parts, out_dim=whole)[0]

        centred = x - mean(x)
        return centred * rsqrt(mean(square(centred)) + self.eps)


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
        self.momentum = momentum
        self.eps = eps
        self.use_mask = use_mask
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
            for average, moment in zip(running, (mean, variance), strict=False):
                average.assign_add(where(is_filled, self.momentum * (moment - average), 0))
        out = (x - mean) * rsqrt(variance + self.eps)
        if self.gamma is not None and self.beta is not None:
            out = out * self.gamma + self.beta
        return cast(out, as_float(source).dtype)
