"""Traces a model's functions, and describes them to the runtime."""

from collections.abc import Mapping

from dimc.driver.source import Source
from dimc.driver.weights import parameter_names
from dimc.frontend.export import Export, Spec, ragged_dims
from dimc.frontend.function import trace_function
from dimc.frontend.tensor import Tensor
from dimc.frontend.trace import Trace
from dimc.ir.dims import Dim
from dimc.ir.program import Program
from dimc.runtime.manifest import DimInfo, Signature, TensorInfo


def trace_program(source: Source) -> tuple[Program, list[Signature]]:
    names = parameter_names(source)
    traced = {export: trace_function(export, Trace(names)) for export in source.exports}
    program = Program.of({export.name: function.body for export, function in traced.items()})
    return program, [signature_of(export, function.outputs) for export, function in traced.items()]


def signature_of(export: Export, outputs: Mapping[str, Tensor]) -> Signature:
    positions: dict[Dim, int] = {}
    table: list[DimInfo] = []

    def position(dim: Dim) -> int:
        if dim not in positions:
            info = DimInfo(dim.name, dim.dimension, [*map(position, dim.over)], dim.max)
            positions[dim] = len(table)
            table.append(info)
        return positions[dim]

    def describe(tensors: Mapping[str, Spec] | Mapping[str, Tensor]) -> tuple[list[TensorInfo], list[int]]:
        infos = [
            TensorInfo(
                name, each.dtype, [*map(position, each.dims)], position(each.sparse_dim) if each.sparse_dim else None
            )
            for name, each in tensors.items()
        ]
        return infos, [*map(position, ragged_dims([each.dims for each in tensors.values()]))]

    return Signature(export.name, table, *describe(export.specs), *describe(outputs))
