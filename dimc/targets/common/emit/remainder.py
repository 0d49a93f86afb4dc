"""The exact remainder of floats, by long division of their significands."""

import math
from collections.abc import Sequence

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I32, I64


def exact_remainder(a: Ssa, b: Ssa) -> Ssa:
    """C's `fmod` of float32 or float64, for any quotient."""
    word, word_bits, digits = (I32, 32, 23) if a.element == F32 else (I64, 64, 52)
    spare_bits = word_bits - digits - 2  # A significand can be shifted this far and stay positive.

    def parts(magnitude: Ssa) -> tuple[Ssa, Ssa]:
        """Split a float into its significand, as an integer, and its biased exponent."""
        bits = magnitude.convert("arith.bitcast", word)
        exponent = bits.call("arith.shrui", digits).max(1)
        return bits - (exponent - 1).call("arith.shli", digits), exponent

    magnitude = a.call("math.absf")
    modulus = b.call("math.absf")
    dividend, high = parts(magnitude)
    divisor, low = parts(modulus)
    divisor = divisor.max(1)
    distance = (high - low).max(0).to_index()

    def step(done: Ssa, rest: Sequence[Ssa]) -> list[Ssa]:
        shift = (distance - done).min(spare_bits).convert("arith.index_cast", word)
        return [rest[0].call("arith.shli", shift) % divisor]

    (significand,) = a.code.fori_loop(0, distance, spare_bits, [dividend % divisor], step)
    scale = low.call("arith.shli", digits).convert("arith.bitcast", a.element)
    rest = significand.convert("arith.sitofp", a.element) * 2.0**-digits * scale
    signed = a.compare("lt", 0).select(rest * -1, rest)
    is_defined = magnitude.compare("lt", math.inf) & modulus.compare("gt", 0)
    return is_defined.select(magnitude.compare("lt", modulus).select(a, signed), math.nan)
