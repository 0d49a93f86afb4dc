"""Kernels for elementwise ops on packed tokens that also read a vector of each token's row, as a norm over time does.

They compute a whole chain of such ops from its leaves, so that neither its steps nor the repeated vectors reach memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op, Value, postorder
from dimc.targets.cpu.kernels.elementwise import Operand, is_in_float32
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.emit.code import Ssa
from dimc.targets.emit.summation import COMBINERS
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.kernels.gathered import Gathered
from dimc.targets.kernels.regions import compute
from dimc.targets.kernels.reuse import spent_operand
from dimc.targets.lowering.functions import Lowering, LoweringRule
from dimc.targets.lowering.work import Amount
from dimc.targets.rules import RULES
from dimc.targets.rules.common import NAMES
from dimc.targets.rules.segments import FIRST_BLOCK, RowSlots, reduce_from

_FEWEST_FEATURES = 32
_MOST_LEAVES = 8
_FEWEST_ELEMENTS = 16384  # For a worker, and for a share.


@dataclass(frozen=True)
class _LookupTable:
    vectors: Memory
    count: Ssa
    indices: Memory

    @classmethod
    def of(cls, kernel: Kernel, found: Gathered, features: Sequence[DimExpr]) -> _LookupTable:
        low = kernel.low
        vectors = kernel.input(low.code.arrange(low[found.source], [*found.axes, *features]))
        return cls(vectors, kernel.size(low.code.width(found.axes[0])), kernel.input(low[found.indices[0]]))

    def number(self, token: Ssa) -> Ssa:
        return (self.indices + token).scalar().max(0).to_index().min(self.count - 1)


@dataclass(frozen=True)
class _Chain:
    """The elementwise ops that end in `root`, over its one dynamic dim and its static `features`."""

    root: Value
    tokens: DimExpr
    features: Sequence[DimExpr]
    plain: Sequence[Value]
    looked_up: Mapping[Value, Gathered]  # The leaves that are a vector of a table for each token.

    @classmethod
    def behind(cls, low: Lowering, root: Value, order: Sequence[DimExpr]) -> _Chain | None:
        features = [dim for dim in order if dim.is_static()]
        tokens = root.type.without(features)
        if root.dtype != "float32" or len(tokens) != 1 or math.prod(dim.size for dim in features) < _FEWEST_FEATURES:
            return None
        values = postorder(root, lambda value: value.operands if _is_step(low, value, root) else ())
        leaves = [each for each in values if not _is_step(low, each, root) and not _is_number(each)]
        if len(leaves) > _MOST_LEAVES or any(each.dtype != "float32" for each in leaves):
            return None
        looked_up = {each: found for each in leaves if (found := _lookup(low, each, tokens[0], features))}
        return cls(root, tokens[0], features, [each for each in leaves if each not in looked_up], looked_up)

    @property
    def width(self) -> int:
        return math.prod(dim.size for dim in self.features)

    def reader(self, kernel: Kernel) -> Callable[[Ssa], Callable[[Ssa, Ssa | None], Ssa]]:
        """`reader(token)(column, mask)` is a vector of the root."""
        low = kernel.low
        plain = {each: Operand.of(kernel, low[each], [self.tokens], self.features) for each in self.plain}
        tables = {each: _LookupTable.of(kernel, found, self.features) for each, found in self.looked_up.items()}

        def of_token(token: Ssa) -> Callable[[Ssa, Ssa | None], Ssa]:
            starts = {each: table.vectors + table.number(token) * self.width for each, table in tables.items()}

            def at(column: Ssa, mask: Ssa | None) -> Ssa:
                known = {each: operand.load(token, column, mask) for each, operand in plain.items()}
                known |= {each: (start + column).vector(mask) for each, start in starts.items()}
                return compute(kernel, self.root, known, FUNCTIONS).spread(kernel.machine.vector)

            return at

        return of_token

    def each_vector(self, kernel: Kernel, body: Callable[[Ssa, Ssa | None], None]) -> None:
        lanes = kernel.machine.lanes
        whole = self.width // lanes * lanes
        with kernel.loop(0, whole, lanes) as column:
            body(column, None)
        if whole < self.width:
            body(kernel.index(whole), kernel.first_lanes(self.width - whole))


def _is_step(low: Lowering, value: Value, root: Value) -> bool:
    is_alike = set(value.dims) == set(root.dims) and low.body.home.get(value) is low.body.home.get(root)
    return isinstance(value.op, ops.Elementwise) and is_alike and is_in_float32(value)


def _is_number(value: Value) -> bool:
    return isinstance(value.op, ops.Constant) and not value.dims


def _lookup(low: Lowering, value: Value, tokens: DimExpr, features: Sequence[DimExpr]) -> Gathered | None:
    found = Gathered.of(low, value)
    if not found or found.has_gaps or [each.dims for each in found.indices] != [(tokens,)]:
        return None
    return found if found.kept == {dim: dim for dim in features} else None


def map_rule(machine: Machine, plainly: LoweringRule) -> LoweringRule:
    """The rule of an elementwise op. It takes the end of a chain with a lookup, and leaves all else to `plainly`."""

    def lower(low: Lowering, op: Op, value: Value) -> SsaTensor | None:
        result = plainly(low, op, value)
        is_inside = all(_is_step(low, each, value) for each in low.body.users.get(value, ()))
        if not result or (is_inside and value not in low.body.returned) or not _is_step(low, value, value):
            return result
        chain = _Chain.behind(low, value, result.dims)
        return _map(Kernel(low, machine, "map"), chain) if chain and chain.looked_up else result

    return lower


def _map(kernel: Kernel, chain: _Chain) -> SsaTensor:
    low = kernel.low
    dims = [chain.tokens, *chain.features]
    spent = spent_operand(low, chain.root, chain.plain, chain.looked_up, dims)
    out = kernel.overwriting(spent) if spent else kernel.output(dims)
    reader = chain.reader(kernel)
    fewest = -(-_FEWEST_ELEMENTS // chain.width)
    share = share_of(kernel, low.code.index(low.code.width(chain.tokens)), fewest, fewest)
    with kernel.loop(share.start, share.stop) as token:
        at = reader(token)
        place = out + token * chain.width
        chain.each_vector(kernel, lambda column, mask: (place + column).set_vector(at(column, mask), mask))
    return kernel.dispatch([share.workgroups], Amount(1, dims))


def lower_segments(machine: Machine, low: Lowering, op: ops.SegmentReduce, value: Value) -> SsaTensor | None:
    """The first level of the reduction, which reads all tokens."""
    host = low.code
    source, starts, counts = value.operands
    chain = _Chain.behind(low, source, low[source].dims)
    if not chain or chain.tokens != op.tokens:
        return RULES[ops.SegmentReduce](low, op, value)
    row_count = host.index(host.width(starts.dims[0]))
    slots = host.new_dim(host.index(host.size(op.tokens)) // FIRST_BLOCK + row_count)

    kernel = Kernel(low, machine, "segments")
    out = kernel.output([slots, *chain.features])
    reader = chain.reader(kernel)
    starts_at, counts_at = (kernel.input(low[each]) for each in (starts, counts))
    rows = RowSlots(
        kernel.size(row_count), lambda row: (starts_at + row).scalar(), lambda row: (counts_at + row).scalar()
    )
    combine = COMBINERS[NAMES[op.kind]]
    identity = kernel.splat(op.reduction.identity("float32"))
    fewest = -(-_FEWEST_ELEMENTS // (chain.width * FIRST_BLOCK))
    share = share_of(kernel, host.index(host.width(slots)), fewest, fewest)
    with kernel.loop(share.start, share.stop) as slot:
        totals = out + slot * chain.width
        chain.each_vector(kernel, lambda column, mask: (totals + column).set_vector(identity, mask))
        first, end = rows.block_behind(slot, FIRST_BLOCK)
        with kernel.loop(first, end.min(kernel.size(host.size(op.tokens)))) as token:
            at = reader(token)

            def add(column: Ssa, mask: Ssa | None) -> None:
                (totals + column).set_vector(combine((totals + column).vector(mask), at(column, mask)), mask)

            chain.each_vector(kernel, add)
    return reduce_from(low, value, kernel.dispatch([share.workgroups], Amount(1, source.dims)), slots)
