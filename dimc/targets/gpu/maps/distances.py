"""Lets attention read a bias that depends on the positions only through their distance, from one entry for each."""

from dataclasses import replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value, postorder
from dimc.ir.kernels import Computes
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View, extent
from dimc.targets.gpu.maps.chains import Chains
from dimc.targets.gpu.maps.kernel import THREADS, MapKernel
from dimc.targets.gpu.operands import stored_view
from dimc.targets.gpu.tiled.elements import At, Known
from dimc.targets.iree.lowering.functions import Lowering


def bias_view(computes: Computes, low: Lowering, bias: Value, queries: DimExpr, keys: DimExpr) -> View:
    """View a table of distances as a bias by query and key.

    A step along the keys is one forward in the table of distances, and a step along the queries one back.
    """
    inlined = Chains.of(low, computes).behind(low, bias, bias)
    if not {queries, keys} <= set(bias.dims) or not _is_by_distance(bias, inlined, queries, keys):
        return stored_view(low, bias)
    key = low[bias].ssa, (queries, keys)  # Layers may share their bias.
    if key not in low.copies:
        low.copies[key] = _DistanceKernel(low, inlined, queries, keys).table(bias)
    table = low.copies[key]
    return replace(View.whole(table).replaced(table.dims[-1], {keys: 1, queries: -1}), offsets=(extent([queries]),))


def _is_by_distance(bias: Value, inlined: set[Value], queries: DimExpr, keys: DimExpr) -> bool:
    def read(value: Value) -> list[Value]:
        is_open = value in inlined and not _sign(value, queries, keys)
        return [each for each in value.operands if is_open and {queries, keys} & set(each.dims)]

    def is_plain(value: Value) -> bool:
        is_parallel = isinstance(value.op, ops.Broadcast) or not {queries, keys} & value.worked_along()
        return value in inlined and is_parallel

    return all(_sign(each, queries, keys) or is_plain(each) for each in postorder(bias, read))


def _sign(value: Value, queries: DimExpr, keys: DimExpr) -> int:
    """1 if the value is the key's position less the query's, -1 for the opposite, and else 0."""
    if value.op != ops.Binary("sub"):
        return 0
    left, right = (_counted(each) for each in value.operands)
    return {(keys, queries): 1, (queries, keys): -1}.get((left, right), 0) if left and right else 0


def _counted(value: Value) -> DimExpr | None:
    """The dim whose positions the value is."""
    origin = value
    while isinstance(origin.op, ops.Rename):
        origin = origin.operands[0]
    return value.dims[0] if isinstance(origin.op, ops.Iota) else None


class _DistanceKernel(MapKernel):
    """The kernel that computes a bias for each distance.

    The first of its `distances` is minus the number of queries.
    """

    def __init__(self, low: Lowering, inlined: set[Value], queries: DimExpr, keys: DimExpr) -> None:
        super().__init__(low, "distances", THREADS, inlined)
        self._pair = queries, keys
        self.distances = low.code.new_dim(low.code.extent(queries) + low.code.extent(keys))

    def table(self, bias: Value) -> SsaTensor:
        return self.launch(bias, [*bias.type.without(self._pair), self.distances])

    def element(self, value: Value, at: At, known: Known) -> Ssa:
        if not (sign := _sign(value, *self._pair)):
            return super().element(value, {**at, **dict.fromkeys(self._pair, at[self.distances])}, known)
        return ((at[self.distances] - self.extent(self._pair[0])) * sign).to_int32()
