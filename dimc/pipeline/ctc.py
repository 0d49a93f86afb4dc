"""Transcribes audio of any length with a CTC model, in windows that overlap."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from dimc.format.dtypes import Array
from dimc.pipeline.batches import map_batches
from dimc.pipeline.text import cleaned_up
from dimc.runtime.calls.result import Result

# In frames. A window's margins only give its middle some context.
_WINDOW = 1500
_MARGIN = 150


def transcribe(
    function: Callable[..., Result], settings: Mapping[str, Any], clips: Sequence[Array], budget: int
) -> list[str]:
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
    return [_text(np.concatenate(path), settings) for path in paths]


def _windows(frames: int) -> list[tuple[int, slice]]:
    """The first frame of each window, and which of its frames count."""
    starts = range(0, max(frames - 2 * _MARGIN, 1), _WINDOW - 2 * _MARGIN)
    return [(at, slice(_MARGIN if at else 0, None if at == starts[-1] else _WINDOW - _MARGIN)) for at in starts]


def _text(path: Array, settings: Mapping[str, Any]) -> str:
    labels = [label for label, _ in groupby(path.tolist()) if label != settings["blank"]]
    text = "".join(settings["characters"].get(str(label), "") for label in labels).strip()
    text = text.lower() if settings.get("lowercase") else text
    return cleaned_up(text) if settings.get("cleans_up_spaces") else text
