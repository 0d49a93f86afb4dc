"""Transcribes audio of any length with a transducer, in windows that overlap."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dimc.format.dtypes import Array
from dimc.pipeline.speech.ctc import joined_words, run_in_windows
from dimc.pipeline.speech.transcripts import Word
from dimc.runtime.calls.result import Result

_SAME_WORD = 0.25  # The most seconds by which two windows differ on the start of one word.


def timed_words(
    function: Callable[..., Result],
    settings: Mapping[str, Any],
    clips: Sequence[Array],
    sampling_rate: int,
    budget: int,
) -> list[list[Word]]:
    """Return the words of each clip."""
    period = settings["stride"] / sampling_rate

    def alignments(audio: list[Array]) -> list[Any]:
        result = function(audio=audio)
        return [*zip(*(result.rows(name) for name in ("tokens", "frames", "durations")), strict=True)]

    words: list[list[Word]] = [[] for _ in clips]
    for clip, first, kept, (tokens, frames, durations) in run_in_windows(alignments, clips, settings["stride"], budget):
        pieces: list[Word] = []
        for token, frame, duration in zip(tokens.tolist(), (first + frames).tolist(), durations.tolist(), strict=True):
            text = settings["characters"].get(str(token), "")
            times = frame * period, min((frame + duration) * period, len(clips[clip]) / sampling_rate)
            if pieces and text and not any(each.isalnum() or each.isspace() for each in text):
                times = pieces[-1].end, pieces[-1].end  # Punctuation is not spoken, and often comes late.
            pieces += [Word(*times, text, [token])] if text else []
        words[clip] = _spliced(words[clip], [*joined_words(pieces)], (first + kept.start) * period)
    return words


def _spliced(earlier: list[Word], later: list[Word], seam: float) -> list[Word]:
    """Pass from one window's words to the next one's at the word nearest to the `seam` that both have.

    A transducer emits a token a little sooner or later in each window, so a cut by time alone may double or lose it.
    """
    overlap = [(at, each) for at, each in enumerate(earlier) if later and each.start >= later[0].start - _SAME_WORD]
    shared = [
        (abs(word.start - seam), at, other_at)
        for at, word in overlap
        for other_at, other in enumerate(later)
        if other.text == word.text and abs(other.start - word.start) <= _SAME_WORD
    ]
    if not shared:
        return [each for each in earlier if each.start < seam] + [each for each in later if each.start >= seam]
    _, at, other_at = min(shared)
    return earlier[:at] + later[other_at:]
