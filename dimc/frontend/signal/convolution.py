"""Convolution in any number of dims: windows, then one contraction."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, promoted
from dimc.frontend.core.creation import cast
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.index_arithmetic import dim_with, in_place_of
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.contraction import contract, matmul
from dimc.frontend.functional.shape import merge_dims, replace_dim, split_dims, squeeze
from dimc.frontend.signal.windows import Padding, Sizes, overlap_add, per_axis, slides, steps, unfold
from dimc.ir.dims import show


def _channels(source: Tensor, filter: Tensor, in_dim: Dim, out_dim: Dim, taps: Sequence[Dim], groups: int) -> Dim:
    """The filter's dim for the input's channels, or for those of one group."""
    as_tensor(source).type.require([as_dim(in_dim, "in_dim")], "the convolution")
    source.type.require_free(as_dim(out_dim, "out_dim"), once_gone=[in_dim])  # matmul would take it for a batch dim.
    others = as_tensor(filter).remaining_dims([out_dim, *taps])
    if groups < 1 or in_dim.size % groups or out_dim.size % groups:
        raise DimcError(f"{in_dim} and {out_dim} do not both divide into {groups} groups")
    if [dim.dimension for dim in others] != [in_dim.size // groups]:
        raise DimcError(
            f"beside {show([out_dim, *taps])}, the filter needs one dim of {in_dim.size // groups} input channels; "
            f"it has {show(others)}"
        )
    return others[0]


def _finished(source: Tensor, out: Tensor, bias: Tensor | None, replaced: dict[Dim, list[Dim]], feature: Dim) -> Tensor:
    out = in_place_of(source, out if bias is None else out + bias, replaced)
    out.feature_dim = feature
    return out


def conv(
    source: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    in_spatial_dims: Sequence[Dim],
    out_spatial_dims: Sequence[Dim] | None = None,
    filter: Tensor,
    filter_size: Sequence[Dim],
    padding: Padding,
    strides: Sizes | None = None,
    dilation_rate: Sizes | None = None,
    groups: int | None = None,
    bias: Tensor | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """Convolve along any number of spatial dims, and return the result and its spatial dims.

    `filter` has `out_dim`, a dim of `in_dim // groups` channels, and the dims of `filter_size`.

    `padding` is "valid", "same" or a number of zeros on each side.
    """
    along = slides(
        in_spatial_dims, as_dims(filter_size, "filter_size"), out_spatial_dims, padding, strides, dilation_rate
    )
    taps = [slide.taps for slide in along]
    groups = groups or 1
    channels = _channels(source, filter, in_dim, out_dim, taps, groups)
    windows = unfold(source, along, 0, use_mask)
    if groups == 1:
        out = matmul(replace_dim(windows, in_dim=in_dim, out_dim=channels)[0], filter, reduce=[*taps, channels])
    elif groups == in_dim.size == out_dim.size:
        out = matmul(replace_dim(windows, in_dim=in_dim, out_dim=out_dim)[0], squeeze(filter, channels), reduce=taps)
    else:
        group = Dim(groups, name="groups")
        per_group = Dim(out_dim.size // groups, name="outputs")
        windows, filter = promoted(windows, filter)
        windows = split_dims(windows, axis=in_dim, dims=[group, channels])
        filters = split_dims(filter, axis=out_dim, dims=[group, per_group])
        out, _ = merge_dims(contract(windows, filters, [*taps, channels]), dims=[group, per_group], out_dim=out_dim)
        out = cast(out, windows.dtype)
    replaced = {slide.axis: [slide.out] for slide in along} | {in_dim: [out_dim]}
    return _finished(source, out, bias, replaced, out_dim), [slide.out for slide in along]


@broadcasting()
def transposed_conv(
    source: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    in_spatial_dims: Sequence[Dim],
    out_spatial_dims: Sequence[Dim] | None = None,
    filter: Tensor,
    filter_size: Sequence[Dim],
    padding: Padding,
    remove_padding: Sizes = 0,
    output_padding: int | Sequence[int | None] | None = None,
    strides: Sizes | None = None,
    bias: Tensor | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """Apply a transposed convolution, and return the result and its spatial dims.

    Each element adds its multiple of `filter` to the result, `strides` apart: by default the filter's size.

    `filter` has `in_dim` or an alias, `out_dim`, and the dims of `filter_size`. A row of n elements gives
    `n * stride + max(size - stride, 0)` with "valid" padding, and `n * stride` with "same".
    `remove_padding` cuts the end.
    """
    axes = as_dims(in_spatial_dims, "in_spatial_dims")
    taps = as_dims(filter_size, "filter_size")
    channels = _channels(source, filter, in_dim, out_dim, taps, 1)
    (values, filter) = promoted(source, filter)
    out = contract(replace_dim(values, in_dim=in_dim, out_dim=channels)[0], filter, channels)
    each = zip(
        axes,
        per_axis(taps, len(axes), "filter_size"),
        per_axis(out_spatial_dims, len(axes), "out_spatial_dims"),
        steps(strides or [dim.size for dim in taps], len(axes), "strides"),
        per_axis(padding, len(axes), "padding"),
        per_axis(output_padding, len(axes), "output_padding"),
        per_axis(remove_padding, len(axes), "remove_padding"),
        strict=True,
    )
    replaced = {}
    for axis, tap, given, stride, kind, extra, removed in each:
        cut, growth = transposed_margins(tap.size, stride, kind, extra)
        replaced[axis] = [dim_with(axis * stride + (growth - removed), given)]
        out = overlap_add(out, axis, tap, replaced[axis][0], stride, cut)
    out = _finished(source, cast(out, values.dtype), bias, replaced | {in_dim: [out_dim]}, out_dim)
    return out, [dims[0] for dims in replaced.values()]


def transposed_margins(size: int, stride: int, padding: str | int, output_padding: int | None) -> tuple[int, int]:
    """How much is cut from the start of the full result, and how much longer than `n * stride` the rest is."""
    overlap = max(size - stride, 0)
    kind = padding.lower() if isinstance(padding, str) else padding
    if output_padding is None and kind in ("valid", "same"):
        return (0, overlap) if kind == "valid" else (overlap // 2, 0)
    cut = {"valid": 0, "same": size // 2, "full": size - 1}.get(kind) if isinstance(kind, str) else kind
    if cut is None or cut < 0:
        raise DimcError(f'padding is "same", "valid", "full" or a number of elements, not {padding!r}')
    return cut, size - stride - 2 * cut + (output_padding or 0)
