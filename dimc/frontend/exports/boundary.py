"""Traces one export into a function, with its entry and its exit.

Arguments arrive in buffers of any extent. The entry checks the lengths and sparse indices, binds the ragged dims and
cuts each buffer to its longest row. The exit zeroes the padding, adds the lengths and stores the parameters. All of
this is ordinary ops, so it is part of the artifact.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dimc.errors import DimcError, blame_user_code
from dimc.format.dtypes import Array
from dimc.frontend.caches import StreamRows
from dimc.frontend.core.arithmetic import compare_bc
from dimc.frontend.core.complex_numbers import real_as_complex
from dimc.frontend.core.creation import convert_to_tensor, copy, range_over_dim
from dimc.frontend.core.dims import Dim, bind, over
from dimc.frontend.core.effects import assert_
from dimc.frontend.core.ragged import zero_padding
from dimc.frontend.core.run_context import RunCtx
from dimc.frontend.core.tensor import Tensor, apply, as_tensor, stored_dims
from dimc.frontend.core.trace import Trace
from dimc.frontend.exports.declaration import PAIR, Export, ragged_dims
from dimc.ir import ops
from dimc.ir.dims import Origin, with_origin
from dimc.ir.graph import Block
from dimc.ir.types import TensorType


@dataclass(frozen=True)
class Traced:
    """The result of tracing an export. `upper_bounds` are the dims on whose exact size no result depends."""

    body: Block
    outputs: Mapping[str, Tensor]
    upper_bounds: Collection[Dim]


def trace_function(export: Export, trace: Trace, arguments: Sequence[Array] = ()) -> Traced:
    """Run the export under `trace`. If that evaluates, it needs the `arguments`: the inputs, then the lengths."""
    with trace.activate(), blame_user_code(str(export.location) if export.location else None):
        trace.run_ctx = RunCtx(stage="train_step" if export.train else "forward_step", train_flag=export.train)
        trace.location = export.location
        trace.fixed_location = export.location
        inputs = _enter(export, trace, iter(arguments))
        trace.fixed_location = None
        returned = export.function(**inputs)
        trace.fixed_location = export.location
        outputs = _outputs(trace.run_ctx.outputs or None if returned is None else returned)
        lengths = [dim.get_size_tensor() for dim in ragged_dims([output.dims for output in outputs.values()])]
        of_caches = trace.streams.results() if isinstance(trace.streams, StreamRows) else []
        padded = [zero_padding(tensor, tensor.dims) for tensor in (*outputs.values(), *of_caches, *lengths)]
        results = [trace.broadcast(tensor.value_in(trace), stored_dims(tensor)) for tensor in padded]
        for parameter, value in trace.assigned.items():
            trace.emit(ops.Store(trace.parameter_names[parameter], parameter.dims), value)
    return Traced(trace.finish(results), outputs, trace.upper_bounds)


@dataclass(frozen=True)
class _PaddedArgument:
    """An argument, which holds a dense dim of its own in place of each ragged dim."""

    name: str
    tensor: Tensor
    extents: Mapping[Dim, Dim]

    def cut(self) -> Tensor:
        tensor = self.tensor
        for dim, extent in self.extents.items():
            tensor = apply(ops.Slice(extent, dim), tensor)
        return copy(tensor)


def _enter(export: Export, trace: Trace, arrays: Iterator[Array]) -> dict[str, Tensor]:
    """Declare the function's arguments, check their lengths and indices, and return the inputs as ragged tensors."""

    def argument(name: str, dims: Sequence[Dim], dtype: str) -> _PaddedArgument:
        extents = {
            dim: with_origin(Dim(name=f"{name}_{dim.name}"), Origin("width", dim.name)) for dim in dims if dim.over
        }
        value = trace.argument(TensorType(tuple(extents.get(dim, dim) for dim in dims), dtype))
        if trace.evaluator:
            trace.arrays[value] = trace.evaluator.argument(next(arrays), value.dims)
        return _PaddedArgument(name, Tensor.holding(value, trace), extents)

    buffers = {name: argument(name, spec.dims, spec.dtype) for name, spec in export.specs.items()}
    if export.caches:
        batch = next(iter(export.specs.values())).dims[0]
        trace.streams = StreamRows(batch, export.caches, lambda *described: argument(*described).tensor)
    length_buffers = {dim: argument(dim.name, over(dim), "int32") for dim in export.ragged_dims}
    for dim, length_buffer in length_buffers.items():
        lengths = zero_padding(length_buffer.cut(), over(dim))
        for buffer in (*buffers.values(), *length_buffers.values()):
            if dim in buffer.extents:
                fits = (lengths >= 0) & (lengths <= buffer.extents[dim].get_size_tensor())
                assert_(fits, f"a length of {dim} is negative or exceeds the width of {buffer.name}")
        bind(dim, lengths)
    for dim in dict.fromkeys(dim for spec in export.specs.values() for dim in spec.dims if not dim.over):
        if dim.max is not None:
            assert_(dim.get_size_tensor() <= dim.max, f"the size of {dim} exceeds its max of {dim.max}")

    inputs = {name: buffer.cut() for name, buffer in buffers.items()}
    for name, spec in export.specs.items():
        if spec.sparse_dim:
            _check_indices(buffers[name], spec.sparse_dim)
        if PAIR in spec.dims:
            inputs[name] = real_as_complex(inputs[name], pair_dim=PAIR)
        inputs[name].sparse_dim = spec.sparse_dim
        inputs[name].feature_dim = spec.feature_dim
    return inputs


def _check_indices(buffer: _PaddedArgument, sparse_dim: Dim) -> None:
    # Uncut, this check need not wait for the longest length: the host then hears from the device once, not twice.
    dense = buffer.tensor.dims_set
    can_stay_uncut = not sparse_dim.over and all(dense.issuperset(dim.over) for dim in buffer.extents)
    indices = buffer.tensor if can_stay_uncut else buffer.cut()
    is_fine = (indices >= 0) & compare_bc(indices, "<", sparse_dim.get_size_tensor())
    if can_stay_uncut:
        for dim, extent in buffer.extents.items():
            is_fine |= compare_bc(range_over_dim(extent), ">=", dim.get_size_tensor())
    assert_(is_fine, f"{buffer.name} holds an index outside {sparse_dim}")


def _outputs(returned: object) -> dict[str, Tensor]:
    if isinstance(returned, Tensor):
        return {"output": returned}
    if not isinstance(returned, Mapping) or not all(isinstance(name, str) for name in returned):
        raise DimcError(f"an export returns a tensor or a dict of tensors by name, not {type(returned).__name__}")
    return {
        name: convert_to_tensor(value) if isinstance(value, int | float) else as_tensor(value)
        for name, value in returned.items()
    }
