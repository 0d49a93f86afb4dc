"""The exponential of the attention kernels."""

import numpy as np

from dimc.targets.code import Ssa

# 2**x on [-1/2, 1/2], from the highest power down: a Chebyshev interpolant, good to float32's last bit.
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 6, [-0.5, 0.5]).convert(kind=np.polynomial.Polynomial).coef[::-1]


def exp2(x: Ssa) -> Ssa:
    """2**x for x <= 0. It keeps NaN, and is 0 from -127 down, where slow subnormal numbers would begin."""
    x = x.compare("lt", -126).select(x.like(-127), x)
    # Adding this rounds x to a whole number, and leaves that plus float32's exponent bias in the lowest bits.
    rounder = 1.5 * 2**23 + 127
    shifted = x + rounder
    fraction = x - (shifted - rounder)
    power = x.like(_EXP2[0])
    for coefficient in _EXP2[1:]:
        power = power.fma(fraction, coefficient)
    return power * shifted.convert("arith.bitcast", "i32").call("arith.shli", 23).convert("arith.bitcast", "f32")
