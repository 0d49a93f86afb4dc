"""Quantizes a contraction's input to int8 or float8 with plain ops, where the target has no kernel for that type."""

from dataclasses import replace

from dimc.format.dtypes import FLOAT8
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.float8 import largest_magnitude, levels_and_scale
from dimc.ir.graph import Block, Value
from dimc.ir.kernels import KernelTable
from dimc.ir.ops.contraction import LANE_WEIGHT, LEAST_RANGE, PAIR_LEVELS, SCALED_TYPES, group_size
from dimc.passes.fuse.fusion import Fusion, Refusal, operand_types
from dimc.passes.fuse.groups import Group
from dimc.passes.fuse.layers import layer_of


class ExpandQuantization(Fusion):
    """Turns a quantized contraction into one in float32, of an input that was quantized and scaled back."""

    def __init__(self, old: Block, kernels: KernelTable, refusals: list[Refusal]) -> None:
        super().__init__(old, kernels, refusals)
        self._parts: dict[DimExpr, tuple[DimExpr, ...]] = {}  # So that layers with one input share its quantization.

    @staticmethod
    def may_change(function: Block) -> bool:
        return not operand_types(function).isdisjoint(SCALED_TYPES)

    def rewrite(self, value: Value) -> Value | None:
        if not isinstance(op := value.op, ops.Dot | ops.SegmentedDot) or op.operand_type not in SCALED_TYPES:
            return super().rewrite(value)
        if layer := layer_of(value):
            bare = layer.fused(Group([value]).region([value]), argmax=False)
            if not self.refusal(bare, [*layer.factors, *layer.index]):
                return super().rewrite(value)
        source, *others = map(self.new, value.operands)
        quantized = (
            self._in_float8(source, *op.dims) if op.operand_type == FLOAT8 else self._quantized(source, op.dims[-1])
        )
        return self.emit(replace(op, operand_type="float32"), quantized, *others)

    def _in_float8(self, value: Value, features: DimExpr) -> Value:
        if isinstance(rename := value.op, ops.Rename) and rename.new == features:  # Siblings share the quantization.
            return self.emit(rename, self._in_float8(value.operands[0], rename.old))
        return self.binary("mul", *levels_and_scale(self, value, largest_magnitude(self, value, features)))

    def _quantized(self, value: Value, features: DimExpr) -> Value:
        """Quantize an input as early as possible.

        A convolution's frames are quantized before its windows are taken, so that those need not reach memory.
        """
        is_first_only = all(features not in each.dims for each in value.operands[1:])
        match value.op, value.operands:
            case ops.Gather(axes), (source, *indices) if is_first_only and features not in axes:
                return self.emit(value.op, self._quantized(source, features), *indices)
            case ops.Select(), (condition, source, Value(op=ops.Constant(fill, ())) as zero) if fill.array == 0:
                if features not in condition.dims:
                    return self.emit(value.op, condition, self._quantized(source, features), zero)
            case ops.Rename(old, new), (source,):
                return self.emit(value.op, self._quantized(source, old if new == features else features))
            case ops.Broadcast(), (source,) if features in source.dims:
                return self.emit(value.op, self._quantized(source, features))
        return self._quantized_in_groups(value, features)

    def _quantized_in_groups(self, value: Value, features: DimExpr) -> Value:
        """Quantize to int8 with plain ops.

        A shard may have groups of fewer than 4 features, whose pairs are then cut short.
        """
        size = group_size([features])
        sizes = [features.size // size, max(size // 4, 1), *(2 if size > stride else 1 for stride in (2, 1))]
        parts = self._parts.setdefault(features, tuple(map(DimExpr, sizes)))
        _, line, lane, member = parts
        groups = self.emit(ops.Split(features, parts), self.cast(value, "float32"))
        squares = self.binary("mul", groups, groups)
        pairs = self.emit(ops.Reduce("sum", (member,)), groups)
        lanes = self.binary("mul", self.emit(ops.Reduce("sum", (line, member)), squares), LANE_WEIGHT)
        bounds = self.binary("max", self.binary("max", squares, self.binary("mul", pairs, pairs)), lanes)
        bound = self.binary("max", self.emit(ops.Reduce("max", (line, lane, member)), bounds), LEAST_RANGE)
        largest = self.emit(ops.Unary("sqrt"), bound)
        stretch = self.binary("div", self.constant(PAIR_LEVELS, "float32"), largest)
        levels = self.emit(ops.Unary("round"), self.binary("mul", groups, stretch))
        quantized = self.binary("mul", levels, self.binary("mul", largest, 1 / PAIR_LEVELS))
        return self.emit(ops.Merge(parts, features), quantized)
