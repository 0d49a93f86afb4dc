"""Arithmetic on counts and lengths, which are int32. A call in which one would wrap is refused."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import dimc.frontend as rf
from dimc.frontend.core.effects import require
from dimc.frontend.core.tensor import Tensor, apply
from dimc.ir import ops
from dimc.ir.dims import DimExpr, Root, root_dim

LARGEST = 2**31 - 1
# Each check makes the host wait. So a derived dim has none if it fits whenever its roots are at most this long.
_LONG_ROOT = 2**24
_UPPER_BOUNDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "sub": lambda left, _: left,
    "div": operator.floordiv,
    "max": max,
}


def _message(what: str) -> str:
    return f"{what} exceeds 2**31 - 1, the largest count or length"


def checked(kind: str, left: Tensor, right: Tensor, what: str) -> Tensor:
    """A binary op of a number that is not negative, and for "add" any other."""
    if kind in ("add", "mul"):
        headroom = LARGEST - left if kind == "add" else LARGEST // rf.maximum(left, 1)
        require(rf.compare_bc(right, "<=", headroom), _message(what))
    return apply(ops.Binary(kind), left, right)


def checked_sum(counts: Tensor, axes: Sequence[DimExpr], what: str) -> Tensor:
    """Of numbers that are not negative. A sum that the rough one lets pass is negative if it has wrapped."""
    total = rf.reduce_sum(counts, axis=axes)  # type: ignore[arg-type]
    rough = rf.reduce_sum(rf.cast(counts, "float32"), axis=axes)  # type: ignore[arg-type]
    require((total >= 0) & (rough < 1.5 * LARGEST), _message(what))
    return total


def require_int32(lengths: Tensor, what: str) -> None:
    if lengths.dtype == "int64":
        require(lengths <= LARGEST, _message(what))


def require_no_overflow(dim: DimExpr) -> None:
    """Of a dim whose roots have their lengths."""

    def lengths(root: Root) -> Tensor:
        return apply(ops.Length(root_dim(root))) if root.size is None else rf.convert_to_tensor(root.size)

    if dim.is_dynamic() and not dim.root and _may_overflow(dim):
        dim.compute(lengths, rf.convert_to_tensor, partial(checked, what=f"a length of {dim}"))


def _may_overflow(dim: DimExpr) -> bool:
    bounds = [0]

    def of_root(root: Root) -> int:
        return root.size if root.size is not None else _LONG_ROOT if root.max is None else root.max

    def of_step(kind: str, left: int, right: int) -> int:
        bounds.append(_UPPER_BOUNDS[kind](left, right))
        return bounds[-1]

    dim.compute(of_root, int, of_step)
    return max(bounds) > LARGEST
