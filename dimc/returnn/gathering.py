"""`gather` as a config gets it. RETURNN's reads a row's padding, where dimc's own clamps the index."""

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import as_index
from dimc.frontend.core.padding_values import KnownPadding, known_padding, set_padding
from dimc.frontend.core.tensor import as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.indexing import indexed_dim
from dimc.ir.graph import postorder


def pad_with_zeros(data: rf.Tensor) -> None:
    """Record that an input's padding is zero, as it is in RETURNN's batches."""
    for dim in (each for each in data.dims if each.over):
        set_padding(data, dim, KnownPadding(rf.convert_to_tensor(0, dtype=data.dtype)))


def gather(
    source: rf.Tensor, *, indices: rf.Tensor | int, axis: rf.Dim | None = None, clip_to_valid: bool = False
) -> rf.Tensor:
    """`rf.gather`, in which any negative index counts from the end, and one that has no value fails the call."""
    if clip_to_valid:
        return rf.gather(source, indices=indices, axis=axis, clip_to_valid=True)
    axis = indexed_dim(axis, rf.convert_to_tensor(indices), "gather needs axis=")
    index = as_index(indices, "gather's indices")
    padding = known_padding(as_tensor(source), axis)
    timesteps = (padding and padding.timesteps) or axis
    # Labels and the choices of a beam are never negative, and must stay the tensors that other gathers have too.
    may_be_negative = (
        indices.sparse_dim != axis if isinstance(indices, rf.Tensor) else indices < 0 and timesteps != axis
    )
    if may_be_negative:
        indices = rf.where(index < 0, index + timesteps.get_size_tensor(), index)
    gathered = rf.gather(source, indices=indices, axis=axis)
    if axis.is_static():
        return gathered
    length = timesteps.get_size_tensor()
    # A loop over the longest row passes the end of the others, and leaves out what it reads there.
    is_stepping = current_trace().is_in_loop and not _may_have_lost_timesteps(source, axis)
    if padding or is_stepping or not axis.over:
        is_before_end = index < timesteps.get_dim_value_tensor()
        message = f"gather has an index outside the timesteps of {axis}"
    else:
        is_before_end = index < length
        message = f"gather reads the padding of {axis}, which has no value here; fill it, or pass clip_to_valid=True"
    rf.assert_(((index >= -length) & is_before_end) | (length == 0), message)
    return gathered


def _may_have_lost_timesteps(source: rf.Tensor, axis: rf.Dim) -> bool:
    """Whether the source may come from a stacked array, by way of a loop's state or of an op along the axis."""
    trace = current_trace()
    stacks = {value for (value, dim), (_, timesteps) in trace.paddings.items() if dim == axis and timesteps}
    if not stacks:
        return False
    value = source.value_in(trace)
    return not trace.is_invariant(value) or not stacks.isdisjoint(postorder(value, lambda each: each.operands))
