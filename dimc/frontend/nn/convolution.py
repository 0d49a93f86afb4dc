"""Convolution layers, with the parameters `filter` and `bias`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from dimc.errors import DimcError
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.shape import alias_of
from dimc.frontend.init import Glorot
from dimc.frontend.nn.module import Module
from dimc.frontend.signal.convolution import conv, transposed_conv
from dimc.frontend.signal.windows import Padding, Sizes, steps, tap_dims

FilterSize = int | Dim | Sequence[int | Dim]


class _FilterLayer(Module):
    """What the convolution layers share. A subclass creates the filter, and says which function applies it."""

    nd: ClassVar[int]
    filter: Parameter

    def __init__(self, in_dim: Dim, out_dim: Dim, filter_size: FilterSize, padding: Padding, with_bias: bool) -> None:
        self.in_dim = as_dim(in_dim, "in_dim")
        self.out_dim = as_dim(out_dim, "out_dim")
        self.filter_size = tap_dims(filter_size, self.nd)
        self.padding = padding
        self.with_bias = with_bias
        self.bias = Parameter([out_dim], initial=0.0) if with_bias else None

    def _function(self) -> Callable[..., tuple[Tensor, list[Dim]]]:
        raise NotImplementedError

    def _apply(self, source: Tensor, axes: Sequence[Dim], out_dims: Any) -> tuple[Tensor, list[Dim]]:
        shared = {
            name: getattr(self, name) for name in ("in_dim", "out_dim", "filter", "filter_size", "padding", "bias")
        }
        return self._function()(source, in_spatial_dims=axes, out_spatial_dims=out_dims, **shared)


class _InOneDim(_FilterLayer):
    nd = 1

    def __call__(
        self, source: Tensor, *, in_spatial_dim: Dim, out_spatial_dim: Dim | None = None
    ) -> tuple[Tensor, Dim]:
        out, (dim,) = self._apply(source, [in_spatial_dim], out_spatial_dim)
        return out, dim


class _InSeveralDims(_FilterLayer):
    def __call__(
        self, source: Tensor, *, in_spatial_dims: Sequence[Dim], out_spatial_dims: Sequence[Dim] | None = None
    ) -> tuple[Tensor, list[Dim]]:
        return self._apply(source, in_spatial_dims, out_spatial_dims)


class _Conv(_FilterLayer):
    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim,
        filter_size: FilterSize,
        *,
        padding: Padding,
        strides: Sizes | None = None,
        dilation_rate: Sizes | None = None,
        groups: int | None = None,
        with_bias: bool = True,
    ) -> None:
        super().__init__(in_dim, out_dim, filter_size, padding, with_bias)
        self.strides = steps(strides, self.nd, "strides")
        self.dilation_rate = dilation_rate
        self.groups = groups
        if groups and (in_dim.size % groups or out_dim.size % groups):
            raise DimcError(f"{in_dim} and {out_dim} do not both divide into {groups} groups")
        self.filter_in_dim = alias_of(in_dim // (groups or 1))
        self.filter = Parameter([out_dim, self.filter_in_dim, *self.filter_size], initial=Glorot())

    def _function(self) -> Callable[..., tuple[Tensor, list[Dim]]]:
        return partial(conv, strides=self.strides, dilation_rate=self.dilation_rate, groups=self.groups)


class _TransposedConv(_FilterLayer):
    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim,
        filter_size: FilterSize,
        *,
        padding: Padding,
        remove_padding: Sizes = 0,
        output_padding: int | Sequence[int | None] | None = None,
        strides: Sizes | None = None,
        with_bias: bool = True,
    ) -> None:
        super().__init__(in_dim, out_dim, filter_size, padding, with_bias)
        self.strides = strides
        self.remove_padding = remove_padding
        self.output_padding = output_padding
        self.groups = None
        self.filter_in_dim = alias_of(in_dim)
        self.filter = Parameter([self.filter_in_dim, out_dim, *self.filter_size], initial=Glorot())

    def _function(self) -> Callable[..., tuple[Tensor, list[Dim]]]:
        return partial(
            transposed_conv,
            strides=self.strides,
            remove_padding=self.remove_padding,
            output_padding=self.output_padding,
        )


class Conv1d(_Conv, _InOneDim):
    """Convolution along one dim. `filter` is [out_dim, in_dim // groups, *filter_size]."""


class Conv2d(_Conv, _InSeveralDims):
    """Convolution along two dims. `filter` is [out_dim, in_dim // groups, *filter_size]."""

    nd = 2


class Conv3d(_Conv, _InSeveralDims):
    """Convolution along three dims. `filter` is [out_dim, in_dim // groups, *filter_size]."""

    nd = 3


class TransposedConv1d(_TransposedConv, _InOneDim):
    """Transposed convolution along one dim. `filter` is [in_dim, out_dim, *filter_size]."""


class TransposedConv2d(_TransposedConv, _InSeveralDims):
    """Transposed convolution along two dims. `filter` is [in_dim, out_dim, *filter_size]."""

    nd = 2


class TransposedConv3d(_TransposedConv, _InSeveralDims):
    """Transposed convolution along three dims. `filter` is [in_dim, out_dim, *filter_size]."""

    nd = 3
