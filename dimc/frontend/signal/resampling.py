"""Changing the number of elements along a dim."""

from fractions import Fraction

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, clip_by_value, maximum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, widened
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import Amount, dim_with, in_place_of, positions, read
from dimc.frontend.core.tensor import Tensor, as_tensor

_LARGEST_DENOMINATOR = 2**16


@broadcasting()
def interpolate(
    source: Tensor,
    *,
    axis: Dim,
    size: Amount | None = None,
    scale_factor: float | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """Each row with `size` elements along `axis`, or with `scale_factor` times as many, rounded down.

    `mode` is "nearest" or "linear", and the places are PyTorch's. An empty row gives zeros.
    """
    as_tensor(source).type.require([as_dim(axis, "axis")], "interpolate")
    if mode not in ("nearest", "linear") or (align_corners and mode != "linear"):
        raise DimcError(f'mode is "nearest", or "linear" with or without align_corners, not {mode!r}')
    length = axis.get_size_tensor()
    if size is not None and scale_factor is None:
        out_dim = dim_with(size if isinstance(size, Dim) else Dim(size, name="resized"), out_dim)
        old = length
        new = out_dim.get_size_tensor()
    elif size is None and scale_factor is not None and 0 < scale_factor <= _LARGEST_DENOMINATOR:
        factor = Fraction(scale_factor).limit_denominator(_LARGEST_DENOMINATOR)
        out_dim = dim_with(axis * factor.numerator // factor.denominator, out_dim)
        old = convert_to_tensor(factor.denominator)
        new = convert_to_tensor(factor.numerator)
    else:
        raise DimcError(f"interpolate takes either size= or a scale_factor= above 0 and up to {_LARGEST_DENOMINATOR}")

    def at(index: Tensor) -> Tensor:
        return read(source, {axis: clip_by_value(index, 0, length - 1)}, outside=0)

    place = positions(out_dim)
    if mode == "nearest":
        resized = at(_divided_product(place, old, new)[0])
    else:
        if align_corners:
            left, weight = _divided_product(place, maximum(length - 1, 0), out_dim.get_size_tensor() - 1)
        else:
            # The centre of the new element, counted from half an element before the old row.
            centre, weight = _divided_product(2 * place + 1, old, 2 * new)
            is_late = weight >= 0.5
            left = where(is_late, centre, centre - 1)
            weight = where(is_late, weight - 0.5, weight + 0.5)
        before, after = (widened(as_float(at(index))) for index in (left, left + 1))
        weight = cast(weight, before.dtype)
        resized = cast(before + (after - before) * weight, as_float(source).dtype)
    return in_place_of(source, resized, {axis: [out_dim]}), out_dim


def _divided_product(a: Tensor, b: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """The whole part and the fraction of `a * b / divisor`, though the product may not fit in int32.

    Floats estimate the quotient. The remainder of that estimate is small, so wrapping arithmetic gets it exactly.
    """
    divisor = maximum(divisor, 1)
    estimate = cast(cast(a, "float32") * cast(b, "float32") / divisor, "int32")
    remainder = a * b - estimate * divisor
    return estimate + remainder // divisor, remainder % divisor / divisor
