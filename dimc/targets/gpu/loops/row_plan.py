"""Plans a loop whose step only maps, shifts and reduces within a row, so that one block can take a row through all.

The threads of a block meet at a barrier wherever one reads what another has computed. That cuts a step into phases.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.traits import Trait
from dimc.targets.gpu.loops.step import MOST_BUFFERS, Step
from dimc.targets.gpu.tiled.elements import is_source

# With more elements in a row, launches that spread them over the GPU are faster.
_LARGEST_ROW = 2**14
_MOST_BESIDE_DYNAMIC = 8
_LONGEST_FOLD = 1024


@dataclass
class RowPlan:
    """The plan of a kernel that takes each row through all steps.

    `rows` are the dims that the step is parallel in. A value's other dims are its inner ones.

    A value without inner dims is uniform: each thread of the row holds it. The `stored` values pass from their phase to
    later ones through memory, and any other is computed wherever it is read.
    """

    step: Step
    rows: Sequence[DimExpr]
    values: Sequence[Value]
    phases: dict[Value, int] = field(default_factory=dict)
    stored: dict[Value, None] = field(default_factory=dict)

    def inner(self, value: Value) -> tuple[DimExpr, ...]:
        return value.type.without(self.rows)

    def is_across_threads(self, value: Value) -> bool:
        """Whether it reduces all of a row."""
        return isinstance(value.op, ops.Reduce) and not self.inner(value) and bool(self.inner(value.operands[0]))

    @property
    def sequences(self) -> list[Value]:
        """The tensors from outside that the step gathers from. They stay where they are."""
        sources = (each.operands[0] for each in self.values if isinstance(each.op, ops.Gather))
        return [each for each in dict.fromkeys(sources) if self._is_outside(each)]

    @property
    def constants(self) -> list[Value]:
        """The other tensors from outside."""
        read = (each for value in self.values for each in _read_by(value))
        results = [*self.step.carried.values(), *(each.operands[1] for each in self.step.stacks.values())]
        sequences = self.sequences
        return [each for each in dict.fromkeys([*read, *results]) if self._is_outside(each) and each not in sequences]

    @property
    def scatters(self) -> list[Value]:
        return [each for each in self.values if isinstance(each.op, ops.Scatter)]

    def _is_outside(self, value: Value) -> bool:
        return value not in self.step.op.body.home and not is_source(value)

    def schedule(self) -> None:
        """Put each value into the first phase that has all that it reads."""
        for value in self.values:
            operands = [each for each in _read_by(value) if each in self.phases]
            phases = (self.phases[each] + self._waits_for(value, each) for each in operands)
            self.phases[value] = max(phases, default=0)
            while operands:
                operand = operands.pop()
                if operand in self.phases and self.phases[operand] < self.phases[value] and self.inner(operand):
                    if self._repays_memory(operand):
                        self.stored[operand] = None
                    else:
                        operands += _read_by(operand)

    def _repays_memory(self, value: Value) -> bool:
        """Return whether a value is worth storing. A map that is larger than the state is cheaper to recompute."""
        is_small = any({*each.dims, *self.rows}.issuperset(value.dims) for each in self.step.gets.values())
        is_costly = isinstance(value.op, ops.Reduce | ops.Scatter)
        return is_costly or (is_small and not value.op.has(Trait.VIEW))

    def _waits_for(self, value: Value, operand: Value) -> bool:
        """Whether a barrier lies between the two, since a thread reads elements that others have computed."""
        if self.is_across_threads(operand):
            return True
        is_moved = operand is value.operands[0] and isinstance(value.op, ops.Gather | ops.Scatter)
        is_foreign = is_moved or {*self.inner(operand)} != {*self.inner(value)}
        while operand.op.has(Trait.VIEW) and operand in self.phases:
            operand = operand.operands[0]
        is_computed = operand in self.phases and bool(self.inner(operand)) and self._repays_memory(operand)
        return is_foreign and is_computed and not isinstance(value.op, ops.Reduce)


def _read_by(value: Value) -> Sequence[Value]:
    """Return the operands that the kernel reads for a value. A scatter's indices are grouped before the loop."""
    return value.operands[:1] if isinstance(value.op, ops.Scatter) else value.operands


def _is_short(dims: Iterable[DimExpr], longest: int) -> bool:
    return math.prod(dim.dimension or math.inf for dim in dims) <= longest


def _fits_a_block(dims: Collection[DimExpr]) -> bool:
    static = [dim for dim in dims if dim.is_static()]
    dynamic = len(dims) - len(static)
    return dynamic < 2 and _is_short(static, _MOST_BESIDE_DYNAMIC if dynamic else _LARGEST_ROW)


def _is_supported(step: Step, value: Value) -> bool:
    if isinstance(value.op, ops.Scatter) and value.operands[1] in step.op.body.home:
        return False
    is_reduction = isinstance(value.op, ops.Reduce | ops.Scatter)
    return step.is_map(value) or (is_reduction and all(map(step.can_read, (value, *value.operands))))


def _rows(step: Step, values: Sequence[Value]) -> list[DimExpr]:
    """The dims that all of the largest values have, and along which no op reads what the loop has computed."""
    home = step.op.body.home
    crossed: set[DimExpr] = set()
    for value in (each for each in values if not isinstance(each.op, ops.Broadcast)):
        sources = value.operands[:1] if isinstance(value.op, ops.Gather) else value.operands
        if isinstance(value.op, ops.Reduce | ops.Scatter) or any(each in home for each in sources):
            crossed.update(value.op.named_dims())
    shapes = [*(each.dims for each in (*step.carried.values(), *values))]
    shapes += [each.operands[1].dims for each in step.stacks.values()]
    largest = [dims for dims in dict.fromkeys(shapes) if not any({*dims} < {*other} for other in {*shapes})]
    return [dim for dim in largest[0] if dim not in crossed and all(dim in dims for dims in largest)]


def plan_rows(step: Step) -> RowPlan | None:
    """Plan a step that stays within its rows, or return None if it does more or its rows are too large."""
    body = step.op.body
    apart = {body.results[0], *step.stacks.values()}
    values = [each for each in body.values if each not in apart and not isinstance(each.op, ops.Get)]
    if not all(_is_supported(step, each) for each in values) or not all(map(step.can_read, body.results)):
        return None
    plan = RowPlan(step, _rows(step, values), values)
    folds = [each.op.named_dims() for each in values if isinstance(each.op, ops.Reduce) and plan.inner(each)]
    tensors = [*values, *step.carried.values(), *(each.operands[1] for each in step.stacks.values())]
    buffers = 1 + len(plan.sequences) + len(step.stacks) + 2 * len(plan.scatters)
    is_small = all(_fits_a_block(plan.inner(each)) for each in tensors)
    if buffers > MOST_BUFFERS or not is_small or not all(_is_short(dims, _LONGEST_FOLD) for dims in folds):
        return None
    plan.schedule()
    return plan
