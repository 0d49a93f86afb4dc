"""Splits a program over a mesh, by the names of its dims. All ranks run the one program that results."""

from collections.abc import Mapping
from dataclasses import dataclass

from dimc.ir.dims import Dim
from dimc.ir.program import Program
from dimc.passes.shard.layout import Layout, parse_mesh
from dimc.passes.shard.placements import Placements
from dimc.passes.shard.spmd import Spmd
from dimc.runtime.mesh import Cut, Cuts

__all__ = ["Layout", "Sharded", "parse_mesh", "shard"]


@dataclass(frozen=True)
class Sharded:
    """The program's parameters are a rank's shards, and `cuts` says how to take them from the whole."""

    program: Program
    cuts: Mapping[str, Cuts]


def shard(program: Program, layout: Layout) -> Sharded:
    layout.check(program)
    placements, written = Placements(program, layout), program.written_parameters()
    static_dims: dict[tuple[Dim, Cut], Dim] = {}
    cuts = {name: [*map(placements.parameters[name].get, op.dims)] for name, op in program.parameters().items()}
    return Sharded(program.map(lambda body: Spmd(body, layout.mesh, placements, static_dims, written).run()), cuts)
