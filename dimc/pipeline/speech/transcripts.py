"""What a caller asks of a speech model, the segments that it gives, and their forms as dicts and subtitles."""

import html
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class SpeechOptions:
    """The options of `Pipeline.transcribe`. Where one is None, the checkpoint decides."""

    timestamps: bool = False
    words: bool = False
    language: str | None = None
    translate: bool | None = None
    beam: bool | None = None
    prompt: str | None = None
    temperature: float = 0
    batched: bool = False

    @property
    def is_timed(self) -> bool:
        return bool(self.timestamps or self.words)


@dataclass(frozen=True)
class WindowScores:
    """What Whisper reports of a window. The probabilities are None if the artifact does not compute them."""

    temperature: float
    avg_logprob: float | None
    compression_ratio: float
    no_speech_prob: float | None


@dataclass(frozen=True)
class Word:
    """A word with its punctuation and any space before it. Its times are seconds."""

    start: float
    end: float
    text: str
    tokens: Sequence[int]


@dataclass(frozen=True)
class Segment:
    """A timed piece of the transcript of the clip with the index `clip`.

    The texts of a clip's segments join to its text, and so do their words.

    The last three fields are Whisper's: its language's token, and its window's first frame and scores.
    """

    clip: int
    start: float
    end: float
    text: str
    tokens: Sequence[int]
    words: Sequence[Word]
    language: int = -1
    seek: int = 0
    scores: WindowScores | None = None

    @classmethod
    def of(cls, clip: int, words: Sequence[Word]) -> Self:
        tokens = [token for each in words for token in each.tokens]
        return cls(clip, words[0].start, words[-1].end, "".join(each.text for each in words), tokens, words)


def phrases(words: Sequence[Word], pause: float, longest: float = float("inf")) -> Iterator[Sequence[Word]]:
    """Split words at each pause of `pause` seconds, and before a phrase would outlast `longest`."""
    first = 0
    for at in range(1, len(words) + 1):
        if (
            at == len(words)
            or words[at].start - words[at - 1].end >= pause
            or words[at].end - words[first].start > longest
        ):
            yield words[first:at]
            first = at


def text_of(segments: Iterable[Segment]) -> str:
    return "".join(each.text for each in segments).strip()


def text_pieces(segments: Iterable[Segment]) -> Iterator[str]:
    """A piece for each segment as it comes. The pieces join to `text_of` the segments."""
    held = None
    for each in segments:
        text = each.text.lstrip() if held is None else held + each.text
        if piece := text.rstrip():
            yield piece
            held = text[len(piece) :]
        elif held is not None:
            held = text


def word_fields(segment: Segment) -> list[dict[str, Any]]:
    return [{"word": each.text.strip(), "start": each.start, "end": each.end} for each in segment.words]


def segment_fields(segment: Segment, *, with_words: bool = False) -> dict[str, Any]:
    fields = {"start": segment.start, "end": segment.end, "text": segment.text.strip()}
    return fields | {"words": word_fields(segment)} if with_words else fields


def subtitles(segments: Iterable[dict[str, Any]], format: str) -> Iterator[str]:
    """The pieces of a file in the format srt or vtt, with a cue for the fields of each segment."""
    if format == "vtt":
        yield "WEBVTT\n\n"
    for number, each in enumerate(segments, 1):
        text = " ".join(each["text"].split())  # An empty line would end the cue.
        times = f"{_clock(each['start'])} --> {_clock(each['end'])}"
        if format == "vtt":
            yield f"{times}\n{html.escape(text, quote=False)}\n\n"
        else:
            yield f"{number}\n{times.replace('.', ',')}\n{text}\n\n"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
