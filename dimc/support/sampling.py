"""Chooses tokens in NumPy as `dimc.format.sampling` defines it, for a function that has no kernel for that."""

import numpy as np

from dimc.format.dtypes import Array
from dimc.format.sampling import EDITS, HASH_ROUNDS, NO_TOKEN, OPTIONS, SMALL_VARIATE


def sampled_tokens(logits: Array, options: Array, edits: Array, limits: Array | None = None) -> Array:
    """Return a token for each row of the logits. The tables are int32, as a function takes them."""
    lines = np.ascontiguousarray(edits).view(EDITS)[:, 0]
    min_p = np.zeros(len(logits), np.float32)
    if limits is not None:
        min_p = limits[:, 0].view(np.float32)
        bits = np.ascontiguousarray(limits[:, 1:]).view(np.uint8)
        logits = np.where(np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little"), logits, -np.inf)
    rows = zip(logits, np.ascontiguousarray(options).view(OPTIONS)[:, 0], min_p, strict=True)
    with np.errstate(over="ignore"):
        edited = ((_edited(row, lines[own["first_edit"] : own["end_edit"]]), own, least) for row, own, least in rows)
        return np.array([_token(*each) for each in edited], "i4")


def _edited(logits: Array, edits: Array) -> Array:
    logits = np.array(logits, np.float32)
    edits = edits[edits["token"] < len(logits)]
    tokens = edits["token"]
    own = logits[tokens]
    logits[tokens] = np.where(own < 0, own * edits["penalty"], own / edits["penalty"]) + edits["offset"]
    return logits


def _token(logits: Array, options: np.void, min_p: np.floating) -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return NO_TOKEN
    if not options["sharpness"]:
        return best
    tokens = _likeliest(logits, options["top_k"])
    weights = np.exp((logits[tokens] - logits[best]) * options["sharpness"])
    speeds = np.where(weights < min_p, -1, weights / _exponential_variates(tokens, options))
    nucleus = options["top_p"] * weights.sum() if options["top_p"] < 1 else np.inf
    # A winner outside the nucleus rules out all tokens that are no likelier, so the race is seldom run many times.
    while True:
        winner = tokens[speeds.argmax()]
        is_ahead = (logits[tokens] > logits[winner]) | (logits[tokens] == logits[winner]) & (tokens < winner)
        if weights[is_ahead].sum() <= nucleus:
            return int(winner)
        tokens, weights, speeds = (each[is_ahead] for each in (tokens, weights, speeds))


def _likeliest(logits: Array, count: int) -> Array:
    if count >= len(logits):
        return np.arange(len(logits))
    least = np.partition(logits, -count)[-count]
    is_kept = logits > least
    is_kept[np.flatnonzero(logits == least)[: count - np.count_nonzero(is_kept)]] = True
    return np.flatnonzero(is_kept)


def _exponential_variates(tokens: Array, options: np.void) -> Array:
    words = tokens.astype(np.uint32)
    for seed in (options["low_seed"], options["high_seed"]):
        words ^= seed.astype(np.uint32)
        for shift, factor in HASH_ROUNDS:
            words = (words ^ words >> shift) * np.uint32(factor)
    uniform = ((words >> 1).astype(np.float32) + 0.5) * np.float32(2.0**-31)
    return np.where(uniform < SMALL_VARIATE, uniform, -np.log(np.maximum(1 - uniform, np.float32(2.0**-24))))
