"""Pooling."""

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, maximum
from dimc.frontend.core.creation import as_float, cast, ones, widened
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.reductions import Axes, reduce_max, reduce_mean, reduce_sum
from dimc.frontend.signal.windows import Padding, Sizes, is_centred, slides, unfold
from dimc.ir.types import lowest


@broadcasting()
def pool(
    source: Tensor,
    *,
    nd: int | None = None,
    mode: str,
    pool_size: Sizes,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    strides: Sizes | None = None,
    in_spatial_dims: Axes,
    out_spatial_dims: Axes | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """The "max" or the "avg" of each window. `strides` default to `pool_size`.

    An average is over the elements within the row. But as in RETURNN, with strided "same" padding and an even window it
    is over the whole window, with 0 beyond the row.
    """
    along = slides(in_spatial_dims, pool_size, out_spatial_dims, padding, strides or pool_size, dilation_rate)
    taps = [slide.taps for slide in along]
    out_dims = [slide.out for slide in along]
    if nd not in (None, len(along)):
        raise DimcError(f"pooling in {nd} dims takes {nd} spatial dims, not {len(along)}")
    if mode == "max":
        return reduce_max(unfold(source, along, lowest(source.dtype), use_mask), axis=taps), out_dims
    if mode != "avg":
        raise DimcError(f'a pool\'s mode is "max" or "avg", not {mode!r}')
    windows = unfold(widened(as_float(source)), along, 0, use_mask)
    is_padded = padding == "same" and any(slide.stride != 1 for slide in along) and not is_centred(along, padding)
    if is_padded and any(dim.size % 2 == 0 for dim in taps):
        mean = reduce_mean(windows, axis=taps)
    else:
        inside = unfold(ones([slide.axis for slide in along], dtype="int32"), along, 0, use_mask)
        mean = reduce_sum(windows, axis=taps) / maximum(reduce_sum(inside, axis=taps), 1)
    return cast(mean, as_float(source).dtype), out_dims


def pool1d(
    source: Tensor,
    *,
    in_spatial_dim: Dim,
    out_spatial_dim: Dim | None = None,
    mode: str,
    pool_size: Sizes,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    strides: Sizes | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, Dim]:
    """`pool` along one dim."""
    out, (dim,) = pool(
        source,
        nd=1,
        in_spatial_dims=in_spatial_dim,
        out_spatial_dims=out_spatial_dim,
        mode=mode,
        pool_size=pool_size,
        padding=padding,
        dilation_rate=dilation_rate,
        strides=strides,
        use_mask=use_mask,
    )
    return out, dim


def pool2d(
    source: Tensor,
    *,
    nd: int | None = 2,
    mode: str,
    pool_size: Sizes,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    strides: Sizes | None = None,
    in_spatial_dims: Axes,
    out_spatial_dims: Axes | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """`pool` along two dims."""
    return pool(
        source,
        nd=nd,
        mode=mode,
        pool_size=pool_size,
        padding=padding,
        dilation_rate=dilation_rate,
        strides=strides,
        in_spatial_dims=in_spatial_dims,
        out_spatial_dims=out_spatial_dims,
        use_mask=use_mask,
    )


def pool3d(
    source: Tensor,
    *,
    nd: int | None = 3,
    mode: str,
    pool_size: Sizes,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    strides: Sizes | None = None,
    in_spatial_dims: Axes,
    out_spatial_dims: Axes | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """`pool` along three dims."""
    return pool(
        source,
        nd=nd,
        mode=mode,
        pool_size=pool_size,
        padding=padding,
        dilation_rate=dilation_rate,
        strides=strides,
        in_spatial_dims=in_spatial_dims,
        out_spatial_dims=out_spatial_dims,
        use_mask=use_mask,
    )


def max_pool(
    source: Tensor,
    *,
    nd: int | None = None,
    mode: str = "max",
    pool_size: Sizes,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    strides: Sizes | None = None,
    in_spatial_dims: Axes,
    out_spatial_dims: Axes | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """`pool` with the mode "max"."""
    return pool(
        source,
        nd=nd,
        mode=mode,
        pool_size=pool_size,
        padding=padding,
        dilation_rate=dilation_rate,
        strides=strides,
        in_spatial_dims=in_spatial_dims,
        out_spatial_dims=out_spatial_dims,
        use_mask=use_mask,
    )


def max_pool1d(
    source: Tensor,
    *,
    in_spatial_dim: Dim,
    out_spatial_dim: Dim | None = None,
    mode: str = "max",
    pool_size: Sizes,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    strides: Sizes | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, Dim]:
    """`pool1d` with the mode "max"."""
    return pool1d(
        source,
        in_spatial_dim=in_spatial_dim,
        out_spatial_dim=out_spatial_dim,
        mode=mode,
        pool_size=pool_size,
        padding=padding,
        dilation_rate=dilation_rate,
        strides=strides,
        use_mask=use_mask,
    )
