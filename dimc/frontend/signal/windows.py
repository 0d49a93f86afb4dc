"""Sliding windows, of which convolution, pooling and the STFT are made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.compat.behavior import current_behavior
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import convert_to_tensor
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.index_arithmetic import Amount, as_index, dim_with, divide, in_place_of, positions, read
from dimc.frontend.core.ragged import zero_padding
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor
from dimc.frontend.functional.reductions import reduce_sum
from dimc.frontend.functional.shape import expand_dims

Padding = str | int | Sequence[str | int]
Sizes = int | Sequence[int]


def per_axis(value: Any, count: int, what: str) -> list[Any]:
    """One value for all axes, or one for each, as a list."""
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise DimcError(f"{what} needs one value, or one for each of the {count} spatial dims, not {value!r}")
    return values


def steps(value: Sizes | None, count: int, what: str) -> list[int]:
    """Return one positive integer for each of `count` axes, such as the strides. None stands for 1."""
    values = per_axis(1 if value is None else value, count, what)
    if not all(isinstance(each, int) and each > 0 for each in values):
        raise DimcError(f"{what} must be positive integers, not {value!r}")
    return values


def tap_dims(sizes: int | Dim | Sequence[int | Dim], count: int) -> list[Dim]:
    sizes = per_axis(sizes, count, "the window's size")
    taps = [size if isinstance(size, Dim) else Dim(size, name=f"taps{axis}") for axis, size in enumerate(sizes)]
    if not all(dim.size for dim in taps):
        raise DimcError("a window cannot be empty")
    return taps


@dataclass(frozen=True)
class Slide:
    """How a window of `taps` slides along `axis`.

    The first window begins `left` elements before the row, and the windows lie along `out`.
    """

    axis: Dim
    taps: Dim
    out: Dim
    left: Amount = 0
    stride: int | Tensor = 1
    dilation: int = 1

    @classmethod
    def of(cls, axis: Dim, taps: Dim, out: Dim | None, padding: str | int, stride: int, dilation: int) -> "Slide":
        """Describe how windows slide along an axis.

        With "same" padding, where the windows lie does not depend on the row's length.
        """
        reach = (taps.size - 1) * dilation
        kind = padding.lower() if isinstance(padding, str) else padding
        if kind == "same":
            return cls(axis, taps, dim_with(axis.ceildiv_right(stride), out), reach // 2, stride, dilation)
        margin = 0 if kind == "valid" else kind
        if not isinstance(margin, int) or margin < 0:
            raise DimcError(f'padding is "same", "valid" or a number of elements, not {padding!r}')
        places = (axis + (2 * margin - reach)).ceildiv_right(stride)
        return cls(axis, taps, dim_with(places, out), margin, stride, dilation)

    @broadcasting()
    def centred(self) -> "Slide":
        """Return this slide with TensorFlow's "same" padding, where the first window and the last reach equally far
        beyond the row.
        """
        if self.dilation != 1:
            raise DimcError(
                'before behavior_version 24, RETURNN has no sound "same" padding for a layer with both strides '
                "and dilation; set rf_use_consistent_same_padding = True if the model was trained so"
            )
        length = self.axis.dimension or self.axis.get_size_tensor()
        return replace(self, left=(self.taps.size - 1 - (length - 1) % self.stride) // 2)

    @property
    def is_pointwise(self) -> bool:
        """Whether each window is just the element in its own place."""
        is_still = isinstance(self.left, int) and isinstance(self.stride, int) and (self.left, self.stride) == (0, 1)
        return is_still and self.taps.dimension == 1 and self.out == self.axis

    @broadcasting()
    def index(self) -> Tensor:
        start = positions(self.out) * as_index(self.stride, "the stride") - as_index(self.left, "the window's offset")
        return start + positions(self.taps) * self.dilation


def slides(
    axes: Dim | Sequence[Dim],
    sizes: int | Dim | Sequence[int | Dim],
    out_dims: Dim | Sequence[Dim] | None,
    padding: Padding,
    strides: Sizes | None,
    dilation: Sizes | None,
) -> list[Slide]:
    axes = as_dims(axes, "in_spatial_dims")
    each = zip(
        axes,
        tap_dims(sizes, len(axes)),
        per_axis(out_dims, len(axes), "out_spatial_dims"),
        per_axis(padding, len(axes), "padding"),
        steps(strides, len(axes), "strides"),
        steps(dilation, len(axes), "dilation_rate"),
        strict=True,
    )
    along = [Slide.of(*arguments) for arguments in each]
    return [slide.centred() for slide in along] if is_centred(along, padding) else along


def is_centred(along: Sequence[Slide], padding: Padding) -> bool:
    is_strided = any(slide.stride != 1 for slide in along)
    return padding == "same" and is_strided and not current_behavior().has_consistent_same_padding


@broadcasting()
def unfold(source: Tensor, along: Sequence[Slide], outside: Operand, use_mask: bool | None = None) -> Tensor:
    """Take all windows: each slide's axis becomes its `out` and its `taps`."""
    if use_mask is not False and all(slide.is_pointwise for slide in along):
        as_tensor(source).type.require([slide.axis for slide in along], "this function")
        repeated = expand_dims(source, [slide.taps for slide in along])
        return in_place_of(source, repeated, {slide.axis: [slide.out, slide.taps] for slide in along})
    at = {slide.axis: slide.index() for slide in along}
    if use_mask is False:
        windows = read(zero_padding(source, list(at)), at)
        for axis, index in at.items():
            windows = where((index >= 0) & (index < axis.get_dim_value_tensor()), windows, outside)
    else:
        windows = read(source, at, outside=outside)
    return in_place_of(source, windows, {slide.axis: [slide.out, slide.taps] for slide in along})


@broadcasting()
def overlap_add(pieces: Tensor, axis: Dim, taps: Dim, out_dim: Dim, stride: int, cut: int) -> Tensor:
    """Add overlapping pieces into one sequence. Each place of the result reads the few pieces that reach it."""
    reaching = Dim(-(-taps.size // stride), name="reaching")
    latest, tap = divide(positions(out_dim) + cut, convert_to_tensor(stride))
    at = {axis: latest - positions(reaching), taps: tap + positions(reaching) * stride}
    return reduce_sum(read(pieces, at, outside=0), axis=reaching)


@broadcasting()
def window(
    source: Tensor,
    *,
    spatial_dim: Dim,
    window_dim: Dim,
    window_right: int | Dim | None = None,
    window_left: int | Dim | None = None,
    padding: str = "same",
    pad_value: Operand | None = None,
    stride: int | Tensor = 1,
    out_spatial_dim: Dim | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, Dim]:
    """A window at every `stride`th position, along `window_dim`.

    With "same" padding it is centred, or has `window_left` elements before its position or `window_right` after it.
    With "valid" padding there are only the windows that lie within the row.
    """
    as_tensor(source).type.require([as_dim(spatial_dim, "spatial_dim")], "window")
    reach = as_dim(window_dim, "window_dim") - 1
    left: Amount = reach // 2 if window_right is None else reach - window_right
    left = left if window_left is None else window_left
    places = spatial_dim
    if padding == "valid":
        left = 0
        places = spatial_dim - (reach if reach.is_dynamic() else reach.size)
    elif padding != "same":
        raise DimcError(f'padding is "same" or "valid", not {padding!r}')
    if isinstance(stride, Tensor):
        out_dim = dim_with(-(-places.get_size_tensor() // as_index(stride, "the stride")), out_spatial_dim, "windows")
    else:
        out_dim = dim_with(places.ceildiv_right(*steps(stride, 1, "stride")), out_spatial_dim)
    slide = Slide(spatial_dim, window_dim, out_dim, left, stride)
    return unfold(source, [slide], 0 if pad_value is None else pad_value, use_mask), out_dim
