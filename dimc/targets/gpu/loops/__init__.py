"""Counted loops on a GPU. The host knows how many steps there can be, and so need not wait for each.

If a step stays within its rows, one kernel runs all steps. Otherwise the host launches the kernels of each step.
"""

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.gpu.loops import host_steps, row_scan
from dimc.targets.gpu.loops.row_plan import plan_rows
from dimc.targets.gpu.loops.step import DeviceLimits, Step
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules import RULES

__all__ = ["DeviceLimits", "lower_while"]


def lower_while(limits: DeviceLimits, low: Lowering, op: ops.While, value: Value) -> None:
    if not op.steps:
        RULES[ops.While](low, op, value)
        return
    step = Step(low, op, value, limits)
    if plan := plan_rows(step):
        row_scan.lower(plan)
    else:
        host_steps.lower(step)
