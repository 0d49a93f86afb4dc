"""The constants of online softmax, in which keys pass in blocks under a running maximum."""

import math

import numpy as np

LOG2_E = math.log2(math.e)
# The maximum starts finite, so that a block of scores that are all -inf weighs 0 rather than NaN.
FIRST_MAXIMUM = float(np.finfo(np.float32).min)
