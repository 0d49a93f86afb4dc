"""Arithmetic on counts and lengths, which are int32. A call in which one would wrap is refused."""

from collections.abc import Callable, Sequence
from functools import partial

import dimc.frontend as rf
from dimc.frontend.core.effects import require
from dimc.frontend.core.tensor import Tensor, apply
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops
from dimc.ir.dims import DimExpr, Root, root_dim

LARGEST = 2**31 - 1
# A loop's state would need gigabytes for each row to be longer. A check would make the host wait in every step.
_LONGEST_CARRIED = 2**30
# The least and the most that a step of dim arithmetic can give, from those of its operands.
_Range = tuple[int, int]
_RANGES: dict[str, Callable[[_Range, _Range], _Range]] = {
    "add": lambda left, right: (left[0] + right[0], left[1] + right[1]),
    "mul": lambda left, right: (left[0] * right[0], left[1] * right[1]),
    "sub": lambda left, right: (left[0] - right[1], left[1] - right[0]),
    "div": lambda left, right: (0, left[1] // max(right[0], 1)),
    "max": lambda left, right: (max(left[0], right[0]), max(left[1], right[1])),
}


def _message(what: str) -> str:
    return f"{what} exceeds 2**31 - 1, the largest count or length"


def checked(kind: str, left: Tensor, right: Tensor, what: str) -> Tensor:
    """Apply a binary op to int32, and refuse the call if a sum or a product overflows. `left` is not negative."""
    if kind in ("add", "mul"):
        headroom = LARGEST - left if kind == "add" else LARGEST // rf.maximum(left, 1)
        require(rf.compare_bc(right, "<=", headroom), _message(what))
    return apply(ops.Binary(kind), left, right)


def checked_sum(counts: Tensor, axes: Sequence[DimExpr], what: str) -> Tensor:
    """Sum numbers that are not negative, and refuse a call in which that overflows.

    A second sum in float32 finds a total that is far too large. One that is only a little too large wraps below 0.
    """
    total = rf.reduce_sum(counts, axis=axes)  # type: ignore[arg-type]
    rough = rf.reduce_sum(rf.cast(counts, "float32"), axis=axes)  # type: ignore[arg-type]
    require((total >= 0) & (rough < 1.5 * LARGEST), _message(what))
    return total


def require_int32(lengths: Tensor, what: str) -> None:
    if lengths.dtype == "int64":
        require(lengths <= LARGEST, _message(what))


def require_no_overflow(dim: DimExpr) -> None:
    """Refuse a call in which a length of the dim overflows. Its roots must have their lengths."""

    def lengths(root: Root) -> Tensor:
        return apply(ops.Length(root_dim(root))) if root.size is None else rf.convert_to_tensor(root.size)

    if dim.is_dynamic() and not dim.root and _may_overflow(dim):
        dim.compute(lengths, rf.convert_to_tensor, partial(checked, what=f"a length of {dim}"))


def _may_overflow(dim: DimExpr) -> bool:
    largest = [0]

    def of_root(root: Root) -> _Range:
        if root.size is not None:
            return root.size, root.size
        most = _LONGEST_CARRIED if root_dim(root) in current_trace().carried_dims else LARGEST
        return 0, most if root.max is None else root.max

    def of_step(kind: str, left: _Range, right: _Range) -> _Range:
        least, most = _RANGES[kind](left, right)
        largest.append(most)
        return least, most

    dim.compute(of_root, lambda number: (number, number), of_step)
    return max(largest) > LARGEST
