"""The kernels for top-k: they find the first few ranks of a row in sorted order, in time that is linear in the row.

They build a tournament tree, where a node has the first key among its children. The first k nodes of a level are all
children of the first k of the level above. So from the top down, only those children are ranked, each by counting the
others that precede it. Ties go to the earlier node, which keeps the order stable.

The keys of a level are [row, node], and its first nodes [row, rank]. Each level takes two launches:

    for each level, from the bottom up, with a thread for each node: keep the first key of its children
    for each level, from the top down, with a thread for each candidate:
        for each other candidate: count it if it precedes this one
        store the node at that rank
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.sort_keys import KEY_DTYPES, ordered_bits
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.radix_sort import radix_sort
from dimc.targets.gpu.tiled.workgroup import Pointwise
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules import RULES

_CHILDREN = 8  # They fill a sector of memory.
_MOST_RANKS = 128  # Counting is quadratic in them.


@dataclass(frozen=True)
class _TreeLevel:
    """One level of the tournament tree. `keys` has an axis for the `rows`, and one for the `nodes`."""

    keys: Strided
    rows: Sequence[DimExpr]
    nodes: DimExpr
    descending: bool = False

    def key(self, kernel: Pointwise, node: Ssa) -> Ssa:
        """Load a node's key. Past the end, it is that of the last node."""
        last = kernel.size(kernel.low.code.extent(self.nodes)) - 1
        return ordered_bits(kernel.load(self.keys, kernel.at[0], node.min(last)), self.descending)

    def parents(self, low: Lowering) -> "_TreeLevel":
        nodes = low.code.new_dim(ceildiv(low.code.extent(self.nodes), _CHILDREN))
        out = Strided.output(low.code, [*self.rows, nodes], "int32", self.rows, [nodes])
        kernel = Pointwise(low, "tournament", self.rows, [nodes])
        first = reduce(Ssa.min, (self.key(kernel, child) for child in _children(kernel.at[1])))
        with kernel.when(kernel.is_real):
            kernel.store(out, first, *kernel.at)
        return _TreeLevel(replace(out, tensor=kernel.launch(out)[0]), self.rows, nodes)

    def ranked(self, low: Lowering, ranks: DimExpr, parents: Strided | None) -> Strided:
        """Return this level's first nodes in order: among the children of `parents`, or without those among all.

        A rank for which there is no node holds its own number.
        """
        code = low.code
        parent_count = code.extent(ranks) if parents else ceildiv(code.extent(self.nodes), _CHILDREN)
        candidates = code.new_dim(code.index(parent_count * _CHILDREN).max(code.extent(ranks)))
        out = Strided.output(code, [*self.rows, ranks], "int32", self.rows, [ranks])
        kernel = Pointwise(low, "rank", self.rows, [candidates])
        row, candidate = kernel.at
        count, wanted = (kernel.size(code.extent(dim)) for dim in (self.nodes, ranks))

        def parent(place: Ssa) -> Ssa:
            return kernel.load(parents, row, place).to_index() if parents else place

        node = parent(candidate // _CHILDREN) * _CHILDREN + candidate % _CHILDREN
        key = self.key(kernel, node)

        def count_children(place: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            (rank,) = so_far
            for child in _children(parent(place)):
                other = self.key(kernel, child)
                precedes = child.compare("lt", node).select(other.compare("le", key), other.compare("lt", key))
                rank = (precedes & child.compare("lt", count)).select(rank + 1, rank)
            return [rank]

        with kernel.when(kernel.is_real & node.compare("lt", count)):
            (rank,) = kernel.fori_loop(0, kernel.size(parent_count), 1, [kernel.index(0)], count_children)
            with kernel.when(rank.compare("lt", wanted)):
                kernel.store(out, node.to_int32(), row, rank)
        with kernel.when(kernel.is_real & candidate.compare("ge", count) & candidate.compare("lt", wanted)):
            kernel.store(out, candidate.to_int32(), row, candidate)
        return replace(out, tensor=kernel.launch(out)[0])


def _children(parent: Ssa) -> list[Ssa]:
    return [parent * _CHILDREN + number for number in range(_CHILDREN)]


def lower_sort(low: Lowering, op: ops.Sort, value: Value) -> SsaTensor | None:
    """Lower a sort: with a tournament tree if few ranks are wanted, and else with a radix sort."""
    (keys,) = value.operands
    most_ranks = most_terms([op.ranks])
    if keys.dtype not in (*KEY_DTYPES, *HALVES):
        return RULES[ops.Sort](low, op, value)
    if most_ranks > _MOST_RANKS:
        return radix_sort(low, op, value)
    rows = value.dims[:-1]
    levels = [_TreeLevel(Strided.of(low, keys, rows, [op.dim]), rows, op.dim, op.descending)]
    length = most_terms([op.dim])
    nodes = length
    while nodes > most_ranks * _CHILDREN and nodes**2 > length:  # All nodes of the top level are compared in pairs.
        levels.append(levels[-1].parents(low))
        nodes = -(-nodes // _CHILDREN)
    ranked = levels.pop().ranked(low, op.ranks, None)
    for level in reversed(levels):
        ranked = level.ranked(low, op.ranks, ranked)
    return ranked.tensor
