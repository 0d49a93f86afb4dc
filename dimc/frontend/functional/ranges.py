"""Numbers that follow from dims alone."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, ceil_divide, maximum
from dimc.frontend.core.creation import cast, convert_to_tensor, range_over_dim
from dimc.frontend.core.default_dtypes import get_default_float_dtype
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.index_arithmetic import as_index, in_place_of
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.frontend.functional.numbering import numbering
from dimc.frontend.functional.reductions import Axes, num_elements_of_shape
from dimc.frontend.functional.shape import merged_dim, set_sparse_dim


@broadcasting()
def range_over_dim_strided(
    dim: Dim, *, stride: int | Tensor, out_dim: Dim | None = None, dtype: str | None = None, device: str | None = None
) -> tuple[Tensor, Dim]:
    """Return 0, `stride`, `2 * stride`, ... below the length of `dim`, and their dim.

    A given `out_dim` sets their number.
    """
    if not out_dim and isinstance(stride, Tensor):
        out_dim = Dim(ceil_divide(dim.get_size_tensor(), maximum(as_index(stride, "stride"), 1)), name="strided")
    elif not out_dim:
        out_dim = as_dim(dim, "range_over_dim_strided").ceildiv_right(int(stride))
    return cast(set_sparse_dim(range_over_dim(out_dim) * stride, dim), dtype or "int32"), out_dim


def range_over_merged_dims(dims: Sequence[Dim], *, dtype: str | None = None, device: str | None = None) -> Tensor:
    """Return, for each element of `dims`, its position after `merge_dims`."""
    if not (dims := as_dims(dims, "range_over_merged_dims")):
        raise DimcError("range_over_merged_dims needs at least one dim")
    numbers = in_place_of(Tensor(None, dims), numbering(dims).numbers(), {})
    return cast(set_sparse_dim(numbers, merged_dim(dims, None)), dtype or "int32")


@broadcasting()
def linspace_over_dim(
    dim: Dim, start: Operand = 0.0, end: Operand = 1.0, *, dtype: str | None = None, device: str | None = None
) -> Tensor:
    """Return even steps along each row from `start` towards `end`, which is left out."""
    dtype = dtype or get_default_float_dtype()
    wide = "float64" if dtype == "float64" else "float32"
    fraction = range_over_dim(dim, dtype=wide) / cast(maximum(dim.get_size_tensor(), 1), wide)
    return cast(fraction * (convert_to_tensor(end, dtype=wide) - start) + start, dtype)


def last_frame_position_of_dim(
    dim: Dim, *, device: str | None = None, allow_scalar_on_cpu: bool = True
) -> int | Tensor:
    """Each length less one, or 0 for an empty row. For a static dim it is a number."""
    if as_dim(dim, "last_frame_position_of_dim").is_static():
        return max(dim.size - 1, 0)
    return set_sparse_dim((dim - 1).get_size_tensor(), dim)


@broadcasting()
def masked_fraction_of_shape(dims: Axes, *, inverse: bool = False, device: str | None = None) -> int | Tensor:
    """The share of the padded shape that is not padding, or its `inverse`. It depends on the longest row."""
    dims = as_dims(dims, "masked_fraction_of_shape")
    if not any(dim.over for dim in dims):
        return 1
    real = convert_to_tensor(num_elements_of_shape(dims), dtype="float32")
    padded = convert_to_tensor(num_elements_of_shape(dims, use_mask=False), dtype="float32")
    return padded / real if inverse else real / padded
