"""Functions that depend on the order of values. Ties keep their order, and NaN counts as the greatest value."""

from collections.abc import Sequence
from typing import overload

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, minimum, promoted
from dimc.frontend.core.creation import cast, convert_to_tensor, widened
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.index_arithmetic import dim_with, positions, read
from dimc.frontend.core.ragged import with_lengths_of
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.frontend.functional.numbering import numbering
from dimc.frontend.functional.reductions import Axes, cumsum, reduce_argmax, reduce_max, softmax
from dimc.frontend.functional.scattering import scatter
from dimc.frontend.functional.shape import alias_of, merge_dims, set_sparse_dim
from dimc.ir import ops
from dimc.ir.types import lowest


def _ranked(source: Tensor, axis: Dim, ranks: Dim, descending: bool) -> tuple[Tensor, Tensor]:
    source = with_lengths_of(source, [axis], "sorting")
    order = apply(ops.Sort(axis, ranks, descending), widened(source))
    values = read(source, {axis: order}, outside=lowest(source.dtype)).copy_transpose(order.dims)
    return values.labelled_like(source, {axis: ranks}), set_sparse_dim(order, axis)


def sort(source: Tensor, *, axis: Dim, descending: bool = False, stable: bool = True) -> tuple[Tensor, Tensor, Dim]:
    """The sorted values, their indices along `axis`, and their dim, which comes last."""
    ranks = dim_with(as_dim(axis, "axis"), alias_of(axis))
    return *_ranked(source, axis, ranks, bool(descending)), ranks


@overload
def top_k(
    source: Tensor, *, axis: Dim, k: int | Tensor | None = None, k_dim: Dim | None = None, sorted: bool = True
) -> tuple[Tensor, Tensor, Dim]: ...
@overload
def top_k(
    source: Tensor, *, axis: Sequence[Dim], k: int | Tensor | None = None, k_dim: Dim | None = None, sorted: bool = True
) -> tuple[Tensor, list[Tensor], Dim]: ...
def top_k(
    source: Tensor, *, axis: Axes, k: int | Tensor | None = None, k_dim: Dim | None = None, sorted: bool = True
) -> tuple[Tensor, Tensor | list[Tensor], Dim]:
    """The `k` greatest values in descending order, their indices, and their dim. Several axes give a list of indices.

    A row with fewer than `k` elements goes on with the dtype's lowest value, at the indices that follow the row.
    """
    if k is not None:
        k_dim = dim_with(Dim(k, name="top_k"), k_dim)
    elif k_dim is None:
        raise DimcError("top_k needs k= or k_dim=")
    axes = as_dims(axis, "top_k's axis")
    flat, merged = merge_dims(source, dims=axes)
    if merged.is_static() and (k_dim.dimension or 0) > merged.size:
        raise DimcError(f"top_k cannot take {k_dim.size} elements of {merged}")
    values, order = _ranked(flat, merged, k_dim, descending=True)
    if isinstance(axis, Dim):
        return values, order, k_dim
    return values, [set_sparse_dim(index, dim) for dim, index in numbering(axes).coordinates(order).items()], k_dim


def top_1(source: Tensor, *, axis: Dim) -> tuple[Tensor, Tensor]:
    """The greatest value along `axis`, and its first index."""
    return reduce_max(source, axis=axis), reduce_argmax(source, axis=axis)


@broadcasting()
def search_sorted(
    sorted_seq: Tensor, values: Operand, *, axis: Dim, side: str = "left", out_dtype: str = "int32"
) -> Tensor:
    """Where each value belongs in `sorted_seq`, which ascends along `axis`: before its equals, or to their "right"."""
    if side not in ("left", "right"):
        raise DimcError(f'side is "left" or "right", not {side!r}')
    ordered, wanted = map(widened, promoted(with_lengths_of(sorted_seq, [axis], "search_sorted"), values))
    found = minimum(apply(ops.SearchSorted(axis, side == "right"), ordered, wanted), axis.get_size_tensor())
    return set_sparse_dim(cast(found, out_dtype), axis)


def _marked(source: Tensor, is_kept: Tensor, order: Tensor, ranks: Dim) -> Tensor:
    mask = scatter(is_kept, indices=order, indices_dim=ranks, mode="max")
    return mask.copy_transpose([*(dim for dim in mask.dims if dim not in source.dims), *source.dims])


def _at_most(k: int | Tensor, axis: Dim) -> int | Tensor:
    return min(k, axis.size) if isinstance(k, int) and as_dim(axis, "axis").is_static() else k


def top_k_mask(values: Tensor, *, axis: Dim, k: int | Tensor) -> Tensor:
    """Return true at the `k` greatest values."""
    _, order, ranks = top_k(values, axis=axis, k=_at_most(k, axis))
    return _marked(values, convert_to_tensor(True), order, ranks)


@broadcasting()
def nucleus_mask(logits: Tensor, axis: Dim, k: int | Tensor, p: float | Tensor, temperature: Operand) -> Tensor:
    """`top_p_mask` of the softmax of the `k` greatest logits. Only those are sorted."""
    best, order, ranks = top_k(logits, axis=axis, k=_at_most(k, axis))
    probs = softmax(widened(best) / temperature, axis=ranks)
    return _marked(
        logits, (cumsum(probs, spatial_dim=ranks, exclusive=True) <= p) | (positions(ranks) < 1), order, ranks
    )


@broadcasting()
def top_p_mask(
    probs: Tensor, *, axis: Dim, p: float | Tensor, one_more: bool = True, min_tokens_to_keep: int = 1
) -> Tensor:
    """Return true at the greatest probabilities that add up to at most `p`, and with `one_more` at the next one too."""
    ordered, order, ranks = sort(widened(as_tensor(probs)), axis=axis, descending=True)
    is_kept = cumsum(ordered, spatial_dim=ranks, exclusive=one_more) <= p
    return _marked(probs, is_kept | (positions(ranks) < min_tokens_to_keep), order, ranks)
