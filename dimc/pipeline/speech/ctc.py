"""Transcribes audio of any length with a CTC model, in windows that overlap."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from dimc.format.dtypes import Array
from dimc.pipeline.batches import map_batches
from dimc.pipeline.speech.transcripts import Segment, Word, phrases
from dimc.pipeline.text import cleaned_up
from dimc.runtime.calls.result import Result

T = TypeVar("T")
# In frames. A window's margins only give its middle some context.
_WINDOW = 1500
_MARGIN = 150
# In seconds. Such a model may write no punctuation, so its segments also end at pauses.
_CUE_PAUSE = 0.6
_LONGEST_CUE = 7.0


def best_paths(
    function: Callable[..., Result], settings: Mapping[str, Any], clips: Sequence[Array], budget: int
) -> list[Array]:
    """The likeliest label of each frame of each clip."""

    def best_labels(audio: list[Array]) -> list[Array]:
        return [logits.argmax(axis=1) for logits in function(audio=audio).rows("logits")]

    paths: list[list[Array]] = [[] for _ in clips]
    for number, _, kept, labels in run_in_windows(best_labels, clips, settings["stride"], budget):
        paths[number].append(labels[kept])
    return [*map(np.concatenate, paths)]


def run_in_windows(
    run: Callable[[list[Array]], Sequence[T]], clips: Sequence[Array], stride: int, budget: int
) -> list[tuple[int, int, slice, T]]:
    """Run a model on overlapping windows of the clips.

    Each window comes with its clip's number, its first frame, the frames that count, and its result.
    """
    windows = [(number, *each) for number, clip in enumerate(clips) for each in _windows(len(clip) // stride)]
    pieces = [clips[number][start * stride :][: _WINDOW * stride + stride] for number, start, _ in windows]
    # The convolutions make a frame cost far more memory than a token of text.
    results = map_batches(run, pieces, [len(piece) // stride for piece in pieces], min(budget, _WINDOW))
    return [(*window, result) for window, result in zip(windows, results, strict=True)]


def _windows(frames: int) -> list[tuple[int, slice]]:
    """The first frame of each window, and which of its frames count."""
    starts = range(0, max(frames - 2 * _MARGIN, 1), _WINDOW - 2 * _MARGIN)
    return [(at, slice(_MARGIN if at else 0, None if at == starts[-1] else _WINDOW - _MARGIN)) for at in starts]


def segments(
    clip: int, path: Array, settings: Mapping[str, Any], sampling_rate: int, is_timed: bool
) -> Iterator[Segment]:
    """Turn a clip's best path into segments. Unless times are wanted, there is only one."""
    words = [*joined_words(_letters(path, settings, sampling_rate))]
    if settings.get("lowercase"):
        words = [replace(each, text=each.text.lower()) for each in words]
    return segments_of(clip, words, settings, is_timed)


def segments_of(clip: int, words: Sequence[Word], settings: Mapping[str, Any], is_timed: bool) -> Iterator[Segment]:
    """Group a clip's words into segments, which end with a sentence or at a pause."""
    ends = [at for at, word in enumerate(words, 1) if is_timed and word.text.endswith((".", "?", "!"))]
    for start, end in pairwise([0, *ends, len(words)]):
        own = words[start:end]
        for phrase in phrases(own, _CUE_PAUSE, _LONGEST_CUE) if is_timed else phrases(own, float("inf")):
            segment = Segment.of(clip, phrase)
            yield replace(segment, text=cleaned_up(segment.text)) if settings.get("cleans_up_spaces") else segment


def _letters(path: Array, settings: Mapping[str, Any], sampling_rate: int) -> list[Word]:
    """Collapse a path's repeated labels, drop its blanks, and return each letter with its times."""
    starts = np.flatnonzero(np.diff(path, prepend=-1))
    seconds = (np.append(starts, len(path)) * settings["stride"] / sampling_rate).tolist()
    return [
        Word(seconds[at], seconds[at + 1], text, [label])
        for at, label in enumerate(path[starts].tolist())
        if label != settings["blank"] and (text := settings["characters"].get(str(label)))
    ]


def joined_words(pieces: Sequence[Word]) -> Iterator[Word]:
    """Join letters or pieces into words. A word lasts from its first piece that is no space to its last."""
    starts = [at for at, pair in enumerate(pairwise(pieces), 1) if pair[1].text[0].isspace() and pair[0].text.strip()]
    for start, end in pairwise([0, *starts, len(pieces)]):
        own = pieces[start:end]
        if spoken := [each for each in own if each.text.strip()]:
            yield Word(
                spoken[0].start, own[-1].end, "".join(each.text for each in own), [each.tokens[0] for each in own]
            )
