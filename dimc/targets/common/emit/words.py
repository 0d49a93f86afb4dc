"""Narrow numbers: float8s, and those in the fields of an int32 word, as `format/panels.py` lays them out."""

from dimc.format.panels import bias_of, steps_per_line
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I32


def from_field(word: Ssa, step: Ssa, bits: int) -> Ssa:
    """Extract from a word the number at this step along the depth, as a float32."""
    field = word.call("arith.shrui", (step % steps_per_line(bits) * bits).to_int32())
    if bits == 16:
        return field.call("arith.shli", 16).convert("arith.bitcast", F32)
    return ((field & field.like(2**bits - 1)) - bias_of(bits)).convert("arith.sitofp", F32)


def from_float8(byte: Ssa) -> Ssa:
    """Widen a finite float8 to float32. No intermediate value is subnormal, since a CPU may flush those."""
    bits = byte.convert("arith.extsi", I32)
    magnitude = bits & bits.like(127)
    normal = (magnitude + (120 << 3)).call("arith.shli", 20).convert("arith.bitcast", F32)
    size = magnitude.compare("lt", 8).select(normal * 2 - 2.0**-6, normal)
    return bits.compare("lt", 0).select(size * -1, size)


def to_field(number: Ssa, position: int, bits: int) -> Ssa:
    """A word that holds only this float32, which must fit its field exactly."""
    if bits == 16:
        field = number.convert("arith.bitcast", I32).call("arith.shrui", 16)
    else:
        field = number.convert("arith.fptosi", I32) + bias_of(bits)
    return field.call("arith.shli", position * bits)
