"""The sampling kernel.

The logits are [row, token], the options [row, field], and the result is [row]. A workgroup takes one row, and works on
a copy of it that is padded to whole vectors:

    for each vector of tokens: copy the logits, with -inf for those that the row's constraint forbids
    apply the penalties and biases to the copy
    for each pass of `targets/common/sampling`: reduce the copy in each lane, and join the lanes
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.sampling import RowOfLogits, Step, is_allowed, sampled_token
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount


@dataclass
class _RowInVectors(RowOfLogits):
    code: Kernel
    logits: Memory
    width: int
    options: Memory
    edits: Memory
    edit_fields: int

    def option(self, field: int) -> Ssa:
        return (self.options + field).scalar()

    def edit(self, line: Ssa, field: int) -> Ssa:
        return (self.edits + line * self.edit_fields + field).scalar()

    def change(self, token: Ssa, changed: Callable[[Ssa], Ssa]) -> None:
        (self.logits + token).set_scalar(changed((self.logits + token).scalar()))

    def fold(self, initial: Sequence[float], step: Step) -> Sequence[Ssa]:
        def one_vector(at: Ssa, so_far: Sequence[Ssa]) -> Sequence[Ssa]:
            return step((self.logits + at).vector(), self.code.lane_numbers(at), so_far)

        return self.code.fori_loop(0, self.width, self.logits.lanes, [*map(self.code.splat, initial)], one_vector)

    def across(self, combine: Callable[[Ssa, Ssa], Ssa], by_lane: Ssa) -> Ssa:
        return self.code.first_lane(self.code.in_every_lane(combine, by_lane))


def lower(machine: Machine, low: Lowering, op: ops.Sample, value: Value) -> SsaTensor:
    host = low.code
    (rows,) = value.dims
    vocab = op.vocab.size
    width = -(-vocab // machine.lanes) * machine.lanes
    kernel = Kernel(low, machine, "sample")
    layouts = [rows, op.vocab], [rows, op.fields], op.edits, [rows, *op.limits]
    logits, options, edits, *tables = (
        kernel.input(host.arrange(*each)) for each in zip(low.operands(value), layouts, strict=False)
    )
    row = kernel.workgroup(0)
    limits = tables[0] + row * op.limits[0].size if tables else None
    out = kernel.output([rows], "int32")
    copy = kernel.output([rows, DimExpr(width)]) + row * width
    with kernel.loop(0, width, machine.lanes) as at:
        is_token = kernel.first_lanes(kernel.index(vocab) - at)
        loaded = (logits + row * vocab + at).vector(is_token)
        if limits:
            is_token &= is_allowed((limits + 1 + at // 32).scalar(), kernel.lane_numbers(at))
        (copy + at).set_vector(is_token.select(loaded, -math.inf))
    own = _RowInVectors(kernel, copy, width, options + row * op.fields.size, edits, op.edits[1].size)
    (out + row).set_scalar(sampled_token(own, vocab, limits.scalar() if limits else None))
    return kernel.dispatch([host.size(rows)], Amount(1, [rows, op.vocab]))
