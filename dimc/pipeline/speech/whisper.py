"""Transcribes audio of any length with Whisper. Each window begins where the last whole segment before it ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

import numpy as np

from dimc.format.dtypes import Array
from dimc.pipeline.speech.activity import Activity
from dimc.pipeline.speech.alignment import Span, aligned_words
from dimc.pipeline.speech.transcripts import Segment, SpeechOptions, Word, phrases
from dimc.pipeline.speech.windows import Attempt, WindowDecoder
from dimc.support.progress import progress

_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")
_CUE_PAUSE = 2.0  # This many seconds without words end a segment.
_TIMESTAMP_ERROR = 100  # Frames by which Whisper's own times may miss the speech.


@dataclass
class _Recording:
    """A clip while it is decoded.

    Its `language` is a guess until `has_language`. `latest` has the tokens of its last span so far.
    """

    number: int
    samples: int
    features: Array
    activity: Activity
    language: int
    has_language: bool
    latest: Sequence[int] = ()


@dataclass
class _Passage:
    """Frames of a recording that are decoded in order. `frames` has those that remain."""

    recording: _Recording
    frames: Array
    is_timed: bool
    segments: list[Segment] = field(default_factory=list)

    def window(self, size: int) -> Array:
        """The frames of the next window. It stops at a pause rather than within a phrase, whose words would be lost."""
        frames = self.frames[:size]
        activity = self.recording.activity
        is_cut = len(self.frames) > size and not activity.is_silent[frames[-1]]
        return frames[: activity.late_pause(frames)] if is_cut else frames


@dataclass(frozen=True)
class LongFormDecoder:
    """Decodes recordings window by window, and joins the results into segments."""

    windows: WindowDecoder
    options: SpeechOptions
    sampling_rate: int
    budget: int

    def run(self, clips: Sequence[Array], language: int) -> Iterator[Segment]:
        """Give each clip's segments in order, as soon as they are settled. A `language` of -1 is detected."""
        rows = max(2 * self.budget // self.windows.size, 1)
        with progress(sum(map(len, clips)) / self.sampling_rate, "s") as bar:

            def count(frames: int) -> None:
                bar.update(frames * self.windows.hop / self.sampling_rate)

            waiting = (each for own in enumerate(clips) for each in self._passages(*own, language, count))
            passages: list[_Passage] = []
            while passages := [*passages, *islice(waiting, rows - len(passages))]:
                before = sum(len(each.frames) for each in passages)
                self._advance(passages)
                count(before - sum(len(each.frames) for each in passages))
                unfinished = set()
                for each in passages:
                    if each.recording.number not in unfinished:
                        yield from each.segments
                        each.segments.clear()
                    if len(each.frames):
                        unfinished.add(each.recording.number)
                passages = [each for each in passages if len(each.frames) or each.segments]

    def _passages(self, number: int, audio: Array, language: int, skip: Callable[[int], None]) -> list[_Passage]:
        """Split a recording into the passages to decode.

        What fits one window is decoded without timestamps, unless they are wanted or it may be silent.
        """
        if not len(audio):
            return []
        features = self.windows.features(audio)
        starts = np.arange(0, len(audio), self.windows.hop)[: len(features)]
        is_flat = np.maximum.reduceat(audio, starts) == np.minimum.reduceat(audio, starts)
        activity = self.windows.activity(features, is_flat)
        recording = _Recording(number, len(audio), features, activity, language, language >= 0)
        pieces = activity.passages(self.windows.size) if self.options.batched else [np.arange(len(starts))]
        passages = [
            _Passage(recording, each, self.options.is_timed or len(each) > self.windows.size) for each in pieces
        ]
        for passage in passages:
            self._skip_silence(passage)
        skip(len(starts) - sum(len(each.frames) for each in passages))
        return [each for each in passages if len(each.frames)]

    def _skip_silence(self, passage: _Passage) -> None:
        """Move past silence that fills half a window or ends the passage.

        Whisper writes words for such silence, and misses a phrase that begins only at a window's end.
        """
        frames = passage.frames
        is_silent = passage.recording.activity.is_silent
        pieces = (is_silent[frames[at : at + self.windows.size]] for at in range(0, len(frames), self.windows.size))
        length = 0
        for piece in pieces:
            length += len(piece) if piece.all() else int(piece.argmin())
            if not piece.all():
                break
        if length >= min(self.windows.size // 2, len(frames)):
            passage.frames = frames[length:]

    def _advance(self, passages: Sequence[_Passage]) -> None:
        """Decode the next window of each passage. Until a recording's language is known, only its first goes on."""
        unfinished = [each for each in passages if len(each.frames)]
        firsts = {each.recording.number: each for each in reversed(unfinished)}
        ready = [each for each in unfinished if each.recording.has_language or firsts[each.recording.number] is each]
        for is_timed, own in [(kind, [each for each in ready if each.is_timed == kind]) for kind in (False, True)]:
            if not own:
                continue
            languages = [each.recording.language if each.recording.has_language else -1 for each in own]
            attempts = self.windows.decode([*map(self._window, own)], languages, is_timed)
            for passage, attempt in zip(own, attempts, strict=True):
                if not is_timed and self.windows.doubts_speech(attempt) and not self.windows.is_silent(attempt):
                    passage.is_timed = True  # The no-speech rule was made for texts with timestamps.
                else:
                    self._settle(passage, attempt)
                    self._skip_silence(passage)

    def _window(self, passage: _Passage) -> Array:
        """Return the features of a passage's window.

        The features of a short recording go on into the silence that fills its window.
        """
        features = passage.recording.features
        size = self.windows.size
        return np.concatenate([features[passage.window(size)], features[len(passage.recording.activity.is_active) :]])[
            :size
        ]

    def _settle(self, passage: _Passage, attempt: Attempt) -> None:
        """Add a window's segments, and move past them."""
        recording = passage.recording
        frames = passage.window(self.windows.size)
        length = len(frames)
        if not self.windows.is_silent(attempt):
            spans, length = self._spans(attempt.tokens, length)
            is_silent = recording.activity.is_silent[frames]
            near = [is_silent[max(each.start - _TIMESTAMP_ERROR, 0) : each.stop + _TIMESTAMP_ERROR] for each in spans]
            spans = [each for each, own in zip(spans, near, strict=True) if each.tokens and not own.all()]
            is_unfinished = length < len(frames)
            is_aligned = spans and (self.options.is_timed or is_unfinished)
            words = self._words(recording.activity.at(frames), attempt, spans) if is_aligned else None
            # Whisper's timestamp may lie within a word, whose rest the next window would take for a word of its own.
            if words and is_unfinished:
                length = min(max(words[-1][-1].stop, length // 2), len(frames))
            for own in words or [[each] for each in spans]:
                timed = [self._timed(recording, frames, each) for each in own]
                for phrase in phrases(timed, _CUE_PAUSE):
                    whole = Segment.of(recording.number, phrase)
                    passage.segments.append(
                        replace(whole, language=attempt.language, seek=int(frames[0]), scores=attempt.scores)
                    )
            recording.language = attempt.language
            recording.has_language |= not self.windows.doubts_speech(attempt)
        passage.frames = passage.frames[length:]

    def _spans(self, tokens: list[int], length: int) -> tuple[list[Span], int]:
        """Split a window's tokens into finished segments, and return those and the frames that they cover.

        Two timestamps in a row stand between segments.
        """
        first = self.windows.settings["first_timestamp"]
        is_time = [token >= first for token in tokens]

        def frame(token: int) -> int:
            return int(min(2 * (token - first), length))

        def text(piece: Sequence[int]) -> list[int]:
            return [token for token in piece if token < first]

        borders = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not borders:
            return [Span(0, max(frame(max(tokens, default=first)), 0) or length, text(tokens))], length
        is_finished = is_time[-2:] == [False, True]
        borders += [len(tokens)] if is_finished else []
        pieces = [tokens[start:stop] for start, stop in pairwise([0, *borders])]
        spans = [Span(frame(piece[0]), frame(piece[-1]), text(piece)) for piece in pieces]
        return spans, length if is_finished else spans[-1].stop or length

    def _words(self, activity: Activity, attempt: Attempt, spans: list[Span]) -> list[list[Span]] | None:
        """The words of each span, if the artifact can align them."""
        scores = self.windows.cross_attention(attempt, [token for each in spans for token in each.tokens])
        if scores is None or activity.is_silent[::2].all():
            return None
        unspaced = [self.windows.settings["languages"].get(code) for code in _UNSPACED]
        is_spaced = self.windows.translate or attempt.language not in unspaced
        return aligned_words(scores, spans, activity, self.windows.spell, is_spaced=is_spaced)

    def _timed(self, recording: _Recording, frames: Array, span: Span) -> Word:
        """Make a timed word of a span of tokens.

        Some tokenizers spell a text's first token differently, so each span is spelled after the one before.
        """
        before = self.windows.spell(recording.latest)
        both = self.windows.spell([*recording.latest, *span.tokens])
        text = both.removeprefix(before) if both.startswith(before) else self.windows.spell(span.tokens)
        recording.latest = span.tokens
        borders = frames.take([span.start, max(span.stop - 1, span.start)], mode="clip") + np.arange(2)
        start, end = (np.minimum(borders * self.windows.hop, recording.samples) / self.sampling_rate).tolist()
        return Word(start, end, text, span.tokens)
