"""Finds the frames of a window's words, by dynamic time warping over the decoder's cross-attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from dimc.format.dtypes import Array
from dimc.pipeline.speech.activity import Activity, runs

Spell = Callable[[Sequence[int]], str]

_MEDIAN_WIDTH = 7
_STRAY_WORDS = 4
_STOPS = (*".?!", "\N{IDEOGRAPHIC FULL STOP}")
# In the encoder's frames of 20 ms.
_LONG_PAUSE = 25
_REACH = 20  # How far a word may extend beyond the bulk of its attention.
_BULK = (0.1, 0.9)


@dataclass(frozen=True)
class Span:
    """Text tokens, with their place among a window's frames of features."""

    start: int
    stop: int
    tokens: list[int]


def aligned_words(
    scores: Array, spans: Sequence[Span], activity: Activity, spell: Spell, *, is_spaced: bool
) -> list[list[Span]]:
    """Split each segment into words, and time them outside the silences.

    The encoder has one frame for every two frames of features.
    """
    starts = [word_starts(each.tokens, spell, is_spaced=is_spaced) for each in spans]
    words = [
        span.tokens[slice(*pair)] for span, own in zip(spans, starts, strict=True) for pair in pairwise([*own, None])
    ]
    audible = np.flatnonzero(~activity.is_silent[::2])
    firsts = [*accumulate(map(len, words[:-1]), initial=0)]
    texts = [*map(spell, words)]
    frames = reunited(word_frames(scores[..., audible], firsts, activity.is_active[2 * audible]), texts)
    found = [
        Span(2 * int(audible[start]), 2 * int(audible[stop - 1]) + 2, each)
        for each, (start, stop) in zip(words, frames, strict=True)
    ]
    borders = {0, len(words), *(nearest_sentence(texts, at) for at in accumulate(map(len, starts[:-1])))}
    return [found[start:stop] for start, stop in pairwise(sorted(borders))]


def nearest_sentence(words: Sequence[str], at: int) -> int:
    """Move a border between words to the start of a sentence, if one is near."""
    near = range(max(at - _STRAY_WORDS, 1), min(at + _STRAY_WORDS, len(words)) + 1)
    return min((each for each in near if words[each - 1].endswith(_STOPS)), key=lambda each: abs(each - at), default=at)


def word_starts(tokens: Sequence[int], spell: Spell, *, is_spaced: bool) -> list[int]:
    """The place of each word's first token. Punctuation joins a word, and a character's bytes stay together.

    In a script without spaces, each token that begins with a letter begins a word.
    """
    starts = [0]
    for at in range(1, len(tokens)):
        word = spell(tokens[starts[-1] : at])
        if word.endswith("\N{REPLACEMENT CHARACTER}") or not any(map(str.isalnum, word)):
            continue
        following = spell(tokens[starts[-1] : at + 4]).removeprefix(word)[:1]  # A character has at most 4 bytes.
        if following.isspace() or (following.isalnum() and not is_spaced):
            starts.append(at)
    return starts


def word_frames(scores: Array, starts: Sequence[int], is_active: Array) -> list[tuple[int, int]]:
    """Return the start frame and the stop frame of each word.

    `scores` is [tokens, heads, frames], with a last row for the token that ends the text. `starts` has each word's
    first token. Warping gives a pause to the word before or after it, so each word is then cut down to the one run of
    active frames that gets most of its attention.
    """
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    contrasts = (weights - weights.mean(axis=0)) / np.maximum(weights.std(axis=0), 1e-12)
    onsets = warping_path(_median_filtered(contrasts).mean(axis=1))
    spans = []
    for first, stop in pairwise([*starts, len(scores) - 1]):
        begin = int(onsets[first])
        own = slice(begin, max(onsets[stop], begin + 1))
        spans.append(_attended(weights[first:stop, :, own].sum(axis=(0, 1)), is_active[own], begin))
    return spans


def reunited(spans: Sequence[tuple[int, int]], words: Sequence[str]) -> list[tuple[int, int]]:
    """Move a sentence's first word across a pause, where warping has left it at the end of the sentence before."""
    spans = [*spans]
    for at in range(1, len(words) - 1):
        before, own, after = spans[at - 1 : at + 2]
        is_first = words[at - 1].endswith(_STOPS) and words[at][-1:].isalnum()
        if is_first and own[0] - before[1] < _REACH and after[0] - own[1] >= _LONG_PAUSE:
            middle = (after[0] + after[1] + 1) // 2
            spans[at - 1 : at + 2] = [(before[0], own[1]), (after[0], middle), (min(middle, after[1] - 1), after[1])]
    return spans


def _attended(attention: Array, is_active: Array, offset: int) -> tuple[int, int]:
    """Return the part of a word's frames that is active and gets the bulk of its attention."""
    start, stop = max(runs(is_active), key=lambda run: attention[slice(*run)].sum(), default=[0, len(attention)])
    totals = attention[start:stop].cumsum()
    early, late = start + np.searchsorted(totals, np.multiply(_BULK, totals[-1]))
    return offset + max(start, int(early) - _REACH), offset + min(stop, int(late) + _REACH)


def warping_path(gains: Array) -> Array:
    """Return, for each row, the first column on the path from corner to corner that gains most.

    A step goes to the next row, the next column, or both. A running maximum does a whole row's steps at once.
    """
    rows, columns = gains.shape
    sums = gains.cumsum(axis=1, dtype=np.float64)
    totals = np.full((rows + 1, columns + 1), -np.inf)
    totals[0, 0] = 0
    entries = np.empty(gains.shape)
    for row in range(rows):
        entries[row] = np.maximum(totals[row, :-1], totals[row, 1:]) + gains[row] - sums[row]
        totals[row + 1, 1:] = np.maximum.accumulate(entries[row]) + sums[row]
    onsets = np.zeros(rows, int)
    last = columns - 1
    for row in reversed(range(rows)):
        first = int(entries[row, : last + 1].argmax())
        onsets[row] = first
        last = first - 1 if totals[row, first] >= totals[row, first + 1] else first
    return onsets


def _median_filtered(values: Array) -> Array:
    """Apply a median filter along the last axis.

    Sorting whole shifted copies against each other is ten times as fast as `np.median`.
    """
    reach = _MEDIAN_WIDTH // 2
    padded = np.pad(values, [(0, 0), (0, 0), (reach, reach)], mode="reflect")
    lanes = [padded[..., at : at + values.shape[-1]] for at in range(_MEDIAN_WIDTH)]
    for _ in range(reach + 1):
        largest = lanes.pop()
        for at, lane in enumerate(lanes):
            lanes[at] = np.minimum(lane, largest)
            largest = np.maximum(lane, largest)
    return largest
