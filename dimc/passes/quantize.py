"""Rounds read-only weights to int8, with a scale for each output channel. Activations stay in float32.

A weight becomes a parameter of whole numbers, and its scale follows the product.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dimc.format.dtypes import Array
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.program import Program
from dimc.ir.rewrite import Rewriter

# A smaller weight costs little, and one with fewer inputs would not outweigh its scales.
_LEAST_SIZE = 4096
_LEAST_DEPTH = 16
_LEVELS = 127


def quantize(program: Program, weights: Mapping[str, Array], dtype: str = "int8") -> tuple[Program, dict[str, Array]]:
    """`dtype` holds the whole numbers: float32 for a target that has no int8."""
    scales = _scales(program)
    values = dict(weights)
    parameters = program.parameters()
    for name, scale in list(scales.items()):
        if name not in weights:
            continue
        weight = weights[name].astype(np.float32)
        dims = parameters[name].dims
        axes = tuple(axis for axis, dim in enumerate(dims) if dim not in scale.dims)
        step = np.abs(weight).max(axes, keepdims=True) / np.float32(_LEVELS)
        if not np.isfinite(step).all():
            del scales[name]
            continue
        values[name] = np.rint(weight / np.where(step > 0, step, 1)).clip(-_LEVELS, _LEVELS).astype(np.int8)
        values[scale.name] = step.squeeze(axes)
    return program.map(lambda body: _Quantize(body, scales, dtype).run()), values


def _scales(program: Program) -> dict[str, ops.ReadParameter]:
    """For each weight of a contraction, the parameter of its scales. The first contraction picks the channels."""
    scales: dict[str, ops.ReadParameter] = {}
    written = program.written_parameters()
    for value in program.values():
        for operand in value.operands if isinstance(value.op, ops.Dot) else ():
            if isinstance(op := operand.op, ops.ReadParameter) and op.dtype == "float32" and op.name not in written:
                channels = tuple(dim for dim in op.dims if dim in value.dims)
                if _size(op.dims) >= max(_LEAST_SIZE, _LEAST_DEPTH * _size(channels)):
                    scales.setdefault(op.name, ops.ReadParameter(f"{op.name}:scale", channels, "float32"))
    return scales


def _size(dims: tuple[DimExpr, ...]) -> int:
    return math.prod(dim.size for dim in dims)


class _Quantize(Rewriter):
    def __init__(self, old: Block, scales: Mapping[str, ops.ReadParameter], dtype: str) -> None:
        super().__init__(old)
        self._scales = scales
        self._dtype = dtype

    def _levels(self, weight: Value) -> Value:
        assert isinstance(weight.op, ops.ReadParameter)
        return self.emit(replace(weight.op, dtype=self._dtype))

    def _scaled(self, levels: Value, scale: Value) -> Value:
        return self.binary(
            "mul", levels if levels.dtype == "float32" else self.emit(ops.Cast("float32"), levels), scale
        )

    def _scale(self, value: Value) -> Value | None:
        scale = self._scales.get(value.op.name) if isinstance(value.op, ops.ReadParameter) else None
        return self.emit(scale) if scale else None

    def rewrite(self, value: Value) -> Value | None:
        if scale := self._scale(value):  # For whatever reads the weight in another way.
            return self._scaled(self._levels(value), scale)
        operands = [*map(self.new, value.operands)]
        for position, operand in enumerate(value.operands if isinstance(value.op, ops.Dot | ops.Gather) else ()):
            if not (scale := self._scale(operand)):
                continue
            if isinstance(value.op, ops.Gather):
                at = {dim: index for dim, index in zip(value.op.axes, operands[1:], strict=True) if dim in scale.dims}
                scale = self.emit(ops.Gather(tuple(at)), scale, *at.values()) if at else scale
            elif not set(scale.dims) <= set(value.dims):
                continue
            operands[position] = self._levels(operand)
            return self._scaled(self.emit(value.op, *operands), scale)
        return self.emit(value.op, *operands)
