"""Finds the nucleus of a distribution by bisection, which takes linear time on every target and needs no sort."""

import math

from dimc.frontend.core.arithmetic import broadcasting, maximum, where
from dimc.frontend.core.creation import cast, convert_to_tensor
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.index_arithmetic import positions
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.reductions import reduce_sum
from dimc.frontend.functional.shape import replace_dim

_EXPONENT_BITS = 6  # No noise lifts a class of less than 2**-63 above the likeliest.
_MANTISSA_BITS = 23
_MOST_CLASSES = 2**24  # Whose positions float32 tells apart.


@broadcasting()
def nucleus_bias(probs: Tensor, axis: Dim, p: float | Tensor) -> Tensor:
    """Return 0 for the fewest likeliest classes whose probabilities exceed `p`, and -inf for the others.

    Among equally likely classes, the earlier ones are kept. The least kept probability is found bit by bit, and then
    the last kept position among the classes that have it.
    """
    # Under another name, the probabilities are not computed again in each pass of the one kernel that follows.
    probs, classes = replace_dim(cast(probs, "float32"), in_dim=axis)
    wanted = maximum(cast(convert_to_tensor(p), "float32"), 0.0)
    position = cast(positions(classes), "float32")

    def exceeds(is_counted: Tensor) -> Tensor:
        return reduce_sum(where(is_counted, probs, 0.0), axis=classes) > wanted

    least = convert_to_tensor(2.0 ** (1 - 2**_EXPONENT_BITS))
    for bit in reversed(range(_EXPONENT_BITS)):
        higher = least * 2.0**2**bit
        least = where(exceeds(probs >= higher), higher, least)
    power = least
    for bit in range(1, _MANTISSA_BITS + 1):
        higher = least + power * 2.0**-bit
        least = where(exceeds(probs >= higher), higher, least)

    last = least * 0  # By row, like all else in that kernel.
    for bit in reversed(range(((axis.dimension or axis.max or _MOST_CLASSES) - 1).bit_length())):
        later = last + 2.0**bit
        last = where(exceeds((probs > least) | (probs == least) & (position < later)), last, later)
    bias = where((probs < least) | (probs == least) & (position > last), -math.inf, 0.0)
    return replace_dim(bias, in_dim=classes, out_dim=axis)[0]
