"""Finds the sizes whose capacities follow from the buckets of a call. Any other size has to reach the host.

A bound on a size that comes from data may be far too large, as when a mask selects a few of many elements. So only
arithmetic on lengths and sizes gets a bound here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

from dimc.ir import ops
from dimc.ir.dims import DimExpr, Root
from dimc.ir.formulas import UNBOUNDED, Bound, Variable, divided, greater, lesser, plus, times
from dimc.ir.graph import Block, Value
from dimc.passes.capacities.analysis import Ranges, size_of
from dimc.passes.capacities.conditions import Inequality
from dimc.passes.capacities.intervals import Interval

_SOURCES = ops.Constant | ops.Length | ops.Iota | ops.MeshIndex
_ARITHMETIC = ops.Elementwise | ops.Broadcast | ops.Rename | ops.Slice | ops.Gather | ops.Reduce


@dataclass
class BucketRanges(Ranges):
    """The bounds of a function's values within one bucket.

    `measures` are the values that follow from lengths and sizes alone. `totals` bound the sums of their elements, and
    `flags` are dims that are 0 or 1 alike in sizes and in capacities. `fetched` has the binds whose
    sizes the host must fetch from the device.
    """

    measures: set[Value] = field(default_factory=set)
    totals: dict[Value, Bound] = field(default_factory=dict)
    flags: Mapping[DimExpr, Variable] = field(default_factory=dict)
    fetched: dict[Value, Variable] = field(default_factory=dict)

    def visit(self, value: Value) -> None:
        op = value.op
        match op:
            case ops.Bind(dim) if dim.root:
                self._bind(dim.root, value)
            case ops.Control():
                for region in op.regions:
                    self.region(region)
            case ops.Get():
                return
            case ops.Length(dim) if dim in self.flags:
                self.values[value] = Interval(0, self.flags[dim])
            case _:
                super().visit(value)
        if isinstance(op, _SOURCES | _ARITHMETIC) and self.measures.issuperset(value.operands):
            self._measure(value)

    def assume(self, known: Inequality) -> None:
        """Take in a check that compares with a constant or a length.

        Any other check would only make the formulas longer.
        """
        if any(isinstance(each.op, ops.Constant | ops.Length) for each in (known.small, known.large)):
            super().assume(known)

    def _bind(self, root: Root, bind: Value) -> None:
        """Give a dim its bound, or else a variable of its own, whose value the host has to fetch."""
        (size,) = bind.operands
        if size in self.measures and self[size].above != UNBOUNDED:
            super().visit(bind)
            return
        self.fetched[bind] = Variable(root.name)
        self.roots[root] = self.fetched[bind]
        self._limit(size, self.fetched[bind])

    def _limit(self, size: Value, bound: Bound) -> None:
        """Bound a size by its bucket.

        Once the longest length has a bucket, so has each length, and what follows from them needs no other.
        """
        self.values[size] = Interval(self[size].below, bound)
        self.measures.add(size)
        match size.op, size.operands:
            case (ops.Binary("max"), (inner, Value(ops.Constant()))) | (ops.Reduce("max"), (inner,)):
                self._limit(inner, bound)

    def _measure(self, value: Value) -> None:
        """Note that a value follows from lengths alone, and bound the sum of its elements."""
        if isinstance(value.op, ops.Reduce) and value.op.kind == "sum":
            (terms,) = value.operands
            if value.dims or (total := self._total(terms, terms.dims)) == UNBOUNDED:
                return  # The rows times the longest may be far more.
            self.values[value] = self[value] & Interval(above=total)
        elif value.dims and value.operands:
            self.totals[value] = self._derived_total(value)
        self.measures.add(value)

    def _count(self, dims: tuple[DimExpr, ...]) -> Bound:
        factors: list[Bound] = [1, *(size_of(dim, self.roots).above for dim in dims)]
        return reduce(times, factors)

    def _total(self, value: Value, dims: tuple[DimExpr, ...]) -> Bound:
        """A bound on the sum of the value's positive elements, when it is repeated to have these dims."""
        if not value.dims or isinstance(self[value].above, int):
            at_most = times(greater(self[value].above, 0), self._count(dims))
            return lesser(at_most, self.totals.get(value, UNBOUNDED)) if value.dims == dims else at_most
        return times(
            self.totals.get(value, UNBOUNDED), self._count(tuple(dim for dim in dims if dim not in value.dims))
        )

    def _derived_total(self, value: Value) -> Bound:
        """Bound the sum of a value's elements from those of its operands."""
        totals = [self._total(each, value.dims) for each in value.operands]
        last = value.operands[-1]
        match value.op:
            case ops.Broadcast():
                return totals[0]
            case ops.Binary("add" | "max") | ops.Select():
                return plus(*totals[-2:])
            case ops.Binary("min"):
                return lesser(*totals)
            case ops.Binary("sub"):
                return plus(totals[0], times(greater(self[last].below, 0), self._count(value.dims)))
            case ops.Binary("mul") if not last.dims and self[last].least >= 0:
                return times(totals[0], self[last].above)
            case ops.Binary("div") if self[last].least >= 1:
                return divided(totals[0], int(self[last].least))
        return UNBOUNDED


def find_bucket_bounds(
    body: Block,
    roots: Mapping[Root, Bound],
    arguments: Mapping[Value, Interval],
    totals: Mapping[Value, Bound],
    flags: Mapping[DimExpr, Variable],
) -> BucketRanges:
    """Bound each dim by the sizes of a bucket.

    `arguments` are those that hold lengths or positions, with what is known of their elements.
    """
    ranges = BucketRanges({}, dict(roots), dict(arguments), {}, set(arguments), dict(totals), flags)
    ranges.block(body)
    return ranges
