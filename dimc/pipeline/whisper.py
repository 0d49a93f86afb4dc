"""Transcribes audio of any length with Whisper. Each window begins where the last whole segment before it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from dimc.format.dtypes import Array
from dimc.pipeline.whisper_windows import Attempt, WindowDecoder, WindowScores
from dimc.support.progress import progress


@dataclass(frozen=True)
class Segment:
    """Its times count samples. `seek` is where its window begins, and the `scores` are of that whole window."""

    start: int
    end: int
    tokens: Sequence[int]
    seek: int
    scores: WindowScores


@dataclass
class Transcript:
    """It has come as far as the sample `seek`. Its `language` is a guess until `has_language`."""

    audio: Array
    language: int
    has_language: bool
    seek: int = 0
    segments: list[Segment] = field(default_factory=list)
    features: Array | None = None


@dataclass(frozen=True)
class LongFormDecoder:
    windows: WindowDecoder
    settings: Mapping[str, Any]
    budget: int

    def run(self, clips: Sequence[Array], language: int, timestamps: bool) -> list[Transcript]:
        """A clip that fits one window is decoded without timestamps, unless they are wanted or it may be silent."""
        window = self.settings["window"]
        rows = max(self.budget // (window // self.settings["stride"]), 1)
        states = [Transcript(clip, language, language >= 0) for clip in clips]
        with progress(sum(map(len, clips)), "sample") as bar:
            bar.update(sum(map(self._skip_silence, states)))
            short = [each for each in states if each.seek < len(each.audio) <= window and not timestamps]
            for start in range(0, len(short), rows):
                bar.update(self._advance(short[start : start + rows], False))
            while pending := [each for each in states if each.seek < len(each.audio)][:rows]:
                bar.update(self._advance(pending, True))
        return states

    def _skip_silence(self, state: Transcript) -> int:
        """Move past digital silence that fills half a window or ends the clip. Returns how many samples that was.

        Whisper writes words for such silence, and misses a phrase that begins only at a window's end.
        """
        window = self.settings["window"]
        before = state.seek
        for start in range(before, len(state.audio), window):
            differs = state.audio[start : start + window] != state.audio[before]
            if differs.any():
                silence = start + int(np.argmax(differs)) - before
                if silence >= window // 2:
                    state.seek += silence - silence % self.settings["stride"]
                return state.seek - before
        state.seek = len(state.audio)
        return state.seek - before

    def _advance(self, states: Sequence[Transcript], is_timed: bool) -> int:
        """Decode the next window of each clip. Returns how many samples that has settled."""
        inputs = []
        for state in states:
            if state.features is None:
                state.features = self.windows.features(state.audio)
            inputs.append(self.windows.cut(state.features, state.seek))
        languages = [each.language if each.has_language else -1 for each in states]
        settled = 0
        for state, attempt in zip(states, self.windows.decode(inputs, languages, is_timed), strict=True):
            if not is_timed and self.windows.doubts_speech(attempt) and not self.windows.is_silent(attempt):
                continue  # The no-speech rule was made for texts with timestamps, so it gets one of those too.
            settled += self._settle(state, attempt)
            settled += self._skip_silence(state)
            if state.seek == len(state.audio):
                state.features = None  # Those of a whole corpus would take much memory.
        return settled

    def _settle(self, state: Transcript, attempt: Attempt) -> int:
        """Add a window's text, and move past it. Returns how many samples that was."""
        length = min(self.settings["window"], len(state.audio) - state.seek)
        if not self.windows.is_silent(attempt):
            spans, length = self._segments(attempt.tokens, length)
            for first, last, words in spans:
                start, end = (min(state.seek + time, len(state.audio)) for time in (first, last))
                if words:
                    state.segments.append(Segment(start, end, words, state.seek, attempt.scores))
            state.language = attempt.language
            state.has_language |= not self.windows.doubts_speech(attempt)
        state.seek += length
        return length

    def _segments(self, tokens: list[int], length: int) -> tuple[list[tuple[int, int, list[int]]], int]:
        """The start, end and words of a window's whole segments, and how far they reach.

        Two timestamps in a row stand between segments.
        """
        first = self.settings["first_timestamp"]
        is_time = [token >= first for token in tokens]

        def time(token: int) -> int:
            return int((token - first) * self.settings["stride"])

        def words(piece: Sequence[int]) -> list[int]:
            return [token for token in piece if token < first]

        borders = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not borders:
            end = time(max(tokens, default=first))
            return [(0, end if end > 0 else length, words(tokens))], length
        is_finished = is_time[-2:] == [False, True]
        borders += [len(tokens)] if is_finished else []
        pieces = [tokens[start:stop] for start, stop in pairwise([0, *borders])]
        segments = [(time(piece[0]), time(piece[-1]), words(piece)) for piece in pieces]
        return segments, length if is_finished else min(segments[-1][1] or length, length)
