"""Online softmax, in which keys pass in blocks under a running maximum."""

import math
from collections.abc import Sequence

import numpy as np

from dimc.targets.common.emit.code import Code, Size, Ssa
from dimc.targets.common.emit.summation import LONGEST_CHAIN, Body

LOG2_E = math.log2(math.e)
# The maximum starts finite, so that a block of scores that are all -inf weighs 0 rather than NaN.
FIRST_MAXIMUM = float(np.finfo(np.float32).min)
# Where there may be very many keys, each span of this many is summed on its own.
KEY_SPAN = LONGEST_CHAIN


def loop_over_keys(
    code: Code, first: Size, end: Ssa, step: int, initial: Sequence[Ssa], body: Body, *, is_long: bool
) -> list[Ssa]:
    """Emit a loop over keys, like `Code.fori_loop`.

    Its state is the largest score so far, and then sums that are scaled down when that grows.
    """
    if not is_long:
        return code.fori_loop(first, end, step, initial, body)

    def add_span(start: Ssa, state: Sequence[Ssa]) -> list[Ssa]:
        old_largest, *totals = state
        largest, *sums = code.fori_loop(start, (start + KEY_SPAN).min(end), step, [old_largest, *initial[1:]], body)
        decay = (old_largest - largest).call("math.exp")
        return [largest, *(total * decay + each for total, each in zip(totals, sums, strict=True))]

    return code.fori_loop(first, end, KEY_SPAN, initial, add_span)
