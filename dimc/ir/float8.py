"""Quantizes a contraction's input to float8, in plain ops."""

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.contraction import LARGEST_FLOAT8, LEAST_RANGE


def largest_magnitude(build: Builder, value: Value, features: DimExpr) -> Value:
    magnitudes = build.emit(ops.Unary("abs"), build.cast(value, "float32"))
    return build.binary("max", build.emit(ops.Reduce("max", (features,)), magnitudes), LEAST_RANGE)


def levels_and_scale(build: Builder, value: Value, largest: Value) -> tuple[Value, Value]:
    """Quantize a value to float8 with plain ops.

    No op reads a float's exponent, so a bisection finds the step between the float8s of each element's magnitude.
    """
    stretch = build.binary("div", build.constant(LARGEST_FLOAT8, "float32"), largest)
    stretched = build.binary("mul", build.cast(value, "float32"), stretch)
    eighth = build.binary("mul", build.emit(ops.Unary("abs"), stretched), 1 / 8)
    step = build.constant(2.0**-9, "float32")
    for factor in (2.0**8, 2.0**4, 2.0**2, 2.0):
        larger = build.binary("mul", step, factor)
        step = build.emit(ops.Select(), build.emit(ops.Compare("ge"), eighth, larger), larger, step)
    levels = build.binary("mul", build.emit(ops.Unary("round"), build.binary("div", stretched, step)), step)
    return levels, build.binary("mul", largest, 1 / LARGEST_FLOAT8)
