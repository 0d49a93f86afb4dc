"""The ranks of a mesh are StableHLO's replicas, and its collectives move the data between them."""

import math
from collections.abc import Sequence
from functools import partial, reduce

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.reduction import REDUCTIONS
from dimc.targets.xla.builder import HloTensor
from dimc.targets.xla.lowering import HloLowering, rule


class _ReplicaGroup:
    """The ranks that differ only along some axes of the mesh. `peers` is a dim that counts them."""

    def __init__(self, low: HloLowering, axes: Sequence[int]) -> None:
        assert low.mesh
        self._code = low.code
        groups = sorted({tuple(low.mesh.group(rank, axes)) for rank in range(low.mesh.ranks)})
        self.peers = DimExpr(len(groups[0]))
        self._groups = f"dense<{[*map(list, groups)]}> : tensor<{len(groups)}x{self.peers.size}xi64>"

    def all_gather(self, tensor: HloTensor) -> HloTensor:
        code = self._code
        own = code.arrange(tensor, [DimExpr(1), *tensor.dims])
        result = code.fresh([self.peers, *tensor.dims], tensor.dtype)
        return code.emit("all_gather", [own], result, all_gather_dim=0, replica_groups=self._groups)

    def all_reduce(self, kind: str, tensor: HloTensor) -> HloTensor:
        code = self._code
        combiner = code.combiner(kind, tensor.dtype)
        return code.emit("all_reduce", [tensor], code.like(tensor), combiner, replica_groups=self._groups)

    def reduce_scatter(self, kind: str, tensor: HloTensor) -> HloTensor:
        code = self._code
        dims = tensor.without([self.peers])
        parts = code.arrange(tensor, [self.peers, *dims])
        own = code.fresh([DimExpr(1), *dims], tensor.dtype)
        combiner = code.combiner(kind, tensor.dtype)
        code.emit("reduce_scatter", [parts], own, combiner, scatter_dimension=0, replica_groups=self._groups)
        return code.reshape(own, dims)


@rule
def _mesh_index(low: HloLowering, op: ops.MeshIndex, value: Value) -> HloTensor:
    assert low.mesh
    code = low.code
    rank = code.convert(code.emit("replica_id", [], code.fresh([], "uint32")), "int32")
    return code.map("rem", code.map("div", rank, math.prod(low.mesh.sizes[op.axis + 1 :])), low.mesh.sizes[op.axis])


@rule
def _collective(low: HloLowering, op: ops.Collective, value: Value) -> HloTensor:
    """Lower a collective to StableHLO's own."""
    code = low.code
    group = _ReplicaGroup(low, op.axes)
    source, *starts = low.operands(value)
    if not op.old:
        return group.all_reduce(op.kind, source)
    held = starts[: len(op.old)]
    wanted = starts[len(op.old) :]
    sizes = [*map(low.true_size, op.old)]
    is_reduction = op.kind in REDUCTIONS
    # A reduction finds what each peer wants of this rank's box. Any other kind finds what each has for this rank.
    if is_reduction:
        wanted = [*map(group.all_gather, wanted)]
    else:
        held = [*map(group.all_gather, held)]
        sizes = [*map(group.all_gather, sizes)]
    offsets = [code.map("sub", theirs, ours) for theirs, ours in zip(wanted, held, strict=True)]
    places = [code.map("add", code.iota(dim), offset) for dim, offset in zip(op.new, offsets, strict=True)]
    insides = [
        code.map("and", code.compare("ge", place, 0), code.compare("lt", place, size))
        for place, size in zip(places, sizes, strict=True)
    ]
    is_held = reduce(partial(code.map, "and"), insides)
    if is_reduction:
        parts = code.gather(source, dict(zip(op.old, places, strict=True)))
        identity = ops.Reduce(op.kind, ()).identity(value.dtype)
        return group.reduce_scatter(op.kind, code.select(is_held, parts, identity))
    owner = code.reduce("max", code.select(is_held, code.iota(group.peers), -1), [group.peers], -1)
    at = {dim: code.gather(place, {group.peers: owner}) for dim, place in zip(op.old, places, strict=True)}
    found = code.gather(group.all_gather(source), {group.peers: owner, **at})
    return code.select(code.compare("ge", owner, 0), found, 0)
