"""Changing a tensor's dims."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, maximum
from dimc.frontend.core.creation import convert_to_tensor, copy, range_over_dim
from dimc.frontend.core.dims import Dim, as_dim, as_dims, bind, over, shared_dim
from dimc.frontend.core.effects import require
from dimc.frontend.core.index_arithmetic import dim_with, equate, in_place_of, positions, read
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.numbering import are_nested, numbering
from dimc.frontend.functional.reductions import num_elements_of_shape
from dimc.ir import ops
from dimc.ir.dims import Origin, show, unique, with_origin


def replace_dim(source: Tensor, *, in_dim: Dim, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """The same values under another dim.

    Without `out_dim` that is a fresh alias. An `out_dim` that has no lengths yet gets those of `in_dim`; any other must
    have the same lengths, which is checked when the function runs unless it can be proved.
    """
    as_tensor(source).type.require([as_dim(in_dim, "in_dim")], "replace_dim")
    out_dim = out_dim or alias_of(in_dim)
    if as_dim(out_dim, "out_dim") == in_dim:
        return source, out_dim
    renamed = source.type.replace([in_dim], [out_dim])
    if equate(in_dim, out_dim):
        result = apply(ops.Rename(in_dim, out_dim), source)
    else:
        result = apply(ops.Gather((in_dim,), masked=not in_dim.over), source, range_over_dim(out_dim))
    return result.copy_transpose(renamed.dims).labelled_like(source, {in_dim: out_dim}), out_dim


def alias_of(dim: Dim) -> Dim:
    return _alias(dim, over(dim), dim.max)


def _alias(dim: Dim, outer: Sequence[Dim], bound: int | None) -> Dim:
    return with_origin(Dim(dim.dimension, name=f"{dim.name}'", over=outer, max=bound), Origin("alias", dim.name))


def anonymize(source: Tensor) -> tuple[Tensor, list[Dim]]:
    """The same values under fresh dims of the same lengths, which line up with no other tensor."""
    fresh: dict[Dim, Dim] = {}

    def renamed(tensor: Tensor) -> Tensor:
        at = {dim: positions(fresh[dim]) for dim in tensor.dims}
        return in_place_of(tensor, read(tensor, at), {dim: [fresh[dim]] for dim in at}) if at else tensor

    for dim in unique(each for held in as_tensor(source).dims for each in (*over(held), held)):
        fresh[dim] = _alias(dim, [fresh[outer] for outer in over(dim)], None)
        if dim.is_dynamic():
            bind(fresh[dim], renamed(dim.get_size_tensor()))
    return renamed(source), [fresh[dim] for dim in source.dims]


def set_sparse_dim(source: Tensor, sparse_dim: Dim) -> Tensor:
    """Mark an integer tensor as indices into `sparse_dim`."""
    result = copy(source)
    result.sparse_dim = as_dim(sparse_dim, "sparse_dim")
    return result


def expand_dims(source: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Repeat `source` along new dims. Elementwise functions do this by themselves."""
    dims = as_dims(dims, "expand_dims")
    return apply(ops.Broadcast((*as_tensor(source).dims, *dims)), source).labelled_like(source) if dims else source


def expand_dim(source: Tensor, dim: Dim) -> Tensor:
    """Repeat `source` along a new dim."""
    return expand_dims(source, [dim])


def squeeze(source: Tensor, axis: Dim) -> Tensor:
    """Remove a dim of size 1."""
    return split_dims(source, axis=axis, dims=[])


def transpose(source: Tensor, dims: Sequence[Dim]) -> Tensor:
    """The same tensor with its dims in another order, which matters only for a function's outputs."""
    return as_tensor(source).copy_transpose(dims)


def broadcast(source: Tensor, dims: Sequence[Dim]) -> Tensor:
    """`source` with exactly these dims, repeated along those that it lacks."""
    return apply(ops.Broadcast(as_dims(dims, "broadcast")), source).labelled_like(source)


def _are_static(*dims: Dim) -> bool:
    return all(dim.is_static() for dim in dims)


def _loses_lengths(source: Tensor, dims: Sequence[Dim]) -> bool:
    return any(outer in dims for dim in source.dims for outer in dim.over)


def merged_dim(dims: Sequence[Dim], out_dim: Dim | None) -> Dim:
    """Return the dim that results from merging these.

    Nested dims have no product. They get a dim of their total, the same one each time.
    """
    if not are_nested(dims):
        return dim_with(reduce(operator.mul, dims), out_dim)
    if out_dim and set(out_dim.over) & set(dims):
        raise DimcError(f"merging {show(dims)} leaves out the padding, so it does not give {out_dim}; omit out_dim")
    lengths = convert_to_tensor(num_elements_of_shape(dims))
    return dim_with(shared_dim(frozenset(dims), lengths, "_".join(dim.name for dim in dims)), out_dim)


def merge_dims(source: Tensor, *, dims: Sequence[Dim], out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """Flatten `dims` into one, the first being the slowest. Ragged dims leave no holes."""
    dims = as_dims(dims, "merge_dims")
    as_tensor(source).type.require(dims, "merge_dims")
    if not dims:
        out_dim = dim_with(Dim(1, name="one"), out_dim)
        return expand_dim(source, out_dim), out_dim
    if len(dims) == 1:
        return replace_dim(source, in_dim=dims[0], out_dim=out_dim or dims[0])
    out_dim = merged_dim(dims, out_dim)
    if _are_static(*dims, out_dim) and not _loses_lengths(source, dims):
        return apply(ops.Merge(dims, out_dim), source).labelled_like(source, dict.fromkeys(dims, out_dim)), out_dim
    merged = read(source, numbering(dims).coordinates(positions(out_dim)))
    return in_place_of(source, merged, merging(source, dims, out_dim)), out_dim


def merging(source: Tensor, dims: Sequence[Dim], out_dim: Dim) -> dict[Dim, list[Dim]]:
    """Return the replacements for `in_place_of` that put `out_dim` where the first of `dims` stood."""
    first = min(dims, key=source.dims.index)
    return {dim: [out_dim] if dim == first else [] for dim in dims}


def split_dims(
    source: Tensor,
    *,
    axis: Dim,
    dims: Sequence[Dim],
    pad_to_multiples: bool | None = None,
    pad_value: Operand | None = None,
) -> Tensor:
    """Unflatten `axis` into `dims`, the first being the slowest. One of `dims` may have no lengths yet, and gets them.

    With `pad_to_multiples`, the default for a dynamic axis, a row's last chunk is filled up with `pad_value`.
    """
    dims = as_dims(dims, "split_dims")
    as_tensor(source).type.require([as_dim(axis, "axis")], "split_dims")
    may_pad = axis.is_dynamic() if pad_to_multiples is None else pad_to_multiples
    if _are_static(axis, *dims) and (not may_pad or math.prod(dim.size for dim in dims) == axis.size):
        return apply(ops.Split(axis, dims), source).labelled_like(source, {axis: dims[-1]} if dims else {})
    _fit(axis, dims, may_pad)
    index = numbering(dims).numbers() if dims else convert_to_tensor(0)
    return in_place_of(source, read(source, {axis: index}, outside=0 if pad_value is None else pad_value), {axis: dims})


@broadcasting()
def _fit(axis: Dim, dims: Sequence[Dim], may_pad: bool) -> None:
    """Make or check that `dims` hold the elements of `axis`."""
    length = axis.get_size_tensor()
    known = [dim for dim in dims if current_trace().is_bound(dim)]
    for open_dim in [dim for dim in dims if dim not in known][:1]:
        others = maximum(num_elements_of_shape(known), 1)
        equate((length + others - 1) // others, open_dim, f"the chunks of {axis}")
    if are_nested(dims) or not dims or reduce(operator.mul, dims) != axis:
        spare = convert_to_tensor(num_elements_of_shape(dims)) - length
        chunk = math.prod(dim.size for dim in dims if dim.is_static()) if may_pad and not are_nested(dims) else 1
        message = f"split_dims: {show(dims)} do not make the lengths of {axis}"
        require((spare >= 0) & (spare < max(chunk, 1)), message)


def reshape(source: Tensor, in_dims: Sequence[Dim], out_dims: Sequence[Dim]) -> Tensor:
    """`merge_dims`, then `split_dims` with no padding. Each row is reshaped by its own lengths."""
    flat, merged = merge_dims(source, dims=in_dims)
    return split_dims(flat, axis=merged, dims=out_dims, pad_to_multiples=False)
