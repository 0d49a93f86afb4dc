"""Range reduction for float32 sines and cosines. IREE's lose a digit for each digit of the angle."""

import math
from collections.abc import Sequence

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I32
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode

_SMALL = 8192.0
# The binary digits of 1 / (2 pi), from 32 places before the point.
_INVERSE_TAU = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)


def bounded_wave(code: TensorCode, name: str, angle: SsaTensor) -> SsaTensor:
    """Emit the sine or the cosine of a float32 angle, after reducing that to about one turn."""
    large = code.generate(angle.dims, "float32", [angle], lambda _, given: _payne_hanek(given[0]))
    size = code.map("abs", angle)
    is_large = code.map("and", code.compare("ge", size, _SMALL), code.compare("lt", size, math.inf))
    return code.map(name, code.select(is_large, large, _cody_waite(code, angle)))


def _cody_waite(code: TensorCode, angle: SsaTensor) -> SsaTensor:
    """Reduce an angle by subtracting 2 pi in pieces of few bits, whose products with a few turns are exact."""
    turns = code.map("round_nearest_even", code.map("multiply", angle, 1 / math.tau))
    rest = math.tau
    for bits in (9, 21, 60):
        piece = math.floor(rest * 2**bits) / 2**bits
        angle = code.map("subtract", angle, code.map("multiply", turns, piece))
        rest -= piece
    return angle


def _payne_hanek(angle: Ssa) -> Ssa:
    """Reduce an angle by multiplying its significand by those digits of 1 / (2 pi) that give a fraction of a turn."""
    bits = angle.convert("arith.bitcast", I32)
    significand = (bits & bits.like(2**23 - 1)) | bits.like(2**23)
    exponent = (bits.call("arith.shrui", 23) & bits.like(255)) - 150
    place = (exponent + 32).max(0)
    word = place.call("arith.shrui", 5)
    shift = place & bits.like(31)
    first = _element(_INVERSE_TAU[0 : 0 + 5], word)
    second = _element(_INVERSE_TAU[1 : 1 + 5], word)
    third = _element(_INVERSE_TAU[2 : 2 + 5], word)
    high = _funnel_shift(first, second, shift)
    low = _funnel_shift(second, third, shift)
    carried = significand.convert("arith.sitofp", F32) * low.call("arith.shrui", 8).convert("arith.sitofp", F32)
    # In units of 2**-32 turns, so whole turns wrap away.
    phase = significand * high + (carried * 2.0**-24).convert("arith.fptosi", I32)
    reduced = phase.convert("arith.sitofp", F32) * (math.tau / 2**32)
    return bits.compare("lt", 0).select(reduced * -1, reduced)


def _element(words: Sequence[int], index: Ssa) -> Ssa:
    signed = [word - 2**32 if word >= 2**31 else word for word in words]
    chosen = index.like(signed[0])
    for position, word in enumerate(signed[1:], 1):
        chosen = index.compare("eq", position).select(index.like(word), chosen)
    return chosen


def _funnel_shift(high: Ssa, low: Ssa, shift: Ssa) -> Ssa:
    """Shift two words as one, in two steps, since a shift by 32 is undefined."""
    return high.call("arith.shli", shift) | low.call("arith.shrui", 1).call("arith.shrui", shift.like(31) - shift)
