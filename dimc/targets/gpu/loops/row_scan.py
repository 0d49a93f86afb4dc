"""The kernel that takes each row through all steps of a loop. A row has a block, or a part of one if it is short.

State that is one number for each row stays in registers. Other state lies in the workspace twice, as [half, row, inner
dims]: a step reads one half and writes the other. A stack is [timestep, other dims]. A launch runs one round of steps:

    for each step:
        for each phase of the step:
            compute what is one number for the row, with its reductions across threads
            for each of the thread's elements: compute and store the state, the stacks and what later phases read
            wait at a barrier
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I1, I32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.launching import ceildiv, fitted
from dimc.targets.gpu.loops.row_plan import RowPlan
from dimc.targets.gpu.loops.step import COUNTER, MOST_BUFFERS, StepKernel, in_rounds, key_of
from dimc.targets.gpu.loops.workspace import Workspace, from_word, to_word
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.accumulators import Accumulator, Total
from dimc.targets.gpu.tiled.elements import At, Known
from dimc.targets.gpu.tiled.grouping import Groups, group
from dimc.targets.iree.lowering.functions import LoopVariable

LONGEST_ROUND = 2**16
_HALVES = DimExpr(2, name="halves")
_LEAST_THREADS = 128
_MOST_LANES = 512


def lower(plan: RowPlan) -> None:
    """Emit the kernel, and launch it for each round of steps."""
    step = plan.step
    low = step.low
    code = low.code
    state = [step.gets[place] for place in step.carried]
    layout = {each: [*([_HALVES] if plan.inner(each) else []), *plan.rows, *plan.inner(each)] for each in state}
    layout |= {each: [*plan.rows, *plan.inner(each)] for each in plan.stored}
    workspace = Workspace(code, layout | {each: [*each.dims] for each in plan.constants})
    groups = {each: _groups(plan, each) for each in plan.scatters}
    lanes = _lanes(plan)
    length = _steps_in_a_round(plan, lanes)

    def held(handle: Ssa) -> SsaTensor:
        return code.held_by(handle, [workspace.whole], "int32", consume=True)

    def run(handles: Sequence[Ssa]) -> list[Ssa]:
        stacks = zip(step.stacks.values(), handles[1:], strict=True)
        tensors = {each: code.held_by(handle, each.dims, each.dtype, consume=True) for each, handle in stacks}
        kernel = _RowScanKernel(plan, workspace, held(handles[0]), tensors, groups, lanes)
        return [*map(code.handle, kernel.launch(length))]

    def final(handle: Ssa, get: Value) -> SsaTensor:
        tensor = code.held_by(handle, [workspace.whole], "int32")
        return workspace.unpacked(code, tensor, get, {})

    first = {step.gets[place]: step.loop.operands[place] for place in step.carried}
    filled = _filled(plan, workspace, first | {each: each for each in plan.constants})
    is_single = code.index(code.extent(step.op.steps[0])).compare("le", length)
    start = [code.handle(filled), *map(step.new_stack, step.stacks)]
    last, *stacks = in_rounds(code, is_single, start, run, lambda each: step.goes_on(final(each[0], state[0])))
    handles = dict(zip(step.stacks, stacks, strict=True))
    wanted = {each.op.index for each in low.body.users[step.loop] if isinstance(each.op, ops.Get)}
    handles |= {place: code.handle(final(last, step.gets[place])) for place in sorted(wanted - {*handles})}
    results = enumerate(step.op.body.results)
    low.tuples[step.loop] = [LoopVariable(handles.get(place, last), range(len(each.dims))) for place, each in results]


def _groups(plan: RowPlan, scatter: Value) -> Groups:
    low = plan.step.low
    op = scatter.op
    assert isinstance(op, ops.Scatter)
    outer = scatter.operands[1].type.without(op.dims)
    return group(low, Strided.of(low, scatter.operands[1], outer, op.dims), outer, op.dims, op.bins)


def _lanes(plan: RowPlan) -> int:
    """The threads of a row. Their number does not depend on the call, so neither does the order of a sum."""
    spread = [*plan.step.carried.values(), *plan.stored, *(each.operands[1] for each in plan.step.stacks.values())]
    spread += [each.operands[0] for each in plan.values if plan.is_across_threads(each)]
    largest = max(most_terms(plan.inner(each)) for each in spread)
    return fitted(largest, min(plan.step.limits.most_threads, _MOST_LANES))


def _steps_in_a_round(plan: RowPlan, lanes: int) -> Ssa:
    """Return how many steps one launch may take, within the device's limit on iterations."""
    code = plan.step.low.code
    most = plan.step.limits.most_iterations
    if most is None:
        return code.index(LONGEST_ROUND)

    def elements(value: Value) -> Size:
        return product(map(code.extent, plan.inner(value)))

    def turns(value: Value) -> Size:
        return ceildiv(elements(value), lanes) + 1

    written = [*plan.step.carried.values(), *plan.stored, *(each.operands[1] for each in plan.step.stacks.values())]
    iterations = [turns(each) for each in written if plan.inner(each)]
    for value in plan.values:
        if plan.is_across_threads(value):
            iterations.append(turns(value.operands[0]))
        elif isinstance(value.op, ops.Reduce):
            iterations.append(turns(value) * (product(map(code.extent, value.op.dims)) + 1))
        elif isinstance(value.op, ops.Scatter):
            iterations.append(turns(value) * 2 + elements(value.operands[0]))
    total = code.index(sum(iterations, 1))
    code.require(total.compare("le", most), "a row of this scan's state is too long for the device")
    return (code.index(most) // total).max(1)


def _filled(plan: RowPlan, workspace: Workspace, sources: Mapping[Value, Value]) -> SsaTensor:
    """A workspace that holds the first state and the constants."""
    code = plan.step.low.code
    tensor = code.allocate([workspace.whole], "int32")
    entries = [*sources.items()]
    for first in range(0, len(entries), MOST_BUFFERS - 1):
        kernel = StepKernel(plan.step, "fill_workspace", _LEAST_THREADS, ())
        number = kernel.number * kernel.threads + kernel.thread
        starts = workspace.starts(kernel.extent)
        out = workspace.operand(tensor)
        counts = []
        for value, source in entries[first : first + MOST_BUFFERS - 1]:
            dims = [dim for dim in workspace.dims[value] if dim is not _HALVES]
            counts.append(code.index(product(map(code.extent, dims))))
            with kernel.when(number.compare("lt", product(map(kernel.extent, dims)))):
                element = kernel.element(source, kernel.position(number, dims), {})
                kernel.store(out, to_word(element), number + starts[value])
        tensor = kernel.dispatch(reduce(Ssa.max, counts).ceildiv(kernel.threads), out)
    return tensor


class _RowScanKernel(StepKernel):
    """Emits the kernel that a `RowPlan` describes."""

    def __init__(
        self,
        plan: RowPlan,
        workspace: Workspace,
        tensor: SsaTensor,
        stacks: Mapping[Value, SsaTensor],
        groups: Mapping[Value, Groups],
        lanes: int,
    ) -> None:
        super().__init__(plan.step, "row_scan", max(lanes, _LEAST_THREADS), {*plan.values})
        self._plan = plan
        self._workspace = workspace
        self._words = workspace.operand(tensor)
        self._starts = workspace.starts(self.extent)
        self._stacks = {
            each: Strided.of_view(View.whole(stack), *([dim] for dim in each.dims)) for each, stack in stacks.items()
        }
        self._groups = groups
        self._lanes = lanes
        self._lane = self.thread % lanes
        rows = self.index(product(map(self.extent, plan.rows)))
        row = self.number * (self.threads // lanes) + self.thread // lanes
        self._is_real = row.compare("lt", rows)
        self._row = self.position(row.min(rows - 1), plan.rows)  # Spare threads repeat the last, to reach the barriers.
        self._half: Size = 0
        self._in_memory = {*workspace.dims} - {*plan.stored}
        if any(map(plan.is_across_threads, plan.values)):
            self._partials = self.shared_scalars(2 * self.threads, I32)

    def launch(self, most_steps: Ssa) -> list[SsaTensor]:
        """Emit and dispatch the kernel, and return the workspace and the stacks."""
        plan = self._plan
        step = self.step
        constants: Known = {}
        for each in (each for each in plan.constants if not plan.inner(each)):
            self.element(each, self._row, constants)
        uniform = [place for place in step.carried if not plan.inner(step.gets[place])]
        first = [self.element(step.gets[place], self._row, {}) for place in uniform]
        count = self.element(step.count, {}, constants)
        steps = (count - first[uniform.index(COUNTER)]).max(0).to_index().min(self.size(most_steps))
        self.barrier()

        def one_step(number: Ssa, carried: Sequence[Ssa]) -> list[Ssa]:
            self._half = number % 2
            keys = (key_of(step.gets[place], self._row) for place in uniform)
            known = constants | dict(zip(keys, carried, strict=True))
            for phase in range(max(plan.phases.values()) + 1):
                self._phase(phase, known)
            return [self.element(step.carried[place], self._row, known) for place in uniform]

        last = self.fori_loop(0, steps, 1, first, one_step)
        with self.when(self._is_real & self._lane.compare("eq", 0)):
            for place, element in zip(uniform, last, strict=True):
                self._write(step.gets[place], element, self._row)
        self._half = 1
        with self.when(self._is_real & (steps % 2).compare("eq", 1)):  # Whoever comes next reads the first half.
            for get in (step.gets[place] for place in step.carried if place not in uniform):
                with self._elements(plan.inner(get)) as at:
                    self._write(get, self.element(get, at, {}), {**at, _HALVES: 0})
        blocks = ceildiv(product(map(self.low.code.extent, plan.rows)), self.threads // self._lanes)
        return self.dispatch_into(blocks, [self._words, *self._stacks.values()])

    def _meet(self) -> None:
        if self._lanes > 1:
            self.barrier()

    @contextmanager
    def _elements(self, dims: Sequence[DimExpr]) -> Iterator[At]:
        """Deal out a row's positions along these dims among its threads."""
        with self.loop(self._lane, product(map(self.extent, dims)), self._lanes) as number:
            yield {**self._row, **self.position(number, dims)}

    def _phase(self, phase: int, known: Known) -> None:
        """Emit the part of a step that lies between two barriers."""
        plan = self._plan
        step = self.step
        for value in (each for each in plan.values if plan.phases[each] == phase and not plan.inner(each)):
            if plan.is_across_threads(value):
                known[key_of(value, self._row)] = self._reduce_row(value, known)
            else:
                self.element(value, self._row, known)
        # Each with the value that it is written as.
        sources = {each: each for each in plan.stored}
        sources |= {step.gets[place]: each for place, each in step.carried.items() if plan.inner(each)}
        sources |= {each: each.operands[1] for each in step.stacks.values()}
        shapes: dict[frozenset[DimExpr], list[Value]] = {}
        for target, source in sources.items():
            if plan.phases.get(source, 0) == phase:
                shapes.setdefault(frozenset(plan.inner(source)), []).append(target)
        for targets in shapes.values():
            with self.when(self._is_real), self._elements(plan.inner(sources[targets[0]])) as at:
                own = dict(known)
                for target in targets:
                    self._output(target, self.element(sources[target], at, own), at, own)
        self._in_memory.update(each for each in plan.stored if plan.phases[each] == phase)
        if shapes or phase == max(plan.phases.values()):
            self._meet()

    def _output(self, target: Value, element: Ssa, at: At, known: Known) -> None:
        if target not in self._stacks:
            self._write(target, element, {**at, _HALVES: self.index(1) - self._half})
            return
        cell = self.cell_of(target, at, known)
        copies = (self._row[dim].compare("eq", 0) for dim in self._plan.rows if dim not in target.dims)
        with self.when(reduce(Ssa.__and__, copies, self.constant(1, I1))):  # Of rows that agree, the first writes.
            self.put(self._stacks[target], element, target.dims, {**at, target.dims[0]: cell})

    def _place_of(self, value: Value, at: Mapping[DimExpr, Size]) -> Size:
        return self._starts[value] + self._workspace.offset(value, self.extent, at)

    def _write(self, value: Value, element: Ssa, at: Mapping[DimExpr, Size]) -> None:
        self.store(self._words, to_word(element), self._place_of(value, at))

    def one_element(self, value: Value, at: At, known: Known) -> Ssa:
        if value not in self._in_memory:
            return super().one_element(value, at, known)
        own = {**self._row, **{dim: at[dim] for dim in value.dims}, _HALVES: self._half}
        return from_word(self.load(self._words, self._place_of(value, own)), value.dtype)

    def is_open(self, value: Value) -> bool:
        return super().is_open(value) and value not in self._in_memory

    def _computed(self, value: Value, at: At, known: Known) -> Ssa:
        match op := value.op:
            case ops.Reduce(kind, dims):
                return self._result(value, kind, self._fold(value, kind, dims, at, known, 0, 1))
            case ops.Scatter():
                return self._scattered(op, value, at, known)
        return super()._computed(value, at, known)

    def _join(
        self, value: Value, kind: str, bounds: Sequence[Size], source_at: Callable[[Ssa], At], known: Known
    ) -> Total:
        """The reduction of the first operand's elements at a range of numbers."""
        accumulator = Accumulator(kind, value.dtype)

        def add(number: Ssa, so_far: Total) -> Total:
            element = self.element(value.operands[0], source_at(number), dict(known))
            return accumulator.join(so_far, [to_word(element) if value.dtype == "bool" else element])

        start, stop, stride = bounds
        return self.fori_loop(start, stop, stride, accumulator.identity(self), add)

    def _result(self, value: Value, kind: str, total: Total) -> Ssa:
        result = Accumulator(kind, value.dtype).result(total)
        return from_word(result, "bool") if value.dtype == "bool" else rounded(result, value.dtype)

    def _fold(
        self, value: Value, kind: str, dims: Sequence[DimExpr], at: At, known: Known, first: Size, stride: int
    ) -> Total:
        bounds = [first, product(map(self.count, dims)), stride]
        return self._join(value, kind, bounds, lambda number: {**at, **self.position(number, dims)}, known)

    def _scattered(self, op: ops.Scatter, value: Value, at: At, known: Known) -> Ssa:
        groups = self._groups[value]
        outer = self.index(0)
        for dim in value.operands[1].type.without(op.dims):
            outer = outer * self.extent(dim) + at[dim]
        start, stop = (self.load(groups.starts, outer, at[op.bins] + more).to_index() for more in range(2))

        def source_at(number: Ssa) -> At:
            return {**at, **self.position(self.load(groups.positions, outer, number).to_index(), op.dims)}

        return self._result(value, op.kind, self._join(value, op.kind, [start, stop, 1], source_at, known))

    def _reduce_row(self, value: Value, known: Known) -> Ssa:
        """Reduce within a row.

        Each thread reduces its elements. Their results are joined in two stages, through shared memory.
        """
        op = value.op
        assert isinstance(op, ops.Reduce)
        accumulator = Accumulator(op.kind, value.dtype)
        total = self._fold(value, op.kind, op.dims, self._row, known, self._lane, self._lanes)
        groups = fitted(math.isqrt(self._lanes), self._lanes)
        first = self.thread - self._lane
        for stage, (start, count, stride) in enumerate(
            [(first + self._lane % groups, self._lanes // groups, groups), (first, groups, 1)]
        ):
            self._partials.store(self.thread + stage * self.threads, to_word(accumulator.result(total)))
            self.barrier()
            total = accumulator.identity(self)
            for number in range(count):
                word = self._partials.load(start + (stage * self.threads + number * stride))
                total = accumulator.join(total, [from_word(word, accumulator.dtype)])
        return self._result(value, op.kind, total)
