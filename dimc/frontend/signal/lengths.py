"""The lengths of a convolution's result, without computing it."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.signal.convolution import transposed_margins
from dimc.frontend.signal.windows import Padding, Sizes, per_axis, slides, steps, tap_dims

Length = TypeVar("Length", int, Dim, Tensor)
FilterSize = int | Dim | Sequence[int | Dim]


def make_conv_out_spatial_dims(
    in_spatial_dims: Sequence[Dim],
    *,
    filter_size: FilterSize,
    padding: Padding,
    strides: Sizes = 1,
    dilation_rate: Sizes = 1,
    description_prefix: str | None = None,
) -> list[Dim]:
    """The dims that `conv` gives."""
    return [slide.out for slide in slides(in_spatial_dims, filter_size, None, padding, strides, dilation_rate)]


def make_transposed_conv_out_spatial_dims(
    in_spatial_dims: Sequence[Dim],
    *,
    filter_size: FilterSize,
    padding: Padding,
    output_padding: int | Sequence[int | None] | None = None,
    strides: Sizes | None = None,
    dilation_rate: Sizes = 1,
    description_prefix: str | None = None,
) -> list[Dim]:
    """The dims that `transposed_conv` gives."""
    axes = as_dims(in_spatial_dims, "in_spatial_dims")
    sizes = [dim.size for dim in tap_dims(filter_size, len(axes))]
    each = zip(
        axes,
        sizes,
        steps(strides or sizes, len(axes), "strides"),
        steps(dilation_rate, len(axes), "dilation_rate"),
        per_axis(padding, len(axes), "padding"),
        per_axis(output_padding, len(axes), "output_padding"),
        strict=True,
    )
    return [
        axis * stride + transposed_margins((size - 1) * dilation + 1, stride, kind, extra)[1]
        for axis, size, stride, dilation, kind, extra in each
    ]


def calc_conv_out_length(
    in_length: Length,
    *,
    filter_size: int | Dim,
    stride: int,
    padding: str | int,
    dilation_rate: int = 1,
    name: str | None = None,
) -> Length:
    """What `conv` makes of one length, which is a number, a dim or a tensor."""
    dim = _as_dim(in_length)
    (out,) = make_conv_out_spatial_dims(
        [dim], filter_size=filter_size, padding=padding, strides=stride, dilation_rate=dilation_rate
    )
    return cast(Length, _like(in_length, out))


def calc_transposed_conv_out_length(
    in_length: Length,
    *,
    filter_size: int | Dim,
    padding: str | int,
    output_padding: int | None = None,
    stride: int | None = None,
    dilation_rate: int = 1,
    name: str | None = None,
) -> Length:
    """What `transposed_conv` makes of one length, which is a number, a dim or a tensor."""
    options: dict[str, Any] = {"output_padding": output_padding, "strides": stride, "dilation_rate": dilation_rate}
    dim = _as_dim(in_length)
    (out,) = make_transposed_conv_out_spatial_dims([dim], filter_size=filter_size, padding=padding, **options)
    return cast(Length, _like(in_length, out))


def _as_dim(length: int | Dim | Tensor) -> Dim:
    return length if isinstance(length, Dim) else Dim(length, name="length")


def _like(given: int | Dim | Tensor, dim: Dim) -> int | Dim | Tensor:
    if isinstance(given, Dim):
        return dim
    return dim.get_size_tensor() if isinstance(given, Tensor) else dim.size
