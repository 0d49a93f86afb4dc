"""The members that RETURNN's `Dim` has beyond dimc's. None of them changes what a dim is equal to."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, cast
from weakref import WeakKeyDictionary

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.frontend.compat.members import extends
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.index_arithmetic import equate_either
from dimc.frontend.core.refusals import LOOPS, interpreted
from dimc.frontend.core.tensor import Tensor
from dimc.ir.dims import DimExpr

TWICE = "no tensor holds a dim twice: give one of the two its own Dim, and move tensors to it with rf.replace_dim"


class DimKind(enum.Enum):
    """What a dim is used for. No result depends on it."""

    Unspecified = None
    Batch = "batch"
    Spatial = "spatial"
    Time = "spatial"
    Feature = "feature"


# They are kept beside the dims, so that dims stay immutable and equal ones share them.
_KINDS: WeakKeyDictionary[DimExpr, DimKind] = WeakKeyDictionary()
_VOCABS: WeakKeyDictionary[DimExpr, Any] = WeakKeyDictionary()

_core_init = Dim.__init__  # The extension below replaces it.


@extends(Dim)
class CompatibleDim(Dim):
    """Holds RETURNN's members of `Dim`, which `extends` copies to that class."""

    Types = DimKind

    def __init__(
        self,
        dimension: int | Tensor | None = None,
        *,
        name: str | None = None,
        over: Dim | Sequence[Dim] = (),
        max: int | None = None,
        description: str | None = None,
        dyn_size_ext: Tensor | None = None,
        kind: DimKind | None = None,
        vocab: Any = None,
        capacity: int | None = None,
        bounded_by: Dim | None = None,
        auto_generated: bool = False,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise DimcError(f"Dim takes no {', '.join(unknown)}=")
        if dyn_size_ext is None or isinstance(dimension, Tensor):
            _core_init(self, dimension, name=name or description, over=over, max=max)
        else:
            _core_init(self, dyn_size_ext, name=name or description, max=max)
        if kind is not None:
            _KINDS[self] = kind
        if vocab is not None:
            _VOCABS[self] = vocab

    def __setattr__(self, name: str, value: object) -> None:
        if name == "vocab":
            _VOCABS.pop(self, None)  # Else the entry would live only as long as the equal dim that made it.
            _VOCABS[self] = value
        elif name == "dyn_size_ext":
            raise DimcError("a Dim is immutable; make one with these lengths as rf.Dim(lengths)")
        else:
            DimExpr.__setattr__(self, name, value)

    @property
    def vocab(self) -> Any:
        return _VOCABS.get(self)

    @property
    def kind(self) -> DimKind | None:
        return DimKind.Batch if self == rf.batch_dim else _KINDS.get(self)

    @property
    def description(self) -> str:
        return self.name

    @property
    def capacity(self) -> int | None:
        return self.dimension if self.is_static() else self.max

    @property
    def dyn_size_ext(self) -> Tensor | None:
        return None if self.is_static() else self.get_dyn_size_ext_for_device()

    def get_dyn_size_ext_for_device(self, device: str | None = None) -> Tensor:
        """Return `get_size_tensor()`, whatever the device."""
        return self.get_size_tensor()

    def get_size_tensor_or_int(self, *, device: str | None = None) -> int | Tensor:
        """The size of a static dim, and the lengths of any other."""
        return self.size if self.is_static() else self.get_dyn_size_ext_for_device()

    def get_dim_value(self) -> int:
        """The size of a static dim. Only `dimc.interpret` knows the longest length of any other."""
        size = self.get_dim_value_tensor()
        if isinstance(size, int):
            return size
        return int(interpreted(size, f"get_dim_value() of {self}", f"get_dim_value_tensor() is a tensor. {LOOPS}"))

    @property
    def dyn_size(self) -> Array | None:
        lengths = self.dyn_size_ext
        return None if lengths is None else interpreted(lengths, "dyn_size", "get_size_tensor() is a tensor")

    def declare_same_as(self, other: Dim) -> None:
        """Give one dim the other's lengths, or check that they agree. They stay two dims, which do not line up."""
        equate_either(self, other)

    def short_repr(self) -> str:
        """The name, with the size of a static dim."""
        return str(self)

    def need_masking(self) -> bool:
        """Whether the dim is ragged."""
        return bool(self.over)

    def is_dynamic_seq_length(self) -> bool:
        """Whether the dim is ragged."""
        return bool(self.over)

    def is_batch_dim(self) -> bool:
        """Whether this is `batch_dim`, or was made with that kind."""
        return self.kind is DimKind.Batch

    def is_spatial_dim(self) -> bool:
        """Return whether the dim was made with the kind `Spatial`."""
        return self.kind is DimKind.Spatial

    def is_feature_dim(self) -> bool:
        """Return whether the dim was made with the kind `Feature`."""
        return self.kind is DimKind.Feature

    def copy(
        self, same_as_self: bool = True, description: str | None = None, *, match_priority: int | None = None
    ) -> Dim:
        """Return this dim, or without `same_as_self` a new one of the same lengths."""
        if match_priority:
            raise DimcError(f"there is no match_priority, since {TWICE}")
        if same_as_self:
            return self
        return rf.Dim(self.get_size_tensor_or_int(), name=description or self.name)

    def div_left(self, other: Dim | int) -> Dim:
        """`self // other`, which must leave no remainder if both are static."""
        quotient = self // other
        divisor = other.size if isinstance(other, DimExpr) else other
        if self.is_static() and self.size % divisor:
            raise DimcError(f"dim {self} is not a multiple of {other}; // rounds down, and ceildiv_right up")
        return cast("Dim", quotient)

    def ceildiv_left(self, other: Dim | int) -> Dim:
        """Another name for `ceildiv_right`."""
        return cast("Dim", self.ceildiv_right(other))

    def sub_left(self, other: Dim | int) -> Dim:
        """`self - other`."""
        return cast("Dim", self - other)

    div_right = div_left
    sub_right = sub_left
    copy_from = declare_same_as
