"""How a step function samples: what it takes before its pools, and gives before them. This is a stored format.

Each row of a call has a line of `OPTIONS`, and a range of the lines of `EDITS`, which name each token at most once. An
edit divides a token's logit by `penalty`, or multiplies a negative one by it, and then adds `offset`. That of a token
without a logit does nothing. Both tables are passed as int32, which holds a float's bits.

A row with a `sharpness` of 0 gets its likeliest token. Any other gets the winner of a race among its `top_k` likeliest
tokens, and of those the fewest whose weights exceed `top_p` of all theirs. Of equal logits, the first is the likelier.
A token's weight is `exp(sharpness * (logit - best logit))`, and its speed is that divided by an exponential variate,
which is a hash of the token and the two seeds. So the fastest is drawn in proportion to its weight.

A step's sampler is a function that chooses again from logits that the step has left on the device. It also takes a line
of `LIMITS` for each row. The first word is the float `min_p`: a token of less weight does not run. The others have
a bit for each token, from the lowest on, and where that is 0 the logit counts as -inf.
"""

import numpy as np

OPTIONS = np.dtype(
    [
        ("sharpness", "<f4"),
        ("top_p", "<f4"),
        ("top_k", "<i4"),
        ("low_seed", "<i4"),
        ("high_seed", "<i4"),
        ("first_edit", "<i4"),
        ("end_edit", "<i4"),
    ]
)
EDITS = np.dtype([("token", "<i4"), ("penalty", "<f4"), ("offset", "<f4")])
# The inputs, each with the int32s in a line.
TABLES = {"sampling:options": OPTIONS.itemsize // 4, "sampling:edits": EDITS.itemsize // 4}
LIMITS = "sampling:limits"
TOKENS = "sampling:tokens"  # The output.
NO_TOKEN = -1  # The result for a row whose best logit is not finite.

# MurmurHash3's finalizer: each round shifts a word onto itself, and then multiplies it.
HASH_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
# Below this a uniform variate u is its own -log(1 - u), which float32 would round to 0.
SMALL_VARIATE = 2.0**-12


def limit_words(vocab: int) -> int:
    """The length of a line of `LIMITS`."""
    return 1 + -(-vocab // 32)
