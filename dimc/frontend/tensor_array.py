"""Tensors that grow by a timestep at a time."""

from __future__ import annotations

import copy

from dimc.errors import DimcError
from dimc.frontend.core.creation import convert_to_tensor, zeros
from dimc.frontend.core.dims import Dim, as_dim, over, shared_dim
from dimc.frontend.core.index_arithmetic import dim_with, in_place_of, positions, read
from dimc.frontend.core.padding_values import KnownPadding, set_padding
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.shape import expand_dims, replace_dim
from dimc.ir import ops
from dimc.ir.dims import unique

__all__ = ["TensorArray"]


def cum_concat_step(
    source: Tensor, *, prev_accum: Tensor, axis: Dim, out_spatial_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """Append the timestep `source` to each row of `prev_accum` along `axis`, which becomes `axis + 1`.

    In a loop that carries the result, a step writes the new timestep in place and does not copy the others.
    """
    timestep = convert_to_tensor(source, dtype=as_tensor(prev_accum).dtype)
    others = unique([*prev_accum.remaining_dims(as_dim(axis, "axis")), *timestep.dims, *over(axis)])
    earlier, timestep = (
        expand_dims(each, [dim for dim in others if dim not in each.dims]) for each in (prev_accum, timestep)
    )
    longer = apply(ops.Append(axis, axis + 1), earlier, timestep, axis.get_size_tensor())
    longer = longer.labelled_like(earlier)
    longer.sparse_dim = earlier.sparse_dim or timestep.sparse_dim
    longer.feature_dim = longer.feature_dim or timestep.feature_dim
    return replace_dim(longer, in_dim=axis + 1, out_dim=out_spatial_dim or axis + 1)


def empty_cache_dim() -> Dim:
    """A dim of length 0 that may grow. All layers get the same one, so a loop carries one length for all of them."""
    return shared_dim("history", convert_to_tensor(0), "history")


class TensorArray:
    """A list of tensors that a loop can carry. It grows as needed, so `capacity` has no effect."""

    def __init__(self, tensor_template: Tensor, *, capacity: int | None = None) -> None:
        self.tensor_template = as_tensor(tensor_template).copy_template()
        self.capacity = capacity
        self._dim = Dim(0, name="frames")
        self._timesteps = zeros([self._dim, *tensor_template.dims], dtype=tensor_template.dtype).labelled_like(
            tensor_template
        )

    @classmethod
    def unstack(cls, tensor: Tensor, *, axis: Dim) -> TensorArray:
        """An array of the timesteps of `tensor` along `axis`."""
        array = cls(Tensor(None, as_tensor(tensor).remaining_dims(axis), tensor.dtype).labelled_like(tensor))
        array._dim = axis
        array._timesteps = tensor
        return array

    def push_back(self, tensor: Operand) -> TensorArray:
        """Return a new array with `tensor` appended. This one stays as it is."""
        if isinstance(tensor, Tensor):
            self.tensor_template.type.require(tensor.dims, "a tensor that joins this array")
            if tensor.dtype != self.tensor_template.dtype:
                raise DimcError(f"this array holds {self.tensor_template.type}, and cannot take {tensor.type}")
        longer = copy.copy(self)
        timestep = convert_to_tensor(tensor, dtype=self._timesteps.dtype)
        longer._timesteps, longer._dim = cum_concat_step(timestep, prev_accum=self._timesteps, axis=self._dim)
        return longer

    def __getitem__(self, index: int | Tensor) -> Tensor:
        return gather(self._timesteps, indices=index, axis=self._dim)

    def __iter__(self) -> None:
        raise DimcError("Python cannot loop over a TensorArray; stack it, or index it")

    def stack(self, *, axis: Dim) -> Tensor:
        """The tensors along `axis`. An unbound dim gets their number; a ragged one takes as many as each row has.

        The others lie in the row's padding, where `gather` and an unmasked `reverse_sequence` can read them.
        """
        stacked = cut_to_rows(self, axis)
        if axis.over and not self._dim.over:
            set_padding(stacked, axis, KnownPadding(self._timesteps, self._dim))
        return stacked


def cut_to_rows(array: TensorArray, axis: Dim) -> Tensor:
    """Stack an array as `TensorArray.stack` does, but forget the timesteps beyond each row's end."""
    if not current_trace().is_bound(as_dim(axis, "axis")) or not axis.over:
        dim_with(array._dim, axis)
    timesteps = read(array._timesteps, {array._dim: positions(axis)}, outside=0)
    return in_place_of(array._timesteps, timesteps, {array._dim: [axis]})
