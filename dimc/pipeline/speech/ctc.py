"""Transcribes audio of any length with a CTC model, in windows that overlap."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from dimc.format.dtypes import Array
from dimc.pipeline.batches import map_batches
from dimc.pipeline.speech.transcripts import Segment, Word, phrases
from dimc.pipeline.text import cleaned_up
from dimc.runtime.calls.result import Result

# In frames. A window's margins only give its middle some context.
_WINDOW = 1500
_MARGIN = 150
# In seconds. Such a model writes no punctuation, so its segments end at pauses.
_CUE_PAUSE = 0.6
_LONGEST_CUE = 7.0


def best_paths(
    function: Callable[..., Result], settings: Mapping[str, Any], clips: Sequence[Array], budget: int
) -> list[Array]:
    """The likeliest label of each frame of each clip."""
    stride = settings["stride"]
    windows = [(number, *each) for number, clip in enumerate(clips) for each in _windows(len(clip) // stride)]
    pieces = [clips[number][start * stride :][: _WINDOW * stride + stride] for number, start, _ in windows]

    def best_labels(audio: list[Array]) -> list[Array]:
        return [logits.argmax(axis=1) for logits in function(audio=audio).rows("logits")]

    # The convolutions make a frame cost far more memory than a token of text.
    labels = map_batches(best_labels, pieces, [len(piece) // stride for piece in pieces], min(budget, _WINDOW))
    paths: list[list[Array]] = [[] for _ in clips]
    for (number, _, kept), own in zip(windows, labels, strict=True):
        paths[number].append(own[kept])
    return [*map(np.concatenate, paths)]


def _windows(frames: int) -> list[tuple[int, slice]]:
    """The first frame of each window, and which of its frames count."""
    starts = range(0, max(frames - 2 * _MARGIN, 1), _WINDOW - 2 * _MARGIN)
    return [(at, slice(_MARGIN if at else 0, None if at == starts[-1] else _WINDOW - _MARGIN)) for at in starts]


def segments(
    clip: int, path: Array, settings: Mapping[str, Any], sampling_rate: int, is_timed: bool
) -> Iterator[Segment]:
    """The segments of a clip's path. Unless times are wanted, it is one."""
    words = [*_words(path, settings, sampling_rate)]
    for phrase in phrases(words, _CUE_PAUSE, _LONGEST_CUE) if is_timed else phrases(words, float("inf")):
        segment = Segment.of(clip, phrase)
        yield replace(segment, text=cleaned_up(segment.text)) if settings.get("cleans_up_spaces") else segment


def _words(path: Array, settings: Mapping[str, Any], sampling_rate: int) -> Iterator[Word]:
    """A word lasts from the first frame of its first letter to the last frame of its last."""
    starts = np.flatnonzero(np.diff(path, prepend=-1))
    seconds = (np.append(starts, len(path)) * settings["stride"] / sampling_rate).tolist()
    letters = [
        Word(seconds[at], seconds[at + 1], text, [label])
        for at, label in enumerate(path[starts].tolist())
        if label != settings["blank"] and (text := settings["characters"].get(str(label)))
    ]
    spaces: list[Word] = []
    for is_space, group in groupby(letters, lambda each: each.text.isspace()):
        own = [*group]
        if is_space:
            spaces = own
            continue
        text = "".join(each.text for each in spaces + own)
        tokens = [each.tokens[0] for each in spaces + own]
        yield Word(own[0].start, own[-1].end, text.lower() if settings.get("lowercase") else text, tokens)
