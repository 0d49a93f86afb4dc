"""Describes a traced function to the runtime."""

from collections.abc import Mapping

from dimc.frontend.export import Export, Spec, ragged_dims
from dimc.frontend.tensor import Tensor
from dimc.ir.dims import Dim
from dimc.runtime.manifest import DimInfo, Signature, TensorInfo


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
