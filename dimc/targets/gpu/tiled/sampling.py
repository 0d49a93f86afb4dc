"""The sampling kernel.

The logits are [row, token], the options [row, field], and the result is [row]. A workgroup takes one row, and works on
a padded copy of it. A thread reads and writes only its own tokens of that:

    for each of the thread's tokens: copy the logits, with -inf for those that the row's constraint forbids
    apply the penalties and biases to the copy
    for each pass of `targets/common/sampling`: reduce the copy in each thread, and join the threads in shared memory
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.sampling import RowOfLogits, Step, is_allowed, sampled_token
from dimc.targets.gpu.launching import fitted
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.workgroup import SharedScalars, Workgroup
from dimc.targets.iree.lowering.functions import Lowering

_UNROLL = 8  # Loads overlap, and the loops end before lavapipe cuts them short.
_FEWEST_THREADS = 32


@dataclass
class _RowInThreads(RowOfLogits):
    """A row of logits that the threads of a workgroup share."""

    code: Workgroup
    logits: Strided
    width: int
    options: Strided
    edits: Strided
    shared: SharedScalars

    def option(self, field: int) -> Ssa:
        return self.code.load(self.options, self.code.number, field)

    def edit(self, line: Ssa, field: int) -> Ssa:
        return self.code.load(self.edits, line, field)

    def change(self, token: Ssa, changed: Callable[[Ssa], Ssa]) -> None:
        kernel = self.code
        with kernel.when((token % kernel.threads).compare("eq", kernel.thread)):
            kernel.store(self.logits, changed(kernel.load(self.logits, kernel.number, token)), kernel.number, token)

    def own_tokens(self, first: Ssa) -> list[Ssa]:
        return [first + self.code.thread + number * self.code.threads for number in range(_UNROLL)]

    def fold(self, initial: Sequence[float], step: Step) -> Sequence[Ssa]:
        kernel = self.code

        def some_tokens(first: Ssa, so_far: Sequence[Ssa]) -> Sequence[Ssa]:
            for logit, token in [(kernel.load(self.logits, kernel.number, at), at) for at in self.own_tokens(first)]:
                so_far = step(logit, token.to_int32(), so_far)
            return so_far

        state = [kernel.constant(each, F32) for each in initial]
        return kernel.fori_loop(0, self.width, _UNROLL * kernel.threads, state, some_tokens)

    def across(self, combine: Callable[[Ssa, Ssa], Ssa], by_lane: Ssa) -> Ssa:
        """Join a value across the workgroup's threads.

        Each thread joins a line of a square of them, and then a column of those lines.
        """
        kernel = self.code
        side = 1 << (kernel.threads.bit_length() // 2)
        for first, step, count in ((kernel.thread % side, side, kernel.threads // side), (kernel.index(0), 1, side)):
            self.shared.store(kernel.thread, by_lane)
            kernel.barrier()
            by_lane = self.shared.load(first)
            for number in range(1, count):
                by_lane = combine(by_lane, self.shared.load(first + number * step))
            kernel.barrier()
        return by_lane


def lower(most_threads: int, low: Lowering, op: ops.Sample, value: Value) -> SsaTensor:
    host = low.code
    rows = value.dims
    vocab = op.vocab.size
    kernel = Workgroup(low, "sample", fitted(vocab // _UNROLL, most_threads, _FEWEST_THREADS))
    step = _UNROLL * kernel.threads
    width = DimExpr(-(-vocab // step) * step)
    layouts = (rows, [op.vocab]), (rows, [op.fields]), (op.edits[:1], op.edits[1:]), (rows, op.limits)
    logits, options, edits, *limits = (
        Strided.of(low, each, *axes) for each, axes in zip(value.operands, layouts, strict=False)
    )
    out = Strided.output(host, rows, "int32", rows)
    copy = Strided.output(host, [*rows, width], "float32", rows, [width])
    own = _RowInThreads(kernel, copy, width.size, options, edits, kernel.shared_scalars(kernel.threads))
    with kernel.loop(0, width.size, step) as first:
        loaded = [(kernel.load(logits, kernel.number, at.min(vocab - 1)), at) for at in own.own_tokens(first)]
        for logit, token in loaded:
            is_token = token.compare("lt", vocab)
            for each in limits:
                is_token &= is_allowed(
                    kernel.load(each, kernel.number, token.min(vocab - 1) // 32 + 1), token.to_int32()
                )
            kernel.store(copy, is_token.select(logit, -math.inf), kernel.number, token)
    token = sampled_token(own, vocab, kernel.load(limits[0], kernel.number, 0) if limits else None)
    with kernel.when(kernel.thread.compare("eq", 0)):
        kernel.store(out, token, kernel.number)
    return kernel.dispatch_into(host.size(*rows), [out, copy])[0]
