"""Choosing and reordering the rows of nested state, as a search does. A ragged dim follows its rows' lengths."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from dimc.frontend.control.nested import flatten, map_leaves, matching, unflatten
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.dims import Dim, as_dims, shared_dim
from dimc.frontend.core.index_arithmetic import in_place_of, positions
from dimc.frontend.core.ragged import with_lengths_of
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.indexing import gather, gathered_dim, indexed_dim
from dimc.frontend.functional.selection import masked_scatter, masked_select
from dimc.frontend.functional.sequences import replace_dim_v2
from dimc.frontend.functional.shape import expand_dims

__all__ = ["gather_nested", "mask_nested", "masked_scatter_nested", "masked_select_nested", "where_nested"]

T = TypeVar("T")
DimMap = dict[Dim, Dim]
# For a dim of one state and its counterpart in another, the dim that takes the place of both.
Merged = Mapping[tuple[Dim, Dim], Dim]


def gather_nested(s: T, *, indices: Tensor, dim_map: DimMap | None = None) -> T:
    """`gather` of all that holds the sparse dim of `indices`. `dim_map` is filled with the dims that change."""
    axis = indexed_dim(None, as_tensor(indices), "gather_nested needs set_sparse_dim")
    changed = {} if dim_map is None else dim_map

    def gathered(leaf: Any) -> Any:
        if isinstance(leaf, Dim) and axis in leaf.over:
            changed[leaf] = gathered_dim(leaf, indices, axis)
            return changed[leaf]
        if isinstance(leaf, Dim) and leaf == axis and axis.is_dynamic() and len(indices.dims) == 1:
            return indices.dims[0]
        if isinstance(leaf, Tensor) and axis in (whole := _with_rows(leaf, [axis])).dims:
            return gather(whole, indices=indices, axis=axis)
        return leaf

    result: T = map_leaves(gathered, s)
    return result


def masked_select_nested(
    s: T,
    *,
    mask: Tensor,
    mask_cpu: Tensor | None = None,
    dims: Sequence[Dim],
    out_dim: Dim | None = None,
    dim_map: DimMap | None = None,
) -> tuple[T, Dim, DimMap]:
    """`masked_select` of all that holds one of `dims`; also the dim of the chosen rows, and the dims that change."""
    rows = as_dims(dims, "masked_select_nested")
    _, chosen = masked_select(mask, mask=mask, dims=rows, out_dim=out_dim)
    changed = {} if dim_map is None else dim_map

    def selected(leaf: Any) -> Any:
        if isinstance(leaf, Dim) and set(rows).intersection(leaf.over):
            held = selected(positions(leaf)).dims
            changed[leaf] = next(dim for dim in held if current_trace().selected_from.get(dim) == leaf)
            return changed[leaf]
        if isinstance(leaf, Tensor) and (whole := _with_rows(leaf, rows)).dims_set.intersection(rows):
            return masked_select(whole, mask=mask, dims=rows, out_dim=chosen)[0]
        return leaf

    return map_leaves(selected, s), chosen, changed


def masked_scatter_nested(
    s: T,
    backup: T,
    *,
    mask: Tensor,
    mask_cpu: Tensor | None = None,
    dims: Sequence[Dim],
    in_dim: Dim,
    masked_select_dim_map: Mapping[Dim, Dim],
    masked_scatter_dim_map: DimMap | None = None,
) -> T:
    """The inverse of `masked_select_nested`: the rows of `s` where `mask` holds, and those of `backup` elsewhere."""

    def scattered(chosen: Tensor, other: Tensor) -> Tensor:
        by_row = expand_dims(chosen, [] if in_dim in chosen.dims else [in_dim])
        return masked_scatter(by_row, other, mask=mask, dims=dims, in_dim=in_dim)

    pairs = matching(s, backup, "the selected state and its backup")
    unchanged = {(new, old): old for old, new in masked_select_dim_map.items()}
    merged = {pair: unchanged.get(pair) or _merged_dim(pair, scattered) for pair in _differing_dims(pairs)}
    _note(merged, masked_scatter_dim_map)
    result: T = unflatten(s, [_merged_leaf(*pair, merged, scattered) for pair in pairs.values()])
    return result


def where_nested(x: T, y: T, *, condition: Tensor, condition_cpu: Tensor | None = None) -> T:
    """`where` of two states of one structure. Two dims in the same place become one with the chosen lengths."""
    return _where(x, matching(x, y, "the two states"), condition, None, may_extend=True)


def mask_nested(
    s: T,
    *,
    mask: Tensor,
    mask_cpu: Tensor | None = None,
    mask_value: Any,
    dim_map: DimMap | None = None,
    allow_dim_extension: bool = True,
) -> T:
    """`s` where `mask` holds, and elsewhere `mask_value`, which is a state like `s` or one value for all its tensors.

    Without `allow_dim_extension`, or with a value of 0, what lacks a dim of the mask stays as it is.
    """
    if isinstance(mask_value, Tensor | int | float) and not isinstance(s, Dim):
        pairs = {path: (leaf, mask_value if isinstance(leaf, Tensor) else leaf) for path, leaf in flatten(s).items()}
    else:
        pairs = matching(s, mask_value, "the state and its mask_value")
    is_zero = isinstance(mask_value, int | float) and mask_value == 0
    return _where(s, pairs, mask, dim_map, may_extend=allow_dim_extension and not is_zero)


@broadcasting()
def _where(
    state: T, pairs: Mapping[str, tuple[Any, Any]], condition: Tensor, dim_map: DimMap | None, *, may_extend: bool
) -> T:
    def chosen(first: Tensor, second: Any) -> Tensor:
        return in_place_of(first, where(condition, first, second), {})

    def chosen_if_by_row(first: Tensor, second: Any) -> Tensor:
        needed = {*condition.dims, *(second.dims if isinstance(second, Tensor) else ())}
        return chosen(first, second) if may_extend or needed <= first.dims_set else first

    merged = {
        pair: _merged_dim(pair, chosen)
        for pair in _differing_dims(pairs)
        if may_extend or condition.dims_set <= {*pair[0].over, *pair[1].over}
    }
    _note(merged, dim_map)
    result: T = unflatten(state, [_merged_leaf(*pair, merged, chosen_if_by_row) for pair in pairs.values()])
    return result


def _with_rows(tensor: Tensor, rows: Sequence[Dim]) -> Tensor:
    """Broadcast a tensor to the rows. A tensor may hold a dim that is ragged over the rows without holding those."""
    return with_lengths_of(tensor, [dim for dim in tensor.dims if set(rows).intersection(dim.over)], "nested state")


def _differing_dims(pairs: Mapping[str, tuple[Any, Any]]) -> list[tuple[Dim, Dim]]:
    return [(a, b) for a, b in pairs.values() if isinstance(a, Dim) and isinstance(b, Dim) and a != b]


def _merged_dim(pair: tuple[Dim, Dim], choose: Callable[[Tensor, Tensor], Tensor]) -> Dim:
    first, second = pair
    return shared_dim(("merged", pair), choose(first.get_size_tensor(), second.get_size_tensor()), second.name)


def _note(merged: Merged, dim_map: DimMap | None) -> None:
    if dim_map is not None:
        dim_map.update({old: new for pair, new in merged.items() for old in pair})


def _merged_leaf(first: Any, second: Any, merged: Merged, choose: Callable[[Tensor, Any], Tensor]) -> Any:
    if isinstance(first, Dim):
        return merged.get((first, second), first)
    if not isinstance(first, Tensor):
        return first
    for (mine, theirs), new in merged.items():
        if mine in first.dims and isinstance(second, Tensor) and theirs in second.dims:
            first = replace_dim_v2(first, in_dim=mine, out_dim=new)
            second = replace_dim_v2(second, in_dim=theirs, out_dim=new)
    return choose(first, second)
