"""Rules for the ops that write into a tensor at indices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import positions as indices_along
from dimc.pytorch.positional import Positional, broadcast
from dimc.pytorch.rules.indexing import require_in_range
from dimc.pytorch.rules.registry import RULES, AtenCall, require, rule

# The frontend's mode, and how its result joins what the tensor holds.
_REDUCTIONS = {"sum": ("sum", rf.add), "amax": ("max", rf.maximum), "amin": ("min", rf.minimum)}


def _written(
    target: rf.Tensor, axis: rf.Dim, places: rf.Tensor, values: rf.Tensor, along: rf.Dim, reduction: str | None
) -> rf.Tensor:
    """Scatter the values, which lie `along` a dim, into the target at `places`. Without a reduction, the last wins."""
    require_in_range(places, axis)
    places, values = (each if along in each.dims else rf.expand_dim(each, along) for each in (places, values))
    if reduction:
        mode, join = _REDUCTIONS[reduction]
        terms = rf.expand_dims(values, [dim for dim in places.dims if dim not in values.dims])
        return join(target, rf.scatter(terms, indices=places, indices_dim=along, mode=mode, out_dim=axis))
    numbers = rf.full(dims=places.dims, fill_value=indices_along(along))
    last = rf.scatter(numbers, indices=places, indices_dim=along, mode="max", fill_value=-1, out_dim=axis)
    return rf.where(last >= 0, rf.gather(values, indices=last, axis=along, clip_to_valid=True), target)


def _scatter(
    reduction: str | None, call: AtenCall, x: Positional, dim: int, index: Positional, source: Any
) -> Positional:
    at = dim % len(x.axes)
    x, (axis,) = x.along(at)
    size = call.sizes.size
    along = call.sizes.dim(size(index.axes[at]), x.axes)
    axes = x.replacing(x.tensor, [at], [along]).axes
    source = source if isinstance(source, Positional) else Positional(call.filled(source).tensor, index.axes)
    is_whole = [*map(size, axes)] == [*map(size, index.axes)] == [*map(size, source.axes)]
    require(is_whole, "a scatter whose index is smaller than its tensors along another axis")
    return Positional(_written(x.tensor, axis, index.renamed(axes), source.renamed(axes), along, reduction), x.axes)


RULES.update(dict.fromkeys(["scatter.src", "scatter.value"], partial(_scatter, None)))
RULES["scatter_add"] = partial(_scatter, "sum")


@rule("scatter_reduce.two")
def _scatter_reduce(
    call: AtenCall,
    x: Positional,
    dim: int,
    index: Positional,
    source: Positional,
    reduce: str,
    include_self: bool = True,
) -> Positional:
    require(reduce in _REDUCTIONS and include_self, "this reduction of a scatter")
    return _scatter(reduce, call, x, dim, index, source)


@rule("index_put")
def _index_put(
    call: AtenCall, x: Positional, indices: Sequence[Positional | None], values: Positional, accumulate: bool = False
) -> Positional:
    given = [(at, each) for at, each in enumerate(indices) if each]
    (at, index), *others = given
    require(not others, "writing at several tensors of indices")
    after = [None] * (len(x.axes) - at - len(index.axes))
    if index.tensor.dtype == "bool":
        require(not any(values.axes[: len(values.axes) - len(after)]), "writing different values through a mask")
        (old, mask, new), axes = broadcast(call.sizes, [x, Positional(index.tensor, [*index.axes, *after]), values])
        return Positional(rf.where(mask, old + new if accumulate else new, old), axes)
    require(len(index.axes) == 1, "writing at indices that have several axes")
    x, (axis,) = x.along(at)
    along = call.sizes.dim(call.sizes.size(index.axes[0]), x.axes)
    places = index.renamed([along])
    places = rf.where(places < 0, places + axis.get_size_tensor(), places)
    source = values.renamed(x.replacing(x.tensor, [at], [along]).axes)
    return Positional(_written(x.tensor, axis, places, source, along, "sum" if accumulate else None), x.axes)
