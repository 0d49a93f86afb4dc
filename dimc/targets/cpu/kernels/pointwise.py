"""Kernels that compute a chain of elementwise ops with a gather in it, so that none of its steps reaches memory.

The result is [row, feature]. A leaf is read in place, and has contiguous features or none. Workers share the rows:

    for each row: find its start in each leaf
        for each vector of features: compute the chain, and store it

The gather gives each token its row's mean in a norm over time, say, or the other half of its head in a rotary encoding.

The kernel for a reduction along packed rows combines the vectors of a block of tokens instead of storing each.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op, Value, postorder
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.summation import COMBINERS
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import compute
from dimc.targets.common.views import View, view_of
from dimc.targets.cpu.kernels.elementwise import is_in_float32
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.gather import GatheredViews
from dimc.targets.cpu.kernels.kernel import Kernel
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.kernels.gathered import Gathered
from dimc.targets.iree.kernels.reuse import spent_operand
from dimc.targets.iree.lowering.functions import Lowering, LoweringRule
from dimc.targets.iree.lowering.work import Amount
from dimc.targets.iree.rules import RULES
from dimc.targets.iree.rules.common import NAMES
from dimc.targets.iree.rules.segments import FIRST_BLOCK, RowCells, reduce_from

_FEWEST_FEATURES = 32
_MOST_LEAVES = 8
_FEWEST_ELEMENTS = 16384  # The least work that repays another worker, or another share.


@dataclass(frozen=True)
class _Chain:
    """The elementwise ops that end in `root`. Its last dim is `features`, and `rows` are the others."""

    root: Value
    rows: Sequence[DimExpr]
    features: DimExpr
    leaves: Mapping[Value, GatheredViews]

    @classmethod
    def behind(cls, low: Lowering, root: Value, dims: Sequence[DimExpr]) -> _Chain | None:
        """Collect the chain that ends in `root`, or return None if it does not suit the kernel."""
        if root.dtype != "float32" or not dims or (dims[-1].dimension or 0) < _FEWEST_FEATURES:
            return None
        *rows, features = dims
        values = postorder(root, lambda value: value.operands if _is_step(low, value, root) else ())
        read = [each for each in values if not _is_step(low, each, root) and not _is_number(each)]
        if len(read) > _MOST_LEAVES or any(each.dtype != "float32" for each in read):
            return None
        return cls(root, rows, features, {each: _leaf(low, each, features) for each in read})

    @property
    def gathers(self) -> Sequence[Value]:
        return [value for value, leaf in self.leaves.items() if leaf.axes]

    def in_row(self, kernel: Kernel, row: Ssa) -> Callable[[Ssa, Ssa | None], Ssa]:
        """Return a function that gives a vector of the root for a column and a mask."""
        starts = {value: leaf.reader(kernel, self.rows, row).start({})[0] for value, leaf in self.leaves.items()}

        def at(column: Ssa, mask: Ssa | None) -> Ssa:
            known = {}
            for value, start in starts.items():
                has_columns = self.leaves[value].source.strides.get(self.features, 0) == 1
                known[value] = (start + column).vector(mask) if has_columns else start.scalar()
            return compute(kernel, self.root, known, FUNCTIONS).spread(kernel.machine.vector)

        return at

    def each_vector(self, kernel: Kernel, body: Callable[[Ssa, Ssa | None], None]) -> None:
        lanes = kernel.machine.lanes
        whole = self.features.size // lanes * lanes
        with kernel.loop(0, whole, lanes) as column:
            body(column, None)
        if whole < self.features.size:
            body(kernel.index(whole), kernel.first_lanes(self.features.size - whole))


def _is_step(low: Lowering, value: Value, root: Value) -> bool:
    is_alike = set(value.dims) == set(root.dims) and low.body.home.get(value) is low.body.home.get(root)
    return isinstance(value.op, ops.Elementwise) and is_alike and is_in_float32(value)


def _is_number(value: Value) -> bool:
    return isinstance(value.op, ops.Constant) and not value.dims


def _leaf(low: Lowering, value: Value, features: DimExpr) -> GatheredViews:
    """View a leaf in place, unless its features do not lie together."""
    gathered = Gathered.of(low, value)
    is_plain = gathered and not gathered.has_gaps and features not in gathered.indexed
    for leaf in (is_plain and GatheredViews.of(low, value), GatheredViews(view_of(low, value))):
        if leaf and leaf.source.strides.get(features, 0) in (0, 1):
            return leaf
    others = [dim for dim in low[value].dims if dim != features]
    return GatheredViews(View.whole(low.code.arrange(low[value], [*others, features])))


def map_rule(machine: Machine, plainly: LoweringRule) -> LoweringRule:
    """The rule of an elementwise op. It takes the end of a chain with a gather, and leaves all else to `plainly`."""

    def lower(low: Lowering, op: Op, value: Value) -> SsaTensor | None:
        result = plainly(low, op, value)
        is_inside = all(_is_step(low, each, value) for each in low.body.users.get(value, ()))
        if not result or (is_inside and value not in low.body.returned) or not _is_step(low, value, value):
            return result
        chain = _Chain.behind(low, value, result.dims)
        return _map(Kernel(low, machine, "map"), chain) if chain and chain.gathers else result

    return lower


def _map(kernel: Kernel, chain: _Chain) -> SsaTensor:
    low = kernel.low
    dims = [*chain.rows, chain.features]
    in_step = [each for each in chain.leaves if each not in chain.gathers]
    spent = spent_operand(low, chain.root, in_step, chain.gathers, dims)
    out = kernel.overwriting(spent) if spent else kernel.output(dims)
    fewest = -(-_FEWEST_ELEMENTS // chain.features.size)
    share = share_of(kernel, low.code.index(product(map(low.code.extent, chain.rows))), fewest, fewest)
    with kernel.loop(share.start, share.stop) as row:
        at = chain.in_row(kernel, row)
        place = out + row * chain.features.size
        chain.each_vector(kernel, lambda column, mask: (place + column).set_vector(at(column, mask), mask))
    return kernel.dispatch([share.workgroups], Amount(1, dims))


def lower_segments(machine: Machine, low: Lowering, op: ops.SegmentReduce, value: Value) -> SsaTensor | None:
    """Lower a reduction along packed rows, with a kernel for its first level, which reads all tokens."""
    host = low.code
    source, starts, counts = value.operands
    chain = _Chain.behind(low, source, low[source].dims)
    if not chain or chain.rows != [op.tokens]:
        return RULES[ops.SegmentReduce](low, op, value)
    row_count = host.index(host.extent(starts.dims[0]))
    cells = host.new_dim(host.index(host.size(op.tokens)) // FIRST_BLOCK + row_count)

    kernel = Kernel(low, machine, "segments")
    out = kernel.output([cells, chain.features])
    starts_at, counts_at = (kernel.input(low[each]) for each in (starts, counts))
    rows = RowCells(
        kernel.size(row_count), lambda row: (starts_at + row).scalar(), lambda row: (counts_at + row).scalar()
    )
    combine = COMBINERS[NAMES[op.kind]]
    identity = kernel.splat(op.reduction.identity("float32"))
    fewest = -(-_FEWEST_ELEMENTS // (chain.features.size * FIRST_BLOCK))
    share = share_of(kernel, host.index(host.extent(cells)), fewest, fewest)
    with kernel.loop(share.start, share.stop) as cell:
        totals = out + cell * chain.features.size
        chain.each_vector(kernel, lambda column, mask: (totals + column).set_vector(identity, mask))
        first, end = rows.block_behind(cell, FIRST_BLOCK)
        with kernel.loop(first, end.min(kernel.size(host.size(op.tokens)))) as token:
            at = chain.in_row(kernel, token)

            def add(column: Ssa, mask: Ssa | None) -> None:
                (totals + column).set_vector(combine((totals + column).vector(mask), at(column, mask)), mask)

            chain.each_vector(kernel, add)
    return reduce_from(low, value, kernel.dispatch([share.workgroups], Amount(1, source.dims)), cells)
