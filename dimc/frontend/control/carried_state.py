"""How nested state crosses the border of a loop or a branch as a flat tuple.

The state has two sides: what a loop's body gets and what it returns, or what each branch returns. Where they hold
different dims, the tuple carries that dim's lengths too, and whoever reads it binds a fresh dim to them.
"""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX
from dimc.frontend.core.creation import convert_to_tensor, copy, full
from dimc.frontend.core.dims import Dim, bind, over
from dimc.frontend.core.index_arithmetic import in_place_of, positions, read
from dimc.frontend.core.tensor import Tensor, stored_dims
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops
from dimc.ir.dims import show, unique, with_outer_dims
from dimc.ir.graph import Value

Leaves = Mapping[str, Any]
# A leaf's path, and the position among its dims.
Place = tuple[str, int]


def as_leaf(leaf: Any, like: Any = None) -> Any:
    """Turn a number into a tensor, and a parameter into its present value."""
    if isinstance(leaf, int | float | np.generic):
        return convert_to_tensor(leaf, dtype=like.dtype if isinstance(like, Tensor) else None)
    return copy(leaf) if isinstance(leaf, Tensor) else leaf


def dims_of(leaf: Any) -> tuple[Dim, ...]:
    return leaf.dims if isinstance(leaf, Tensor) else (leaf,) if isinstance(leaf, Dim) else ()


def lined_up(pairs: Mapping[str, tuple[Any, Any]], sides: tuple[str, str]) -> dict[str, Any]:
    """Check that the leaves of each pair match, and return the second ones with their dims in the first ones' order.

    `sides` names the two in an error.
    """
    renamed = {first: second for first, second in pairs.values() if isinstance(first, Dim) and isinstance(second, Dim)}
    result = {}
    for path, (first, given) in pairs.items():
        second = as_leaf(given, first)
        result[path] = second
        differs = f"{path} is {_described(first)} {sides[0]}, but {_described(second)} {sides[1]}"
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if not isinstance(given, Tensor):
                second = full(dims=first.dims, fill_value=second)
            if first.dtype != second.dtype:
                raise DimcError(f"{differs}; give both one dtype with rf.cast")
            if len(first.dims) != len(second.dims):
                raise DimcError(f"{differs}; give both the same dims with rf.expand_dims, or start from rf.zeros(dims)")
            moved = [renamed[dim] if renamed.get(dim) in second.dims else dim for dim in first.dims]
            spare = [dim for dim in second.dims if dim not in moved]
            result[path] = second.copy_transpose([dim if dim in second.dims else spare.pop(0) for dim in moved])
        elif not (isinstance(first, Dim) and isinstance(second, Dim)) and (type(first), first) != (
            type(second),
            second,
        ):
            raise DimcError(f"{differs}; only tensors and dims can differ")
        for old, new in zip(dims_of(first), dims_of(result[path]), strict=True):
            if old != new and old.dimension:
                raise DimcError(
                    f"{differs}; a static dim cannot change. Pass {old} as out_dim= or k_dim=, or use rf.replace_dim; "
                    "a dim that grows starts as Dim(0) or Dim(lengths)"
                )
    return result


def _described(leaf: Any) -> str:
    return str(leaf.type) if isinstance(leaf, Tensor) else repr(leaf)


@dataclass(frozen=True)
class CarriedDims:
    """Which places of the state change their dim. Each group of them shares one dim, ragged over the given dims."""

    groups: Mapping[tuple[Place, ...], tuple[Dim, ...]] = field(default_factory=dict)

    def refined(self, first: Leaves, second: Leaves) -> "CarriedDims":
        """Return these carried dims together with those in which two sides differ. The sides must be `lined_up`."""
        trace = current_trace()
        known = {place: outer for group, outer in self.groups.items() for place in group}
        found: dict[Hashable, list[Place]] = {}
        for path in first:
            for axis, pair in enumerate(zip(dims_of(first[path]), dims_of(second[path]), strict=True)):
                if pair[0] != pair[1] or not trace.is_bound(pair[0]) or (path, axis) in known:
                    found.setdefault(pair, []).append((path, axis))
        groups = {}
        for places in found.values():
            old = _dim_at(first, places[0])
            new = _dim_at(second, places[0])
            outer = with_outer_dims(unique([*over(old), *over(new)]))
            groups[tuple(places)] = outer
            if not all(map(trace.is_bound, outer)):
                raise DimcError(f"{new} is ragged over {show(outer)}, so those dims cannot change with it")
        return CarriedDims(groups)

    def pack(self, leaves: Leaves) -> list[Value]:
        """Flatten the state into the values of a tuple: the lengths of each group, and then the tensors."""
        trace = current_trace()
        leaves = dict(leaves)
        values = []
        for places, outer in self.groups.items():
            dim = _dim_at(leaves, places[0])
            lengths = full(dims=outer, fill_value=dim.get_size_tensor())
            values.append(trace.broadcast(lengths.value_in(trace), outer))
            if dim.is_static() or set(dim.over) != set(outer):  # Over no rows, a ragged dim is not as wide as this.
                wider = Dim(lengths, name=dim.name)
                for path in (path for path, _ in places if isinstance(leaves[path], Tensor)):
                    moved = read(leaves[path], {dim: positions(wider)})
                    leaves[path] = in_place_of(leaves[path], moved, {dim: [wider]})
        tensors = [leaf for leaf in leaves.values() if isinstance(leaf, Tensor)]
        return values + [trace.broadcast(each.value_in(trace), stored_dims(each)) for each in tensors]

    def unpack(self, tuple_value: Value, like: Leaves, first_index: int = 0) -> dict[str, Any]:
        """Rebuild the state from a tuple, with a fresh dim for each one that changes."""
        trace = current_trace()
        indices = itertools.count(first_index)
        fresh: dict[Place, Dim] = {}

        def element(template: Tensor) -> Tensor:
            get = ops.Get(next(indices), stored_dims(template), COMPLEX.get(template.dtype, template.dtype))
            return Tensor.holding(trace.emit(get, tuple_value), trace, template.type)

        for places, outer in self.groups.items():
            dim = Dim(name=next((root.name for root in _dim_at(like, places[0]).roots), "dim"), over=outer)
            bind(dim, element(Tensor(None, outer, "int32")))
            trace.carried_dims.add(dim)
            fresh |= dict.fromkeys(places, dim)
        leaves = dict(like)
        for path, leaf in like.items():
            dims = [fresh.get((path, axis), dim) for axis, dim in enumerate(dims_of(leaf))]
            if isinstance(leaf, Tensor):
                leaves[path] = element(Tensor(None, dims, leaf.dtype)).labelled_like(leaf)
            elif dims:
                leaves[path] = dims[0]
        return leaves


def _dim_at(leaves: Leaves, place: Place) -> Dim:
    return dims_of(leaves[place[0]])[place[1]]
