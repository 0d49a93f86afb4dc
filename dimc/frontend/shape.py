"""Changing a tensor's dims."""

import operator
from collections.abc import Sequence
from functools import reduce

from dimc.errors import DimcError
from dimc.frontend.arithmetic import compare_bc, promoted
from dimc.frontend.creation import copy, range_over_dim
from dimc.frontend.dims import Dim, as_dim, as_dims, bind, over
from dimc.frontend.effects import assert_
from dimc.frontend.tensor import Tensor, apply, as_tensor
from dimc.frontend.trace import current_trace
from dimc.ir import ops
from dimc.ir.dims import show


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
    if _equate(in_dim, out_dim):
        result = apply(ops.Rename(in_dim, out_dim), source)
    else:
        result = apply(ops.Gather((in_dim,), masked=not in_dim.over), source, range_over_dim(out_dim))
    return result.copy_transpose(renamed.dims).labelled_like(source, {in_dim: out_dim}), out_dim


def alias_of(dim: Dim) -> Dim:
    return Dim(dim.dimension, name=f"{dim.name}'", over=over(dim), max=dim.max)


def _equate(known: Dim, new: Dim) -> bool:
    """Make or check that the lengths are equal. Returns whether that proves the two buffers equally wide."""
    trace = current_trace()
    if new.root and not trace.is_bound(new):
        if not set(new.over).issuperset(known.over):
            raise DimcError(
                f"the lengths of {known} range over {show(known.over)}, so {new} cannot take them; "
                f"create it as Dim(name={new.name!r}, over={show(known.over)})"
            )
        bind(new, known.get_size_tensor(), within=known.max)
        return set(new.over) == set(known.over)  # Else, in an empty batch, `new` has no row to be as wide as.
    if trace.original(known) == trace.original(new) or (known.is_static() and new.is_static()):
        return True
    same = compare_bc(known.get_size_tensor(), "==", new.get_size_tensor())
    assert_(same, f"dims {known} and {new} must have the same lengths")
    return False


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
    return expand_dims(source, [dim])


def squeeze(source: Tensor, axis: Dim) -> Tensor:
    """Remove a dim of size 1."""
    return split_dims(source, axis=axis, dims=[])


def merge_dims(source: Tensor, *, dims: Sequence[Dim], out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """Flatten static `dims` into one, the first being the slowest."""
    dims = as_dims(dims, "merge_dims")
    out_dim = as_dim(out_dim or (reduce(operator.mul, dims) if dims else Dim(1, name="one")), "out_dim")
    if not dims:
        return expand_dim(source, out_dim), out_dim
    if len(dims) == 1:
        return replace_dim(source, in_dim=dims[0], out_dim=out_dim)
    return apply(ops.Merge(dims, out_dim), source).labelled_like(source, dict.fromkeys(dims, out_dim)), out_dim


def split_dims(
    source: Tensor,
    *,
    axis: Dim,
    dims: Sequence[Dim],
    pad_to_multiples: bool | None = None,
    pad_value: float | None = None,
) -> Tensor:
    """Unflatten the static `axis` into `dims`, the first being the slowest."""
    dims = as_dims(dims, "split_dims")
    return apply(ops.Split(as_dim(axis, "axis"), dims), source).labelled_like(source, {axis: dims[-1]} if dims else {})


def reshape(source: Tensor, in_dims: Sequence[Dim], out_dims: Sequence[Dim]) -> Tensor:
    flat, merged = merge_dims(source, dims=in_dims)
    return split_dims(flat, axis=merged, dims=out_dims)


def split(source: Tensor, *, axis: Dim, out_dims: Sequence[Dim]) -> tuple[Tensor, ...]:
    """Cut the static `axis` into consecutive pieces."""
    sizes = [as_dim(dim, "out_dims").size for dim in out_dims]
    if sum(sizes) != as_dim(axis, "axis").size:
        raise DimcError(f"split: {show(out_dims)} add up to {sum(sizes)}, not to {axis}")
    return tuple(
        apply(ops.Slice(axis, dim, sum(sizes[:position])), source).labelled_like(source, {axis: dim})
        for position, dim in enumerate(out_dims)
    )


def concat(
    *sources: tuple[Tensor, Dim],
    allow_broadcast: bool = False,
    out_dim: Dim | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, Dim]:
    """Join tensors along one static dim of each."""
    if not sources or not all(isinstance(source, tuple | list) and len(source) == 2 for source in sources):
        raise DimcError("concat takes pairs of a tensor and its dim: concat((a, a_dim), (b, b_dim))")
    tensors = promoted(*(as_tensor(tensor) for tensor, _ in sources))
    parts = tuple(as_dim(dim, "concat") for _, dim in sources)
    if allow_broadcast:
        others = [dim for tensor, part in zip(tensors, parts, strict=True) for dim in tensor.remaining_dims(part)]
        tensors = [
            expand_dims(each, [dim for dim in dict.fromkeys(others) if dim not in each.dims]) for each in tensors
        ]
    out_dim = as_dim(out_dim or reduce(operator.add, parts), "out_dim")
    return apply(ops.Concat(parts, out_dim), *tensors).labelled_like(tensors[0], {parts[0]: out_dim}), out_dim
