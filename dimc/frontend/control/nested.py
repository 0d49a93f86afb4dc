"""Nested state: tuples, lists, dicts and `TensorArray`s, with tensors and dims as their leaves."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.tensor_array import TensorArray


def flatten(tree: Any, path: str = "state") -> dict[str, Any]:
    """The leaves by their paths. Dicts go in the order of their keys, so that it does not matter how they were made."""
    children = _children(tree)
    if children is None:
        return {path: tree}
    return {name: leaf for key, child in children for name, leaf in flatten(child, f"{path}[{key!r}]").items()}


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, TensorArray):
        return [("dim", tree._dim), ("frames", tree._timesteps)]
    if isinstance(tree, dict):
        return sorted(tree.items(), key=lambda item: repr(item[0]))
    return list(enumerate(tree)) if isinstance(tree, list | tuple) else None


def unflatten(example: Any, leaves: Iterable[Any]) -> Any:
    """A tree like `example` with other leaves."""
    pending = iter(leaves)
    children = _children(example)
    if children is None:
        return next(pending)
    new = {key: unflatten(child, pending) for key, child in children}
    if isinstance(example, list | tuple):
        return getattr(example, "_make", type(example))(new.values())
    rebuilt = copy.copy(example)
    if isinstance(rebuilt, TensorArray):
        rebuilt._dim, rebuilt._timesteps = new.values()
    else:
        rebuilt.update(new)
    return rebuilt


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return unflatten(tree, [function(leaf) for leaf in flatten(tree).values()])


def matching(before: Any, after: Any, what: str, root: str = "state") -> dict[str, tuple[Any, Any]]:
    """The leaves of two trees in pairs. `what` names the trees in an error."""
    first = flatten(before, root)
    second = flatten(after, root)
    if first.keys() != second.keys():
        left, right = (
            ", ".join(path for path in one if path not in other) or "nothing more"
            for one, other in ((first, second), (second, first))
        )
        raise DimcError(f"{what} must have the same structure, but the first has {left}, and the second has {right}")
    return {path: (leaf, second[path]) for path, leaf in first.items()}
