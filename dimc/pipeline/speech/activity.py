"""Finds where a recording's sound changes as speech does, from its log-mel features.

Hiss and hum are steady at any level. So a frame is active if some band rises well above its low on both sides.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dimc.format.dtypes import Array

# A level is the mean over a span of frames and an eighth of the mels. Noise keeps within 3 dB of its median there,
# and speech that Whisper can hear rises over 10 dB.
_SPAN_FRAMES = 10
_BANDS = 8
_DECIBEL = 1 / 40
_ACTIVE_RISE = 7 * _DECIBEL
_STEADY_RISE = 4.5 * _DECIBEL
_FEWEST_STEADY_SPANS = 5  # A single vowel may be steady.
_REACH_SPANS = 15
# In frames of 10 ms. A silence is a long pause, less a margin at each end that keeps faint onsets and endings.
_SHORTEST_SILENCE = 200
_MARGIN = 50
_SHORTEST_PAUSE = 20
_CLEAR_PAUSE = 50


@dataclass(frozen=True)
class Activity:
    """Says for each frame whether it is active, and whether it is silent.

    A frame that is neither active nor silent lies in a short pause.
    """

    is_active: Array
    is_silent: Array

    @classmethod
    def of(cls, features: Array, is_flat: Array) -> Self:
        """Find the activity in a recording. `is_flat` marks the frames of digital silence."""
        levels = _levels(features[: len(is_flat)])
        lows = sliding_window_view(
            np.pad(levels, [(_REACH_SPANS,) * 2, (0, 0)], constant_values=-np.inf), _REACH_SPANS + 1, axis=0
        )
        lows = lows.min(axis=2, where=np.isfinite(lows), initial=np.inf)
        rises = levels - np.maximum(lows[: len(levels)], lows[_REACH_SPANS:])
        is_active = (rises.max(axis=1) > _ACTIVE_RISE).repeat(_SPAN_FRAMES)[: len(is_flat)] & ~is_flat
        is_silent = is_flat.copy() if is_flat.all() else np.zeros_like(is_flat)
        for start, stop in runs(~is_active):
            if stop - start >= _SHORTEST_SILENCE or (is_flat[start:stop].all() and stop == len(is_flat)):
                is_silent[start + _MARGIN if start else 0 : stop - _MARGIN if stop < len(is_flat) else stop] = True
        return cls(is_active, is_silent)

    def at(self, frames: Array) -> Self:
        return type(self)(self.is_active[frames], self.is_silent[frames])

    def passages(self, longest: int) -> list[Array]:
        """Return the frames that are not silent, cut into pieces of at most `longest` as far as pauses allow."""
        frames = np.flatnonzero(~self.is_silent)
        cuts = []
        start = 0
        while start + longest < len(frames):
            length = self.late_pause(frames[start : start + longest])
            start += length or longest // 2
            cuts += [start] if length else []
        return [each for each in np.split(frames, cuts) if len(each)]

    def late_pause(self, frames: Array) -> int | None:
        """Find where to cut these frames: in the middle of the longest pause in their second half, if there is one.

        All pauses from `_CLEAR_PAUSE` on count as equally long, and the last of equals is taken.
        """
        half = len(frames) // 2
        pauses = [
            (min(stop - start, _CLEAR_PAUSE), (start + stop) // 2)
            for start, stop in runs(~self.is_active[frames[half:]])
        ]
        length, middle = max(pauses, default=(0, 0))
        return half + middle if length >= _SHORTEST_PAUSE else None


def runs(flags: Array) -> list[list[int]]:
    """The start and the stop of each run of true flags."""
    edges: list[list[int]] = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    return edges


def is_steady(features: Array) -> bool:
    """Whether no band of a window ever rises much above its usual level. Frames without sound are left out."""
    audible = features[np.ptp(features, axis=1) > 0]
    if (count := len(audible) // _SPAN_FRAMES) < _FEWEST_STEADY_SPANS:
        return False
    levels = _levels(audible[: count * _SPAN_FRAMES])
    return bool((levels.max(axis=0) - np.median(levels, axis=0) < _STEADY_RISE).all())


def _levels(features: Array) -> Array:
    """Return the levels of a recording's features, as [spans, bands]. The last span may be short."""
    for axis, starts in enumerate([np.arange(0, len(features), _SPAN_FRAMES), _band_starts(features.shape[1])]):
        sizes = np.diff(starts, append=features.shape[axis])
        features = np.add.reduceat(features, starts, axis) / np.expand_dims(sizes, 1 - axis)
    return features


def _band_starts(mels: int) -> Array:
    return np.unique(np.arange(_BANDS) * mels // _BANDS)
