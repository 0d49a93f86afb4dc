"""Splits a program over a mesh, by the names of its dims. All ranks run the one program that results."""

from collections.abc import Mapping
from dataclasses import dataclass

from dimc.format.mesh import DimSharding, DimShardings
from dimc.ir.dims import DimExpr
from dimc.ir.program import Program
from dimc.passes.shard.layout import Layout, parse_mesh
from dimc.passes.shard.propagation import ShardingPropagation
from dimc.passes.shard.spmd import Spmd

__all__ = ["Layout", "Sharded", "parse_mesh", "shard"]


@dataclass(frozen=True)
class Sharded:
    """The result of the shard pass.

    The program's parameters are a rank's shards, and `dim_shardings` says how to take them from the whole.
    """

    program: Program
    dim_shardings: Mapping[str, DimShardings]


def shard(program: Program, layout: Layout) -> Sharded:
    layout.check(program)
    shardings = ShardingPropagation(program, layout)
    written = program.written_parameters()
    static_dims: dict[tuple[DimExpr, DimSharding], DimExpr] = {}
    dim_shardings = {name: [*map(shardings.parameters[name].get, op.dims)] for name, op in program.parameters().items()}
    return Sharded(
        program.map(lambda body: Spmd(body, layout.mesh, shardings, static_dims, written).run()), dim_shardings
    )
