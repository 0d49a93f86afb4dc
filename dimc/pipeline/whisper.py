"""Transcribes audio of any length with Whisper. Each window begins where the last whole segment before it ends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from dimc.format.dtypes import Array
from dimc.pipeline.batches import progress
from dimc.runtime.calls.result import Result


@dataclass(frozen=True)
class Segment:
    """Its start and end count samples."""

    start: int
    end: int
    tokens: Sequence[int]


@dataclass
class Transcript:
    """It has come as far as the sample `seek`."""

    audio: Array
    language: int
    seek: int = 0
    segments: list[Segment] = field(default_factory=list)


@dataclass(frozen=True)
class LongFormDecoder:
    decode: Callable[..., Result]
    settings: Mapping[str, Any]
    translate: bool
    budget: int

    def run(self, clips: Sequence[Array], language: int, timestamps: bool) -> list[Transcript]:
        """A clip that fits one window is decoded without timestamps, unless they are wanted."""
        window = self.settings["window"]
        rows = max(self.budget // (window // self.settings["stride"]), 1)
        states = [Transcript(clip, language) for clip in clips]
        with progress(sum(map(len, clips)), "sample") as bar:
            for is_timed in (False, True):
                own = [each for each in states if (timestamps or len(each.audio) > window) == is_timed]
                while pending := [each for each in own if each.seek < len(each.audio)][:rows]:
                    bar.update(self._advance(pending, is_timed))
        return states

    def _advance(self, states: Sequence[Transcript], is_timed: bool) -> int:
        """Decode the next window of each clip. Returns how many samples that has settled."""
        audio = [each.audio[each.seek :][: self.settings["window"]] for each in states]
        languages = [each.language for each in states]
        result = self.decode(audio=audio, language=languages, translate=self.translate, timestamps=is_timed)
        settled = 0
        for state, heard, tokens, language in zip(
            states, audio, result.rows("tokens"), result["language"], strict=True
        ):
            segments, length = self._segments(tokens.tolist(), len(heard))
            for each in segments:
                start, end = (min(state.seek + time, len(state.audio)) for time in (each.start, each.end))
                state.segments.append(Segment(start, end, each.tokens))
            state.language = int(language)
            state.seek += length
            settled += length
        return settled

    def _segments(self, tokens: list[int], length: int) -> tuple[list[Segment], int]:
        """A window's whole segments, and how far they reach. Two timestamps in a row stand between segments."""
        first = self.settings["first_timestamp"]
        is_time = [token >= first for token in tokens]

        def time(token: int) -> int:
            return int((token - first) * self.settings["stride"])

        def words(piece: Sequence[int]) -> list[int]:
            return [token for token in piece if token < first]

        borders = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not borders:
            end = time(max(tokens, default=first))
            return [Segment(0, end if end > 0 else length, words(tokens))], length
        is_finished = is_time[-2:] == [False, True]
        borders += [len(tokens)] if is_finished else []
        pieces = [tokens[start:stop] for start, stop in pairwise([0, *borders])]
        segments = [Segment(time(piece[0]), time(piece[-1]), words(piece)) for piece in pieces]
        return segments, length if is_finished else min(segments[-1].end or length, length)
