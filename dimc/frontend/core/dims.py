"""`Dim` as users see it: the dim algebra, plus access to its lengths in the current trace."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import cast

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import INTEGERS
from dimc.frontend.core.effects import require
from dimc.frontend.core.overflow import require_int32, require_no_overflow
from dimc.frontend.core.tensor import Tensor, apply
from dimc.frontend.core.trace import current_trace
from dimc.ir import dims as algebra
from dimc.ir import ops


class Dim(algebra.DimExpr):
    """A named axis.

    `Dim(80)` is static, `Dim()` has one size per call, and `Dim(over=batch)` is ragged, with one length per entry of
    `batch`. `Dim(lengths)` takes its lengths from an integer tensor. `max` bounds the lengths.
    """

    def __init__(
        self,
        dimension: int | Tensor | None = None,
        *,
        name: str | None = None,
        over: Dim | Sequence[Dim] = (),
        max: int | None = None,
    ) -> None:
        if isinstance(dimension, Tensor):
            self._take_lengths(dimension, name, over, max)
        else:
            super().__init__(dimension, name=name, over=over, max=max)

    def _take_lengths(self, lengths: Tensor, name: str | None, over: Dim | Sequence[Dim], max: int | None) -> None:
        """Initialise the dim from a tensor of lengths. A template only says which dims they will range over."""
        if over or lengths.dtype not in INTEGERS:
            raise DimcError(f"Dim(lengths) takes an integer tensor and no over=; it got {lengths.type}")
        super().__init__(name=name or lengths.name, over=lengths.dims, max=max)
        if not lengths.is_template:
            require_int32(lengths, f"a length of {self}")
            bind(self, rf.cast(rf.clip_by_value(lengths, 0, 2**31 - 1), "int32"))

    def is_batch_dim(self) -> bool:
        """Return whether this is `batch_dim`. `frontend/compat` also counts a dim that was made with that kind."""
        return self == batch_dim

    def get_size_tensor(self, *, device: str | None = None) -> Tensor:
        """The lengths: int32, with the dims that they range over."""
        if self.is_static():
            return rf.convert_to_tensor(self.size)
        lengths = apply(ops.Length(self))
        require_no_overflow(self)
        return lengths

    def get_dim_value_tensor(self) -> int | Tensor:
        """The size of the axis: a number if the dim is static, and otherwise a scalar holding the longest length."""
        if self.is_static():
            return self.size
        lengths = self.get_size_tensor()
        return rf.maximum(rf.reduce_max(lengths, axis=lengths.dims), 0) if self.over else lengths

    def get_mask(self, *, dim_order: Sequence[Dim] | None = None, device: str | None = None) -> Tensor:
        """Return true at the positions that are not padding."""
        trace = current_trace()
        mask = rf.compare_bc(self.get_size_tensor(), ">", rf.range_over_dim(self), dim_order=dim_order)
        return trace.masks.setdefault((mask.value_in(trace), mask.type), mask)


batch_dim = Dim(name="batch")
# Passed as a layer's spatial dim, it says that the input is one step of a sequence. No tensor holds it.
single_step_dim = Dim(name="single_step")


def as_dims(value: Dim | Sequence[Dim], what: str) -> tuple[Dim, ...]:
    return algebra.as_dims(value, what)


def as_dim(value: Dim, what: str) -> Dim:
    if not isinstance(value, algebra.DimExpr):
        raise DimcError(f"{what} takes one Dim, not {value!r}: dimc has no axis numbers, sizes or dim strings")
    return value


def over(dim: Dim) -> tuple[Dim, ...]:
    return cast("tuple[Dim, ...]", dim.over)


def bind(dim: Dim, lengths: Tensor, *, within: int | None = None) -> None:
    """Give a fresh dim its lengths, and check them against its `max` unless the known bound `within` implies that."""
    if not current_trace().is_active:
        raise DimcError(f"dim {dim} can get lengths only inside an exported function")
    if dim.max is not None and (within is None or within > dim.max):
        require(lengths <= dim.max, f"a length of {dim} exceeds its max of {dim.max}")
    apply(ops.Bind(dim), rf.expand_dims(lengths, [outer for outer in over(dim) if outer not in lengths.dims]))


def shared_dim(purpose: Hashable, lengths: Tensor, name: str, max: int | None = None) -> Dim:
    """Return `Dim(lengths)`, but the same dim each time for one `purpose` and those lengths.

    The lengths must be int32, and not negative.
    """
    trace = current_trace()
    if not trace.is_active:
        raise DimcError(f"dim {name} can get lengths only inside an exported function")
    dim = trace.dim_for(purpose, lengths.value_in(trace), lambda: Dim(name=name, over=lengths.dims, max=max))
    return cast(Dim, dim)
