"""Sorting and searching. IREE's own sort is quadratic, and it has no search."""

from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.bisection import bit_length, count_leading
from dimc.targets.iree.rules.common import rule


def _precedes(a: Ssa, b: Ssa) -> Ssa:
    is_less = a.compare("lt", b)
    return is_less | (a.compare("eq", a) & b.compare("ne", b)) if a.is_float else is_less


@rule
def _search(low: Lowering, op: ops.SearchSorted, value: Value) -> SsaTensor:
    code = low.code
    (ordered, wanted) = low.operands(value)
    size = code.index(code.size(op.dim))
    bits = bit_length(size)

    def element(position: Position, given: Sequence[Ssa]) -> Ssa:
        def counts(along: Ssa) -> Ssa:
            key = code.element(ordered, [along if dim == op.dim else position(dim) for dim in ordered.dims])
            return ~_precedes(given[0], key) if op.inclusive else _precedes(key, given[0])

        return count_leading(size, bits, counts).to_int32()

    return code.generate(value.dims, "int32", [wanted], element)


@rule
def _sort(low: Lowering, op: ops.Sort, value: Value) -> SsaTensor:
    """Lower a sort as a merge sort of positions.

    In each round, every element of the result finds its source by a binary search.

    A sorted run keeps no more elements than there are ranks, so the best k of n cost O(n log k).
    """
    code = low.code
    (keys,) = low.operands(value)
    rows = value.dims[:-1]
    size = code.index(code.extent(op.dim))
    wanted = code.index(code.extent(op.ranks))

    def cells(span: Ssa) -> DimExpr:
        """Cells for all runs, when each stands for `span` elements."""
        return code.new_dim((size + span - 1) // span * span.min(wanted))

    def merge(number: Ssa, carried: Sequence[Ssa]) -> Sequence[Ssa]:
        span = code.index(1).call("arith.shli", number)
        old = cells(span)
        new = cells(span * 2)
        kept = span.min(wanted)
        order = code.held_by(carried[0], [*rows, old], "int32")
        last = code.extent(old) - 1
        bits = bit_length(kept)

        def element(position: Position, _: Sequence[Ssa]) -> Ssa:
            run = position(new) // (span * 2).min(wanted) * 2
            rank = position(new) % (span * 2).min(wanted)
            left_count, right_count = ((size - each * span).max(0).min(kept) for each in (run, run + 1))

            def entry(run: Ssa, rank: Ssa) -> Ssa:
                return code.element(order, [*map(position, rows), (run * kept + rank).max(0).min(last)])

            def left_first(left: Ssa, right: Ssa) -> Ssa:
                a, b = (
                    code.element(keys, [each.to_index() if dim == op.dim else position(dim) for dim in keys.dims])
                    for each in (entry(run, left), entry(run + 1, right))
                )
                return ~(_precedes(a, b) if op.descending else _precedes(b, a))

            # How many of the `rank` elements before this one come from the left run.
            least = (rank - right_count).max(0)
            more = (rank.min(left_count) - least).max(0)
            left = least + count_leading(more, bits, lambda n: left_first(least + n, rank - least - n - 1))
            right = rank - left
            is_left = left.compare("lt", left_count) & (right.compare("ge", right_count) | left_first(left, right))
            return is_left.select(entry(run, left), entry(run + 1, right))

        return [code.handle(code.generate([*rows, new], "int32", [], element))]

    rounds = bit_length(size - 1)
    unsorted = cells(code.index(1))
    (merged,) = code.fori_loop(0, rounds, 1, [code.handle(code.arrange(code.iota(unsorted), [*rows, unsorted]))], merge)
    order = code.held_by(merged, [*rows, cells(code.index(1).call("arith.shli", rounds))], "int32")

    def ranked(position: Position, _: Sequence[Ssa]) -> Ssa:
        rank = position(op.ranks)
        found = code.element(order, [*map(position, rows), rank.min(size - 1)])
        return rank.compare("lt", size).select(found, rank.to_int32())

    return code.generate(value.dims, "int32", [], ranked)
