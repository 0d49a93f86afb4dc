"""Quantizes the read-only weights of contractions to few bits, and marks the contractions that quantize their inputs.

A weight becomes a parameter of levels, and each output channel's scale follows the product.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dimc.errors import DimcError
from dimc.format.dtypes import FLOAT8, Array
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value, postorder
from dimc.ir.ops.contraction import GROUP_SIZE, group_size
from dimc.ir.program import Program
from dimc.ir.rewrite import Rewriter
from dimc.passes.quantize.lazily import quantized_lazily
from dimc.passes.quantize.levels import to_4_bits, to_8_bits, to_float8
from dimc.support.lazy_weights import Weight, is_finite

# A smaller weight costs little, and one with fewer inputs would not outweigh its scales.
_LEAST_SIZE = 4096
_LEAST_DEPTH = 16
_SMALLEST_GROUP = 16


@dataclass(frozen=True)
class WeightFormat:
    bits: int
    input_type: str | None  # To which a layer quantizes its input, in place of the precision.
    kept_types: Sequence[str] = ()  # The precisions that serve as well.


FORMATS = {
    "int8": WeightFormat(8, None),
    "w8a8": WeightFormat(8, "int8"),
    "int4": WeightFormat(4, "int8"),
    "fp8": WeightFormat(8, FLOAT8),
}


@dataclass(frozen=True)
class _Quantized:
    """The parameters that join a weight's levels. In 4 bits, `grouping` splits the last of the `depth` dims."""

    depth: Sequence[DimExpr]
    scale: ops.ReadParameter
    grouping: ops.Split | None = None
    by_group: Sequence[ops.ReadParameter] = ()  # The scales and the zero points.
    is_float8: bool = False
    grouped_axes: Sequence[int] = ()  # Those along which 8-bit levels may meet groups of int8 inputs.

    @property
    def quantizer(self) -> Callable[[Array, Sequence[int]], Sequence[Array]]:
        if self.is_float8:
            return to_float8
        return to_4_bits if self.grouping else partial(to_8_bits, grouped=self.grouped_axes)


def quantize(
    program: Program,
    weights: Mapping[str, Weight],
    kind: str = "int8",
    dtype: str = "int8",
    input_types: Mapping[str, Sequence[str]] | None = None,
) -> tuple[Program, dict[str, Weight]]:
    """Quantize a program's weights, and return the new program and weights.

    `dtype` holds the integers: float32 for a target that has no int8.

    For some kinds, a target may name `input_types` in place of int8. A layer takes the first, unless it has another.
    """
    if not isinstance(kind, str) or kind not in FORMATS:
        raise DimcError(f'quantize takes "int8", "w8a8", "int4" or "fp8", not {kind!r}')
    format = FORMATS[kind]
    plans = _plans(program, format, dtype)
    if own := (input_types or {}).get(kind):
        format = WeightFormat(format.bits, own[0], own)
    values = dict(weights)
    parameters = program.parameters()
    for name, plan in list(plans.items()):
        if name not in weights:
            continue
        if not is_finite(weights[name]):
            del plans[name]
            continue
        values |= quantized_lazily(
            plan.quantizer, weights[name], plan.depth, [parameters[name], plan.scale, *plan.by_group]
        )
    return program.map(lambda body: _Quantize(body, plans, format, dtype).run()), values


def _plans(program: Program, format: WeightFormat, dtype: str) -> dict[str, _Quantized]:
    """Plan how each weight is quantized. The first contraction of a weight picks its channels."""
    plans: dict[str, _Quantized] = {}
    exact = program.written_parameters() | _routers(program)
    depths = _depths(program)
    groupings: dict[DimExpr, ops.Split] = {}
    for value in program.values():
        for operand in _weights(value).values():
            op = operand.op
            if not isinstance(op, ops.ReadParameter) or op.dtype != "float32" or op.name in exact or op.name in plans:
                continue
            channels = _channels(value, operand)
            if _size(op.dims) < max(_LEAST_SIZE, _LEAST_DEPTH * _size(channels)):
                continue
            plan = _Quantized(
                operand.type.without(channels), ops.ReadParameter(f"{op.name}:scale", channels, "float32")
            )
            # What is read in other ways too, as a tied embedding is, keeps 8-bit integers.
            depth, *others = depths[op.name]
            if format.bits == 4 and depth and not others and depth[-1].size % GROUP_SIZE == 0:
                grouping = groupings.setdefault(depth[-1], _grouping(depth[-1]))
                dims = operand.type.replace(depth[-1:], grouping.parts[:1]).dims
                by_group = [ops.ReadParameter(f"{op.name}:{each}", dims, dtype) for each in ("group_scale", "zero")]
                plan = _Quantized(depth, plan.scale, grouping, by_group)
            # A window of a convolution would need a scale of its own.
            if format.input_type == FLOAT8 and len(depth) == 1 and not others:
                plan = replace(plan, is_float8=group_size(depth) >= _SMALLEST_GROUP)
            if format.input_type == "int8":
                grouped = {each[-1] for each in depths[op.name] if each} - set(channels)
                plan = replace(plan, grouped_axes=[axis for axis, dim in enumerate(op.dims) if dim in grouped])
            plans[op.name] = plan
    return plans


def _weights(value: Value) -> dict[int, Value]:
    """The operands of a product that may be its weight, by their positions."""
    if isinstance(value.op, ops.SegmentedDot):
        return {1: value.operands[1]}
    return dict(enumerate(value.operands)) if isinstance(value.op, ops.Dot) else {}


def _channels(product: Value, weight: Value) -> tuple[DimExpr, ...]:
    assert isinstance(product.op, ops.Dot | ops.SegmentedDot)
    return weight.type.without(product.op.dims)


def _routers(program: Program) -> set[str]:
    """The weights whose products choose experts. They are small, and a slight error in one changes the choice."""
    indices = {value.operands[2] for value in program.values() if isinstance(value.op, ops.SegmentedDot)}
    steps = (
        step for index in indices for step in postorder(index, lambda each: () if _weights(each) else each.operands)
    )
    return {
        each.op.name for step in steps for each in _weights(step).values() if isinstance(each.op, ops.ReadParameter)
    }


def _depths(program: Program) -> dict[str, set[tuple[DimExpr, ...]]]:
    """Return, for each parameter, the dims that linear layers contract, and no dims for any other use."""
    depths: dict[str, set[tuple[DimExpr, ...]]] = defaultdict(set)
    for body in program.functions.values():
        for value in body.walk():
            if isinstance(value.op, ops.ReadParameter):
                depths[value.op.name].update(map(_linear_depth, body.users[value]), [()] * body.returned[value])
    return depths


def _linear_depth(value: Value) -> tuple[DimExpr, ...]:
    if isinstance(value.op, ops.SegmentedDot):
        return value.op.dims
    if not isinstance(value.op, ops.Dot):
        return ()
    shared, *_ = value.op.groups(*(operand.dims for operand in value.operands))
    is_ragged_over_them = any(set(dim.over) & set(value.op.dims) for dim in value.dims)
    return () if shared or is_ragged_over_them else value.op.dims


def _grouping(dim: DimExpr) -> ops.Split:
    groups = DimExpr(dim.size // GROUP_SIZE, name=f"{dim.name}_groups")
    return ops.Split(dim, (groups, DimExpr(GROUP_SIZE, name=f"{dim.name}_in_group")))


def _size(dims: tuple[DimExpr, ...]) -> int:
    return math.prod(dim.size for dim in dims)


class _Quantize(Rewriter):
    """Replaces each planned weight with its levels, and scales the product or gather that reads it."""

    def __init__(self, old: Block, plans: Mapping[str, _Quantized], format: WeightFormat, dtype: str) -> None:
        super().__init__(old)
        self._plans = plans
        self._format = format
        self._dtype = dtype

    def _plan(self, value: Value) -> _Quantized | None:
        return self._plans.get(value.op.name) if isinstance(value.op, ops.ReadParameter) else None

    def _unscaled(self, weight: Value, plan: _Quantized) -> Value:
        """The levels that the channels' scales multiply."""
        assert isinstance(weight.op, ops.ReadParameter)
        levels = self.emit(weight.op if plan.is_float8 else replace(weight.op, dtype=self._dtype))
        if not plan.grouping:
            return levels
        scales, zero_points = (self.cast(self.emit(each), "float32") for each in plan.by_group)
        steps = self.binary("sub", self.cast(self.emit(plan.grouping, levels), "float32"), zero_points)
        return self.emit(ops.Merge(plan.grouping.parts, plan.grouping.whole), self.binary("mul", steps, scales))

    def _scaled(self, unscaled: Value, scale: Value) -> Value:
        return self.binary("mul", self.cast(unscaled, "float32"), scale)

    def rewrite(self, value: Value) -> Value | None:
        if plan := self._plan(value):  # For whatever reads the weight in another way.
            return self._scaled(self._unscaled(value, plan), self.emit(plan.scale))
        operands = [*map(self.new, value.operands)]
        if isinstance(value.op, ops.Gather) and (plan := self._plan(value.operands[0])):
            return self._gather(value.op, self._unscaled(value.operands[0], plan), self.emit(plan.scale), operands[1:])
        for position, operand in _weights(value).items():
            if (plan := self._plan(operand)) and set(plan.scale.dims) <= set(_channels(value, operand)):
                operands[position] = self._unscaled(operand, plan)
                product = self._product(value, operands, position, plan)
                scale = self.emit(plan.scale)
                if isinstance(value.op, ops.SegmentedDot) and value.op.experts in scale.dims:
                    scale = self.emit(ops.Gather((value.op.experts,)), scale, operands[2])
                return self._scaled(product, scale)
        return self.emit(value.op, *operands)

    def _gather(self, op: ops.Gather, levels: Value, scale: Value, indices: Sequence[Value]) -> Value:
        at = {dim: index for dim, index in zip(op.axes, indices, strict=True) if dim in scale.dims}
        scale = self.emit(ops.Gather(tuple(at)), scale, *at.values()) if at else scale
        return self._scaled(self.emit(op, levels, *indices), scale)

    def _product(self, old: Value, factors: Sequence[Value], weight: int, plan: _Quantized) -> Value:
        assert isinstance(old.op, ops.Dot | ops.SegmentedDot)
        depth = _linear_depth(old)
        input_type = self._format.input_type
        if (input_type == FLOAT8 and not plan.is_float8) or old.op.operand_type in self._format.kept_types:
            input_type = None
        if not input_type or not depth or group_size(depth) < _SMALLEST_GROUP:
            return self.emit(old.op, *factors)
        return self.emit(replace(old.op, operand_type=input_type), factors[1 - weight], factors[weight], *factors[2:])
