"""Joining tensors along a dim, and cutting them apart."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, promoted, where
from dimc.frontend.core.creation import convert_to_tensor
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.effects import require
from dimc.frontend.core.index_arithmetic import dim_with, equate, in_place_of, moved, positions, read
from dimc.frontend.core.ragged import as_dense
from dimc.frontend.core.tensor import Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional import reductions
from dimc.frontend.functional.activations import identity, sigmoid
from dimc.frontend.functional.shape import expand_dim, expand_dims, split_dims, squeeze
from dimc.ir import ops
from dimc.ir.dims import show, unique


@broadcasting()
def concat(
    *sources: tuple[Tensor, Dim],
    allow_broadcast: bool = False,
    out_dim: Dim | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, Dim]:
    """Join tensors along one dim of each. Within a row, each piece begins where the one before it ends."""
    if not sources or not all(isinstance(source, tuple | list) and len(source) == 2 for source in sources):
        raise DimcError("concat takes pairs of a tensor and its dim: concat((a, a_dim), (b, b_dim))")
    tensors = promoted(*(as_tensor(tensor) for tensor, _ in sources))
    parts = [as_dim(dim, "concat") for _, dim in sources]
    others = [tensor.remaining_dims(part) for tensor, part in zip(tensors, parts, strict=True)]
    every = unique(dim for dims in others for dim in dims)
    if not allow_broadcast and any(len(dims) < len(every) for dims in others):
        listed = " and ".join(map(show, others))
        raise DimcError(f"concat needs the other dims to agree, or allow_broadcast=True; they are {listed}")
    tensors = [expand_dims(each, [dim for dim in every if dim not in each.dims]) for each in tensors]
    if handle_dynamic_dims is False:
        for number, part in enumerate(parts):
            tensors[number], (parts[number],) = as_dense(tensors[number], [part])
    out_dim = dim_with(reduce(operator.add, parts), out_dim)
    if all(dim.is_static() for dim in (*parts, out_dim)):
        joined = apply(ops.Concat(tuple(parts), out_dim), *tensors)
    else:
        index = positions(out_dim)
        joined = read(tensors[0], {parts[0]: index})
        for before, tensor, part in zip(parts, tensors[1:], parts[1:], strict=False):
            index = index - before.get_size_tensor()
            joined = where(index < 0, joined, read(tensor, {part: index}))
    return in_place_of(tensors[0], joined, {parts[0]: [out_dim]}), out_dim


def _feature_dim(tensor: Tensor, what: str) -> Dim:
    if not (dim := as_tensor(tensor).feature_dim):
        raise DimcError(f"{what} needs a feature dim, and this {tensor.type} has none; assign its feature_dim")
    return dim


def concat_features(*sources: Tensor, allow_broadcast: bool = False) -> Tensor:
    """`concat` along the feature dim of each source."""
    pairs = [(source, _feature_dim(source, "concat_features")) for source in sources]
    return concat(*pairs, allow_broadcast=allow_broadcast)[0]


def stack(sources: Sequence[Tensor], *, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """Join tensors of the same dims along a new first dim. Along a ragged `out_dim`, each row takes its first ones."""
    if out_dim and as_dim(out_dim, "out_dim").over and current_trace().is_bound(out_dim):
        require(out_dim.get_size_tensor() <= len(sources), f"a row of {out_dim} is longer than the stack")
        whole, count = stack(sources)
        return moved(whole, count, positions(out_dim), out_dim).copy_transpose([out_dim, *whole.dims[1:]]), out_dim
    one = Dim(1, name="one")
    out_dim = dim_with(Dim(len(sources), name="stack"), out_dim)
    stacked, _ = concat(*((expand_dim(source, one), one) for source in sources), out_dim=out_dim)
    return stacked.copy_transpose([out_dim, *stacked.remaining_dims(out_dim)]), out_dim


@broadcasting()
def split(source: Tensor, *, axis: Dim, out_dims: Sequence[Dim]) -> tuple[Tensor, ...]:
    """Cut `axis` into consecutive pieces."""
    parts = [as_dim(dim, "out_dims") for dim in out_dims]
    as_tensor(source).type.require([as_dim(axis, "axis")], "split")
    if all(dim.is_static() for dim in (axis, *parts)):
        sizes = [dim.size for dim in parts]
        if sum(sizes) != axis.size:
            raise DimcError(f"split: {show(parts)} add up to {sum(sizes)}, not to {axis}")
        pieces = [apply(ops.Slice(axis, dim, sum(sizes[:number])), source) for number, dim in enumerate(parts)]
    else:
        equate(reduce(operator.add, parts), axis)
        pieces = []
        start = convert_to_tensor(0)
        for dim in parts:
            pieces.append(read(source, {axis: positions(dim) + start}))
            start += dim.get_size_tensor()
    return tuple(in_place_of(source, piece, {axis: [dim]}) for piece, dim in zip(pieces, parts, strict=True))


def unstack(source: Tensor, *, axis: Dim) -> tuple[Tensor, ...]:
    """Split a tensor into one for each position along a static dim."""
    one = Dim(1, name="one")
    return tuple(squeeze(piece, one) for piece in split(source, axis=axis, out_dims=[one] * as_dim(axis, "axis").size))


def gating(
    x: Tensor,
    *,
    axis: Dim | None = None,
    gate_func: Callable[[Tensor], Tensor] = sigmoid,
    act_func: Callable[[Tensor], Tensor] = identity,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """`act_func` of the first half of `axis`, by default the feature dim, times `gate_func` of the second."""
    axis = axis or _feature_dim(x, "gating without axis=")
    out_dim = out_dim or axis // 2
    values, gates = split(x, axis=axis, out_dims=[out_dim, out_dim])
    return act_func(values) * gate_func(gates), out_dim


def reduce_out(source: Tensor, *, mode: str, num_pieces: int, out_dim: Dim | None = None) -> Tensor:
    """`reduce` of each `num_pieces` neighbouring features. With the mode "max" that is maxout."""
    if not (features := as_tensor(source).feature_dim):
        raise DimcError("reduce_out needs a tensor with a feature dim")
    pieces = Dim(num_pieces, name="pieces")
    out_dim = out_dim or features // pieces
    out = reductions.reduce(split_dims(source, axis=features, dims=[out_dim, pieces]), mode=mode, axis=pieces)
    out.feature_dim = out_dim
    return out
