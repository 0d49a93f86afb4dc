"""Finds out whether a function keeps its rows apart, so that calls can be merged into one. If in doubt, it does not."""

from collections.abc import Collection

from dimc.ir import ops
from dimc.ir.dims import DimExpr, Root
from dimc.ir.graph import Block, Value


def keeps_rows_apart(function: Block, batch: DimExpr, upper_bounds: Collection[DimExpr] = ()) -> bool:
    """Whether each row's results are what it gives alone, and a call that passes has no row that would be refused.

    No result depends on the exact sizes of the `upper_bounds`.
    """
    values = list(function.walk())
    if any(isinstance(value.op, ops.Store) for value in values):
        return False
    mixed = _Mixed(function, batch, upper_bounds)
    while mixed.grow(values):
        pass
    checks = [value.operands[0] for value in values if isinstance(value.op, ops.Check)]
    return mixed.values.isdisjoint(function.results) and all(map(mixed.holds_for_each_row, checks))


class _Mixed:
    """Finds the values and dims that depend on more than one row, on a row's number, or on how many rows there are."""

    def __init__(self, function: Block, batch: DimExpr, upper_bounds: Collection[DimExpr]) -> None:
        self.upper_bounds = upper_bounds
        self.batch = batch
        self.values: set[Value] = set()
        self.roots: set[Root] = set()
        controls = [value for value in function.walk() if value.op.regions]
        self.controls = {
            tuple_value: each for each in controls for tuple_value in (each, *each.op.regions[0].arguments)
        }

    def grow(self, values: list[Value]) -> bool:
        before = len(self.values)
        for value in values:
            if value not in self.values and self._is_mixed(value):
                self.values.add(value)
                if isinstance(value.op, ops.Bind) and value.op.dim not in self.upper_bounds:
                    self.roots.update(value.op.dim.roots)
        return len(self.values) > before

    def _is_mixed(self, value: Value) -> bool:
        """Return whether a row of this value may depend on other rows."""
        op = value.op
        if op.regions:  # It stands for its condition.
            flags = [value.operands[0], *(op.body.results[:1] if isinstance(op, ops.While) else ())]
            return any(self._asked_of_rows(flag, op) in self.values for flag in flags)
        for dim in value.worked_along():
            is_kept = dim == self.batch and isinstance(op, ops.Broadcast | ops.Get)
            if not self.roots.isdisjoint(dim.roots) or (self.batch.root in dim.roots and not is_kept):
                return True
        sources = value.operands
        if isinstance(op, ops.Get):
            control = self.controls[value.operands[0]]
            sides = [each.results for each in control.op.regions]
            if isinstance(control.op, ops.While):
                sides.append(control.operands)
            sources = (control, *(side[op.index] for side in sides))
        return not self.values.isdisjoint(sources)

    @staticmethod
    def _asked_of_rows(flag: Value, op: object) -> Value:
        is_any = isinstance(flag.op, ops.Reduce) and flag.op.kind == "max"
        return flag.operands[0] if is_any and isinstance(op, ops.While) and op.is_by_row else flag

    def holds_for_each_row(self, condition: Value) -> bool:
        match condition:
            case Value(op=ops.Reduce("min"), operands=(each,)):
                return self.holds_for_each_row(each)
            case Value(op=ops.Compare("le"), operands=(Value(op=ops.Length(self.batch)), Value(op=ops.Constant()))):
                return True
        return condition not in self.values
