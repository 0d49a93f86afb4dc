"""Where the linear kernel finds its weight: in panels of floats or of words, which are stored or made at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from dimc.format.panels import steps_per_line
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.contraction import GROUP_SIZE, group_size
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.rounding import as_factor
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.common.emit.words import to_field
from dimc.targets.common.storage import PanelRules
from dimc.targets.cpu.kernels.amx.instructions import SIDE
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.places import as_multiplied
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.lowering.functions import Lowering

SMALLEST_GROUP = 8  # The fewest features in a group of an input that is packed into words.


def multiplies_pairs(machine: Machine, op: ops.FusedLinear) -> bool:
    """Whether the layer takes its input in words of two bfloat16s."""
    is_possible = machine.takes_amx(op) or (machine.dot_product(16) is not None and op.operand_type == "bfloat16")
    return is_possible and group_size(op.weight_dims) >= SMALLEST_GROUP


def _takes_pairs(machine: Machine, op: ops.FusedLinear) -> bool:
    """Return whether the weight is stored as pairs of bfloat16.

    AMX loads a weight in place only if it ends with a whole step.
    """
    if machine.takes_amx(op):
        return math.prod(dim.size for dim in op.weight_dims) % SIDE == 0
    return multiplies_pairs(machine, op)


def _level_bits(op: ops.FusedLinear) -> int:
    return 0 if op.operand_type != "int8" else 4 if op.has_group_scales else 8


def tile_of(machine: Machine, op: ops.FusedLinear, columns: int) -> RegisterTile:
    """Choose a layer's register tile. The panels of experts are stored only if none needs padding."""
    if machine.takes_amx(op):
        return machine.amx_tile()
    bits = _level_bits(op)
    has_experts = bool(op.experts)
    return machine.integer_tile(columns, bits, has_experts) if bits else machine.linear_tile(columns, has_experts)


def panel_rules(machine: Machine) -> PanelRules:
    return PanelRules(lambda op, columns, *_: tile_of(machine, op, columns).width, lambda op: _takes_pairs(machine, op))


def weight_bits(machine: Machine, low: Lowering, layer: Value) -> int:
    """Return the bits of each number in a word, or 0 if the kernel multiplies float32."""
    assert isinstance(layer.op, ops.FusedLinear)
    if stored := low.module.storage.panels_for(layer, layer.operands[1]):
        return stored.buffer.bits
    return 16 if _takes_pairs(machine, layer.op) else _level_bits(layer.op)


@dataclass(frozen=True)
class RightFactor:
    """The weight of a linear layer, in panels.

    `lines` is the length of a panel. `by_group` has the panels of any scales and zero points, with a line per group.
    """

    memory: Memory
    bits: int
    lines: int
    by_group: Sequence[Memory]

    @classmethod
    def of(cls, kernel: Kernel, op: ops.FusedLinear, layer: Value, width: int) -> RightFactor:
        """Find a layer's stored panels, or pack them at run time."""
        low = kernel.low
        weight, *by_group = op.matrices(layer.operands)
        bits = weight_bits(kernel.machine, low, layer)

        def panels(matrix: Value, bits: int) -> Memory:
            if stored := low.module.storage.panels_for(layer, matrix):
                return kernel.input(low.load(stored.buffer)) + stored.offset
            depth_dims = [matrix.dims[weight.dims.index(dim)] for dim in op.weight_dims]
            ordered = low.code.arrange(low[matrix], [*depth_dims, *op.experts, *op.columns(weight.type)])
            factor = as_factor(low.code, ordered, op)
            return kernel.input(_repack(low.code, factor, len(depth_dims), op.blocks, width, bits))

        memory = panels(weight, bits)
        memory = memory if bits else as_multiplied(memory, op)
        lines = math.prod(dim.size for dim in op.weight_dims) // steps_per_line(bits)
        return cls(memory, bits, lines, [panels(each, 0) for each in by_group])

    def from_column(self, column: Ssa) -> RightFactor:
        """Skip the panels before `column`, which is the first column of a panel."""
        groups = self.lines * steps_per_line(self.bits) // GROUP_SIZE
        return replace(
            self, memory=self.memory + column * self.lines, by_group=[each + column * groups for each in self.by_group]
        )


def _repack(code: TensorCode, weight: SsaTensor, depth_rank: int, groups: int, width: int, bits: int) -> SsaTensor:
    """Pack a weight into panels at run time.

    That is for a weight that is computed, trained or stored for another layer, or whose groups fill no whole panels.
    """
    depth = math.prod(dim.size for dim in weight.dims[:depth_rank])
    columns = math.prod(dim.size for dim in weight.dims[depth_rank:])
    matrix = code.stablehlo("reshape", [weight], [DimExpr(depth), DimExpr(columns)], "float32")
    group_columns = columns // groups
    group_panels = -(-group_columns // width)
    steps = steps_per_line(bits)
    panel, line, within = map(DimExpr, (groups * group_panels, depth // steps, width))

    def element(position: Position, _: Sequence[Ssa]) -> Ssa:
        own = (position(panel) % group_panels * width + position(within)).min(group_columns - 1)
        column = position(panel) // group_panels * group_columns + own
        numbers = [code.element(matrix, [position(line) * steps + step, column]) for step in range(steps)]
        if not bits:
            return numbers[0]
        return reduce(Ssa.__or__, (to_field(number, step, bits) for step, number in enumerate(numbers)))

    return code.generate([panel, line, within], "int32" if bits else "float32", [], element)
