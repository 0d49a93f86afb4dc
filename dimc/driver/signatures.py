"""Traces a model's functions, and describes them to the runtime."""

from collections.abc import Mapping
from dataclasses import replace

from dimc.driver.source import Source
from dimc.format.manifest import DimInfo, Signature, TensorInfo
from dimc.frontend.caches import describe as describe_cache
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.core.trace import Trace
from dimc.frontend.exports.boundary import Traced, trace_function
from dimc.frontend.exports.declaration import Export, Spec, parameter_names, ragged_dims
from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.program import Program
from dimc.ir.rows import keeps_rows_apart


def trace_program(source: Source, precision: str = "float32") -> tuple[Program, list[Signature]]:
    names = parameter_names(source.exports)
    traced = {export: trace_function(export, Trace(names, precision=precision)) for export in source.exports}
    program = Program({export.name: function.body for export, function in traced.items()})
    return program, [signature_of(export, function.outputs, function) for export, function in traced.items()]


def signature_of(export: Export, outputs: Mapping[str, Tensor], traced: Traced | None = None) -> Signature:
    """Build the export's signature. Without `traced`, it is marked as one that mixes its rows."""
    positions: dict[DimExpr, int] = {}
    table: list[DimInfo] = []

    def position(dim: DimExpr) -> int:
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

    inputs = describe(export.specs)
    outputs_and_lengths = describe(outputs)
    dense = unique(dim for spec in export.specs.values() for dim in spec.dims if dim.is_dynamic() and not dim.over)
    candidates = (dim for dim in dense if _is_in_rows(export, dim))
    apart = (dim for dim in candidates if traced and keeps_rows_apart(traced.body, dim, traced.upper_bounds))
    rows = next(map(position, apart), None)
    writes = any(isinstance(value.op, ops.Store) for value in (traced.body.values if traced else ()))
    caches = [*map(describe_cache, export.caches)]
    signature = Signature(export.name, table, *inputs, *outputs_and_lengths, rows, writes, caches)
    return replace(signature, greedy=export.greedy, decoder_start=export.decoder_start)


def _is_in_rows(export: Export, batch: DimExpr) -> bool:
    """Return whether the inputs can be split into rows along `batch`.

    An input that holds `time` but not `batch` belongs to a whole call.
    """
    specs = export.specs.values()
    is_indexed = any(spec.sparse_dim and batch.root in spec.sparse_dim.roots for spec in specs)
    return not is_indexed and all(batch in spec.dims for spec in specs for dim in spec.dims if batch in dim.over)
