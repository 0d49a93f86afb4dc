"""Normalisation layers."""

from dimc.frontend.activations import rsqrt, square
from dimc.frontend.creation import as_float, cast, widened
from dimc.frontend.dims import as_dims
from dimc.frontend.module import Module
from dimc.frontend.parameter import Parameter
from dimc.frontend.reductions import Axes, moments, reduce_mean
from dimc.frontend.tensor import Tensor


def normalize(a: Tensor, *, axis: Axes, epsilon: float = 1e-6) -> Tensor:
    """Shift and scale to mean 0 and variance 1 along `axis`."""
    mean, variance = moments(a, axis)
    return cast((a - mean) * rsqrt(variance + epsilon), as_float(a).dtype)


class _ScaledNorm(Module):
    def __init__(self, in_dim: Axes, eps: float, with_bias: bool) -> None:
        self.in_dim, self.eps = in_dim, eps
        self.scale = Parameter(as_dims(in_dim, "in_dim"), initial=1.0)
        self.bias = Parameter(self.scale.dims, initial=0.0) if with_bias else None

    def _normalize(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        x = as_float(x)
        x.type.require(self.scale.dims, type(self).__name__)
        out = self._normalize(widened(x)) * self.scale
        return cast(out if self.bias is None else out + self.bias, x.dtype)


class LayerNorm(_ScaledNorm):
    """`(x - mean) / sqrt(variance + eps) * scale + bias` over `in_dim`."""

    def __init__(self, in_dim: Axes, *, eps: float = 1e-6, with_bias: bool = True) -> None:
        super().__init__(in_dim, eps, with_bias)

    def _normalize(self, x: Tensor) -> Tensor:
        return normalize(x, axis=self.in_dim, epsilon=self.eps)


class RMSNorm(_ScaledNorm):
    """`x / sqrt(mean(x**2) + eps) * scale + bias` over `in_dim`."""

    def __init__(self, in_dim: Axes, *, eps: float = 1e-6, with_bias: bool = False) -> None:
        super().__init__(in_dim, eps, with_bias)

    def _normalize(self, x: Tensor) -> Tensor:
        return x * rsqrt(reduce_mean(square(x), axis=self.in_dim) + self.eps)
