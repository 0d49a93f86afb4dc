"""What `host_steps` and `row_scan` share: the parts of a loop's step, the kernel that computes them, and its rounds.

The loop's state is a tuple, and a place is an index into it. A stack is a tensor to which each step adds one timestep.
A round is a run of steps for which the host does not wait.
"""

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from functools import cached_property

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op, Value, postorder
from dimc.ir.traits import Trait
from dimc.ir.types import TensorType
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import I1
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.common.regions import is_computable, is_held
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.elements import At, ElementKernel, Known
from dimc.targets.iree.lowering import stop_flag
from dimc.targets.iree.lowering.functions import Lowering

MOST_BUFFERS = 16
COUNTER = 1  # The place of the step counter in the state.
_BY_INDEX = ops.Broadcast | ops.Rename | ops.Slice | ops.Resize | ops.Merge | ops.Split | ops.Gather | ops.Concat


@dataclass(frozen=True)
class DeviceLimits:
    """What a device allows one launch. `most_iterations` is that of all loops in one launch."""

    most_threads: int
    most_iterations: int | None
    inexact_steps: Collection[Op]


@dataclass(frozen=True)
class Step:
    """The body of a counted loop. The flag, at place 0 of the state, is left to `in_rounds`."""

    low: Lowering
    op: ops.While
    loop: Value
    limits: DeviceLimits

    @cached_property
    def gets(self) -> dict[int, Value]:
        body = self.op.body
        return {each.op.index: each for each in body.users[body.arguments[0]] if isinstance(each.op, ops.Get)}

    @cached_property
    def stacks(self) -> dict[int, Value]:
        """The op that writes a timestep into each stack, by place."""
        return {at: each for at, each in enumerate(self.op.body.results) if isinstance(each.op, ops.Overwrite)}

    @cached_property
    def carried(self) -> dict[int, Value]:
        """The next value of the other state, by place."""
        return {at: each for at, each in enumerate(self.op.body.results) if at and at not in self.stacks}

    def can_read(self, value: Value) -> bool:
        """Whether a kernel can hold the value's elements, and find them by strides."""
        while value.op.has(Trait.VIEW) or (isinstance(value.op, ops.Cast) and is_held(value.operands[0].dtype)):
            value = value.operands[0]
        is_in_panels = isinstance(value.op, ops.ReadParameter) and self.low.module.storage.is_in_panels(value)
        return is_held(value.dtype) and not is_in_panels and all(dim.dimension != 0 for dim in value.dims)

    def is_map(self, value: Value) -> bool:
        """Return whether each of the value's elements follows from a few elements of its operands."""
        is_known = isinstance(value.op, _BY_INDEX) or is_computable(value)
        return is_known and all(map(self.can_read, (value, *value.operands)))

    def new_stack(self, place: int) -> Ssa:
        stack = self.stacks[place]
        return self.low.code.handle(self.low.code.allocate(stack.dims, stack.dtype))

    @property
    def count(self) -> Value:
        """The number of steps."""
        (steps,) = self.op.steps
        return self.low.true_sizes.get(steps) or Value(ops.Length(steps), (), TensorType((), "int32"))

    def goes_on(self, counter: SsaTensor) -> SsaTensor:
        count = self.count
        self.low.lower(count)
        return self.low.code.compare("lt", counter, self.low[count])


class StepKernel(ElementKernel):
    """A kernel that computes the maps of a loop's step, element by element."""

    def __init__(self, step: Step, name: str, threads: int, inlined: Container[Value]) -> None:
        super().__init__(step.low, name, threads, inlined)
        self.step = step

    def element(self, value: Value, at: At, known: Known) -> Ssa:
        def missing(each: Value) -> Sequence[Value]:
            is_open = self.is_open(each) and key_of(each, at) not in known
            return each.operands if is_open and isinstance(each.op, ops.Elementwise) else ()

        for each in postorder(value, missing):  # A step may be too long for recursion.
            if key_of(each, at) not in known:
                known[key_of(each, at)] = self.one_element(each, at, known)
        return known[key_of(value, at)]

    def is_open(self, value: Value) -> bool:
        """Whether the kernel computes the value where it reads it."""
        return value in self._inlined

    def one_element(self, value: Value, at: At, known: Known) -> Ssa:
        return super().element(value, at, known)

    def _computed(self, value: Value, at: At, known: Known) -> Ssa:
        if value.op == ops.Unary("log1p") and value.op in self.step.limits.inexact_steps:
            return _log1p(self.element(value.operands[0], at, known))
        return super()._computed(value, at, known)

    def cell_of(self, stack: Value, at: At, known: Known) -> Ssa:
        """Return the index in the stack at which this step writes."""
        return self.clamped(self.element(stack.operands[2], at, known).max(0).to_index(), stack.dims[0])

    def put(self, out: Strided, element: Ssa, dims: Sequence[DimExpr], at: At) -> None:
        """Store into an operand that has an axis for each of the dims."""
        self.store(out, element, *(at[dim] for dim in dims))


def key_of(value: Value, at: At) -> object:
    return (value, *(at[dim] for dim in value.dims))


def _log1p(x: Ssa) -> Ssa:
    """Compute `log(1 + x)`, by its series near 0, for a device whose own function is inexact there."""
    series = x
    for power in range(6, 1, -1):
        series = x * (series * ((1 - power) / power) + 1)
    return x.call("math.absf").compare("lt", 0.1).select(series, (x + 1).call("math.log"))


def in_rounds(
    code: TensorCode,
    is_single: Ssa,
    first: Sequence[Ssa],
    run: Callable[[Sequence[Ssa]], Sequence[Ssa]],
    goes_on: Callable[[Sequence[Ssa]], SsaTensor],
) -> list[Ssa]:
    """Run rounds of many steps on some handles. Between two, the host waits and may be stopped."""

    def one_round(handles: Sequence[Ssa]) -> list[Ssa]:
        following = run(handles)
        again = code.either(
            is_single, I1, lambda: code.constant(0, I1), lambda: code.element(goes_on(following)).compare("ne", 0)
        )
        stop_flag.check(code)
        return [again, *following]

    return code.repeat(code.constant(1, I1), first, one_round)
