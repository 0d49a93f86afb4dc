"""The log probabilities of tokens under the model's own logits, before any option of sampling or any constraint."""

from typing import NamedTuple

import numpy as np

from dimc.format.dtypes import Array

MOST_ALTERNATIVES = 20


class Logprobs(NamedTuple):
    """The log probabilities at one position: of its token, and in `top` of the likeliest tokens, from the best on."""

    token: int
    logprob: float
    top: dict[int, float]


def logprobs_of(logits: Array, token: int, alternatives: int) -> Logprobs:
    shifted = logits.astype(np.float32) - logits.max().astype(np.float32)
    log_total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    best: list[int] = []
    if count := min(alternatives, len(shifted)):
        (candidates,) = np.nonzero(shifted >= np.partition(shifted, -count)[-count])
        best = candidates[np.argsort(-shifted[candidates], kind="stable")[:count]].tolist()
    logprob = float(shifted[token]) - log_total if token < len(shifted) else -np.inf
    return Logprobs(token, logprob, {each: float(shifted[each]) - log_total for each in best})
