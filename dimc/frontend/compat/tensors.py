"""The members that RETURNN's `Tensor` has beyond dimc's. An axis number is a position in `dims`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, cast

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.frontend.compat.dims import CompatibleDim
from dimc.frontend.compat.members import extends
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.refusals import interpreted, refused
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.ir.dims import DimExpr, as_dims, show

_core_init = Tensor.__init__  # The extension below replaces it.


@extends(Tensor)
class CompatibleTensor(Tensor):
    """Holds RETURNN's members of `Tensor`, which `extends` copies to that class."""

    device: str | None = None
    control_flow_ctx: None = None

    def __init__(
        self,
        name: str | None = None,
        dims: Sequence[Dim] = (),
        dtype: str = "float32",
        *,
        sparse_dim: Dim | None = None,
        feature_dim: Dim | None = None,
        dim_tags: Sequence[Dim] | None = None,
        feature_dim_axis: int | None = None,
        vocab: Any = None,
        raw_tensor: Any = None,
        version: int | None = None,
        available_for_inference: bool = True,
        **unknown: Any,
    ) -> None:
        """Make a template: dims and a dtype, with no value. With `raw_tensor`, it is a constant."""
        if unknown:
            raise DimcError(f"Tensor takes no {', '.join(unknown)}=; it is described by dims= and dtype=")
        dims = dims if dim_tags is None else dim_tags
        _core_init(self, name, dims, dtype, sparse_dim=sparse_dim, feature_dim=feature_dim)
        if raw_tensor is not None:
            constant = rf.convert_to_tensor(raw_tensor, dims=self.dims, dtype=self.dtype)
            vars(self).update(vars(constant.labelled_like(self)))
        if feature_dim_axis is not None:
            self.feature_dim_axis = feature_dim_axis
        if vocab is not None:
            if not self.sparse_dim:
                raise DimcError("vocab= belongs to a tensor's sparse dim, so it needs sparse_dim=")
            setattr(self.sparse_dim, "vocab", vocab)  # noqa: B010

    @property
    def dim_tags(self) -> tuple[CompatibleDim, ...]:
        return cast("tuple[CompatibleDim, ...]", self.dims)

    @property
    def batch_ndim(self) -> int:
        return len(self.dim_tags)

    @property
    def batch_shape(self) -> tuple[int | None, ...]:
        return tuple(dim.dimension for dim in self.dim_tags)

    @property
    def sparse(self) -> bool:
        return self.sparse_dim is not None

    @property
    def feature_dim_or_sparse_dim(self) -> Dim | None:
        return self.sparse_dim or self.feature_dim

    @property
    def dim(self) -> int | None:
        dim = self.feature_dim_or_sparse_dim
        return dim.dimension if dim else None

    @property
    def vocab(self) -> Any:
        dim = self.feature_dim_or_sparse_dim
        return cast(CompatibleDim, dim).vocab if dim else None

    @property
    def feature_dim_axis(self) -> int | None:
        dim = self.feature_dim
        return self.dim_tags.index(dim) if dim else None

    @feature_dim_axis.setter
    def feature_dim_axis(self, axis: int | None) -> None:
        self.feature_dim = None if axis is None else self.get_dim_tag(axis)

    @property
    def batch_dim_axis(self) -> int | None:
        """The position of the batch dim.

        A model need not use `batch_dim`: any dynamic dim that another is ragged over will do.
        """
        dims = self.dim_tags
        declared = [dim for dim in dims if dim.is_batch_dim()]
        outer = [dim for dim in dims if dim.is_dynamic() and not dim.over and any(dim in each.over for each in dims)]
        return next(map(dims.index, declared or outer), None)

    @property
    def time_dim_axis(self) -> int | None:
        """The first dynamic dim besides the batch, or failing that the first of the spatial kind."""
        axes = [axis for axis in range(self.batch_ndim) if axis != self.batch_dim_axis]
        dynamic = [axis for axis in axes if self.dim_tags[axis].is_dynamic()]
        spatial = [axis for axis in axes if self.dim_tags[axis].is_spatial_dim()]
        return next(iter(dynamic or spatial), None)

    def have_batch_axis(self) -> bool:
        """Whether there is a batch dim."""
        return self.batch_dim_axis is not None

    def have_time_axis(self) -> bool:
        """Whether there is a time dim."""
        return self.time_dim_axis is not None

    def have_feature_axis(self) -> bool:
        """Whether there is a feature dim."""
        return self.feature_dim_axis is not None

    def get_dim_tag(self, axis: int) -> Dim:
        """The dim at a position."""
        if not isinstance(axis, int) or not -self.batch_ndim <= axis < self.batch_ndim:
            raise DimcError(f"{self.type} has no axis {axis!r}")
        return self.dim_tags[axis]

    def get_dim(self, axis: int) -> int | Tensor:
        """The size of the axis at a position."""
        return self.get_dim_tag(axis).get_dim_value_tensor()

    def get_batch_dim_tag(self) -> Dim:
        """The batch dim."""
        return self._dim_at(self.batch_dim_axis, "batch")

    def get_time_dim_tag(self) -> Dim:
        """The first dynamic dim besides the batch."""
        return self._dim_at(self.time_dim_axis, "time")

    def _dim_at(self, axis: int | None, role: str) -> Dim:
        if axis is None:
            raise DimcError(f"{self.type} has no {role} dim")
        return self.dim_tags[axis]

    def get_dyn_size_tags(self) -> list[Dim]:
        """The ragged dims."""
        return [dim for dim in self.dim_tags if dim.over]

    def get_dim_tag_from_description(self, axis: Dim | int | str) -> Dim:
        """The dim that is given as itself, by its position, or as "B", "T" or "F"."""
        if isinstance(axis, DimExpr):
            self.type.require([axis], "the axis")
            return axis
        if isinstance(axis, int):
            return self.get_dim_tag(axis)
        roles = {"batch": self.batch_dim_axis, "time": self.time_dim_axis, "feature": self.feature_dim_axis}
        for role, position in roles.items():
            if str(axis).lower() in (role, role[0]):
                return self._dim_at(position, role)
        raise DimcError(f'an axis is a Dim, a position, "B", "T" or "F", not {axis!r}')

    def get_axis_from_description(self, axis: Dim | int | str, allow_int: bool = True) -> int:
        """The position of a dim."""
        return self.dim_tags.index(self.get_dim_tag_from_description(axis))

    def get_axes_from_description(self, axes: Any, allow_int: bool = True) -> list[int]:
        """The positions of one dim or several."""
        return [self.get_axis_from_description(each) for each in (axes if isinstance(axes, list | tuple) else [axes])]

    def verify_out_shape(self, out_shape: Collection[Dim], allow_missing_implicit_dims: bool = False) -> None:
        """Refuse other dims than these. They may include the sparse dim, and those that lengths range over."""
        expected = as_dims(out_shape, "verify_out_shape")
        implicit = {self.sparse_dim, *(outer for dim in self.dim_tags for outer in dim.over)}
        if not self.dims_set <= set(expected) <= self.dims_set | implicit:
            raise DimcError(f"{self.type} does not have the dims {show(sorted(expected, key=str))}")

    def num_elements(self) -> int | Tensor:
        """The number of elements, padding left out."""
        return rf.num_elements_of_shape(self.dim_tags)

    def get_sequence_mask_tensor(self, axis: int) -> Tensor:
        """`get_mask()` of the dim at a position."""
        return self.get_dim_tag(axis).get_mask()

    def copy(self, name: str | None = None) -> Tensor:
        """Return `rf.copy` of the tensor, or for a template another template."""
        return self.copy_template(name) if self.is_template else rf.copy(self)

    def copy_masked(self, mask_value: Operand, *, dims: Sequence[Dim | int] | None = None) -> Tensor:
        """The tensor with `mask_value` in the padding of `dims`, by default of all."""
        masked: Tensor = self
        for dim in self.dim_tags if dims is None else map(self.get_dim_tag_from_description, dims):
            if dim.over and masked.dims_set.issuperset(dim.over):
                masked = rf.where(dim.get_mask(), masked, mask_value)
        return masked.copy_transpose(self.dim_tags).labelled_like(self)

    def copy_compatible_to_dims(self, dims: Sequence[Dim], *, unbroadcast: bool = False) -> Tensor:
        """The tensor in the order of `dims`, with a new dim of size 1 for each that it lacks, or `rf.broadcast`."""
        axes = [dim if unbroadcast or dim in self.dim_tags else rf.Dim(1, name=f"one_{dim.name}") for dim in dims]
        return rf.broadcast(self, axes)

    def copy_compatible_to(self, target_data: Tensor, *, unbroadcast: bool = False, **checks: bool) -> Tensor:
        """`copy_compatible_to_dims` with the dims of another tensor."""
        return self.copy_compatible_to_dims(target_data.dims, unbroadcast=unbroadcast)

    def copy_compatible_to_dims_raw(self, dims: Sequence[Dim]) -> Array:
        """The values of `copy_compatible_to_dims`, which only `dimc.interpret` knows."""
        instead = "compute on the tensor itself, since operands line up by dim, and order an output with copy_transpose"
        return interpreted(self.copy_compatible_to_dims(dims), "copy_compatible_to_dims_raw", instead)

    def copy_move_axis(self, old_axis: int, new_axis: int) -> Tensor:
        """The same tensor with one dim at another position."""
        moved = self.get_dim_tag(old_axis)
        dims = self.remaining_dims(moved)
        dims.insert(self.get_axis_from_description(new_axis), moved)
        return self.copy_transpose(dims)

    def copy_swap_axes(self, axis1: int, axis2: int) -> Tensor:
        """The same tensor with two dims in each other's positions."""
        first = self.get_dim_tag(axis1)
        second = self.get_dim_tag(axis2)
        return self.copy_transpose([{first: second, second: first}.get(dim, dim) for dim in self.dim_tags])

    def copy_with_feature_last(self) -> Tensor:
        """The same tensor with its feature dim last."""
        return self.copy_move_axis(self.get_axis_from_description("F"), -1)

    def copy_as_batch_major(self) -> Tensor:
        """The same tensor with its batch dim first."""
        return self.copy_move_axis(self.get_axis_from_description("B"), 0)

    def copy_as_time_major(self) -> Tensor:
        """The same tensor with its time dim first."""
        return self.copy_move_axis(self.get_axis_from_description("T"), 0)

    def copy_template_new_dim_tags(self, new_dim_tags: Sequence[Dim], name: str | None = None) -> Tensor:
        """A template with other dims."""
        renamed = dict(zip(self.dims, new_dim_tags, strict=False))
        return rf.Tensor(name, new_dim_tags, self.dtype).labelled_like(self, renamed)

    def copy_template_replace_dim_tag(self, axis: int, new_dim_tag: Dim, name: str | None = None) -> Tensor:
        """A template with another dim at one position."""
        old = self.get_dim_tag(axis)
        return self.copy_template_new_dim_tags([new_dim_tag if dim == old else dim for dim in self.dim_tags], name)

    def copy_template_excluding_axis(self, exclude_axis: int, name: str | None = None) -> Tensor:
        """A template without the dim at one position."""
        dims = self.remaining_dims(self.get_dim_tag(exclude_axis))
        return rf.Tensor(name, dims, self.dtype).labelled_like(self)

    def mark_as_loss(
        self,
        name: str,
        *,
        dims: Sequence[Dim] | None = None,
        scale: Operand = 1.0,
        as_error: bool = False,
        use_normalized_loss: bool = False,
        use_flatten_frames: bool = True,
        custom_inv_norm_factor: Tensor | None = None,
    ) -> None:
        """`RunCtx.mark_as_loss` of this tensor."""
        rf.get_run_ctx().mark_as_loss(
            self,
            name,
            dims=dims,
            scale=scale,
            as_error=as_error,
            use_normalized_loss=use_normalized_loss,
            use_flatten_frames=use_flatten_frames,
            custom_inv_norm_factor=custom_inv_norm_factor,
        )

    def mark_as_output(self, name: str, *, shape: Sequence[Dim] | None = None) -> None:
        """`RunCtx.mark_as_output` of this tensor."""
        rf.get_run_ctx().mark_as_output(self, name, dims=shape)

    def mark_as_default_output(self, *, shape: Sequence[Dim] | None = None) -> None:
        """`mark_as_output` under the name "output"."""
        self.mark_as_output("output", shape=shape)

    placeholder = refused("Tensor.placeholder", "compute on the tensor itself")
    reset = refused("Tensor.reset", "copy_template() gives a tensor without the value")
    get_sequence_lengths = refused("Tensor.get_sequence_lengths", "a dim's get_size_tensor() gives its lengths")
    get_sequence_mask = refused("Tensor.get_sequence_mask", "a dim's get_mask() gives its mask")
    get_sequence_mask_broadcast = refused("Tensor.get_sequence_mask_broadcast", "a dim's get_mask() gives its mask")
