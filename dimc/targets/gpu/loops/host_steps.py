"""A counted loop whose steps the host launches. The maps between two other kernels of a step are one kernel.

Each state is a tensor of its own, and a stack is [timestep, other dims]. A map kernel has a thread for each element:

    on the host, for each round, and each step of it:
        for each group of other ops whose operands are ready:
            launch one kernel for the maps that they read, and then the ops
        launch one kernel for the maps of the next state, and for the stacks' new timesteps
"""

from collections.abc import Iterable, Sequence
from functools import reduce

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value, postorder
from dimc.ir.traits import Trait
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I1
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.loops.step import COUNTER, MOST_BUFFERS, Step, StepKernel, in_rounds
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.elements import Known, is_source
from dimc.targets.iree.lowering import stop_flag
from dimc.targets.iree.lowering.functions import LoopVariable

# A round is one graph. Longer ones take long to capture, and to stop.
LONGEST_ROUND = 512
_THREADS = 128


def lower(step: Step) -> None:
    """Emit the loop, in rounds between which the host may stop it."""
    low = step.low
    code = low.code
    results = step.op.body.results
    steps = code.index(code.extent(step.op.steps[0]))
    rounds = steps.ceildiv(LONGEST_ROUND)

    def variables(handles: Sequence[Ssa]) -> list[LoopVariable]:
        """Return the loop's variables. The flag is never read, so any handle stands in for it."""
        pairs = zip([handles[0], *handles], results, strict=True)
        return [LoopVariable(handle, range(len(each.dims))) for handle, each in pairs]

    def one_step(carried: Sequence[Ssa]) -> list[Ssa]:
        left, *handles = carried
        low.tuples[step.op.body.arguments[0]] = variables(handles)
        with low.inside(step.op.body):
            following = _StepLowering(step).handles()
        stop_flag.check(code)
        return [left.compare("gt", 1), left - 1, *following]

    def run(handles: Sequence[Ssa]) -> list[Ssa]:
        return code.repeat(code.constant(1, I1), [steps.ceildiv(rounds), *handles], one_step)[1:]

    def goes_on(handles: Sequence[Ssa]) -> SsaTensor:
        return step.goes_on(code.held_by(handles[COUNTER - 1], (), "int32"))

    first = [
        step.new_stack(place) if place in step.stacks else code.handle(code.arrange(low[each], each.dims))
        for place, each in enumerate(step.loop.operands[1:], 1)
    ]
    low.tuples[step.loop] = variables(in_rounds(code, rounds.compare("eq", 1), first, run, goes_on))


def _origin(value: Value) -> Value:
    """What another kernel reads in place for the value."""
    while value.op.has(Trait.VIEW) or value.op == ops.Cast("float32"):
        value = value.operands[0]
    return value


class _StepLowering:
    """Lowers one step of the loop.

    A map reaches memory only once another kernel or the next step needs it. Until then each reader computes it.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._low = step.low
        self._body = step.op.body
        self._inlined = {each for each in self._body.values if step.is_map(each)}
        self._written = {each for each in step.stacks.values() if step.can_read(each.operands[1])}

    def handles(self) -> list[Ssa]:
        """Lower the step, and return its next state."""
        low = self._low
        code = low.code
        for place, get in self._step.gets.items():
            if place in self._step.stacks:
                stack = code.held_by(low.tuples[get.operands[0]][place].handle, get.dims, get.dtype, consume=True)
                low.define({get: stack})
            else:
                low.lower(get)
        for level in self._levels():
            self._store(_origin(operand) for each in level for operand in each.operands)
            for each in level:
                self._lower_plainly(each)
        results = self._body.results[1:]
        self._store(results)
        for each in results:
            self._lower_plainly(each)
        return [code.handle(code.arrange(low[each], each.dims)) for each in results]

    def _levels(self) -> list[list[Value]]:
        """Put each op that is no map into the first group that has its operands. Effects keep their order."""
        depths: dict[Value, int] = {}
        levels: dict[int, list[Value]] = {}
        effects = 0
        for value in self._body.values:
            depths[value] = max((depths.get(each, 0) for each in value.operands), default=0)
            if not (value in self._inlined or value in self._written or isinstance(value.op, ops.Get)):
                if value.op.is_effect:
                    effects = max(depths[value], effects)
                    depths[value] = effects
                levels.setdefault(depths[value], []).append(value)
                depths[value] += 1
        return [levels[depth] for depth in sorted(levels)]

    def _lower_plainly(self, root: Value) -> None:
        """Lower a value by the usual rules, with what it is made of, since a kernel may look through its operands.

        IREE drops what none reads.
        """
        for value in postorder(root, lambda each: [one for one in each.operands if self._is_open(one)]):
            if self._is_open(value):
                self._low.lower(value)

    def _is_open(self, value: Value) -> bool:
        return value in self._body.home and not self._low.has(value) and value not in self._body.arguments

    def _parts(self, value: Value) -> list[Value]:
        return postorder(value, lambda each: each.operands if each in self._inlined or each in self._written else ())

    def _buffers(self, values: Sequence[Value]) -> int:
        read = {_origin(each) for value in values for each in self._parts(value) if each not in self._inlined}
        return sum(not is_source(each) for each in read - self._written) + len({*values} - self._written)

    def _store(self, wanted: Iterable[Value]) -> None:
        """Store the values in as few launches as their buffers allow."""
        group: list[Value] = []
        for value in dict.fromkeys(wanted):
            if group and self._buffers([*group, value]) > MOST_BUFFERS:
                self._launch(group)
                group = []
            if self._buffers([value]) > MOST_BUFFERS:
                self._reserve(value)
            if value in self._inlined or value in self._written:
                group.append(value)
        self._launch(group)

    def _reserve(self, value: Value) -> None:
        """Store the first parts of a value that reads too many tensors."""
        for part in (each for each in self._parts(value) if each in self._inlined):
            if self._buffers([part]) > MOST_BUFFERS:
                self._store(part.operands)
            if self._buffers([part]) > MOST_BUFFERS:
                self._lower_plainly(part)
                self._inlined.remove(part)
        if value in self._written:
            self._store(value.operands)

    def _launch(self, values: Sequence[Value]) -> None:
        """Compute and store these values with one kernel."""
        if not values:
            return
        low = self._low
        kernel = StepKernel(self._step, "step", _THREADS, self._inlined)
        number = kernel.number * _THREADS + kernel.thread
        shapes: dict[frozenset[DimExpr], list[Value]] = {}
        for value in values:
            shapes.setdefault(frozenset(self._timestep(value).dims), []).append(value)
        outs: dict[Value, Strided] = {}
        counts = []
        for group in shapes.values():
            dims = [dim for dim in group[0].dims if dim in self._timestep(group[0]).dims]
            counts.append(low.code.index(product(map(low.code.extent, dims))))
            with kernel.when(number.compare("lt", product(map(kernel.extent, dims)))):
                at = kernel.position(number, dims)
                known: Known = {}
                for value in group:
                    outs[value] = self._output(value)
                    element = kernel.element(self._timestep(value), at, known)
                    variable = {}
                    if value in self._written:
                        variable[value.dims[0]] = kernel.cell_of(value, at, known)
                    kernel.put(outs[value], element, value.dims, {**at, **variable})
        tensors = kernel.dispatch_into(reduce(Ssa.max, counts).ceildiv(_THREADS), [*outs.values()])
        low.define(dict(zip(outs, tensors, strict=True)))
        self._inlined.difference_update(values)
        self._written.difference_update(values)

    def _timestep(self, value: Value) -> Value:
        return value.operands[1] if value in self._written else value

    def _output(self, value: Value) -> Strided:
        axes = [[dim] for dim in value.dims]
        if value in self._written:
            return Strided.of_view(View.whole(self._low[value.operands[0]]), *axes)
        return Strided.output(self._low.code, value.dims, value.dtype, *axes)
