"""/v1/audio/transcriptions and /v1/audio/translations."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import JSONResponse, PlainTextResponse, Response

from dimc.pipeline.audio import read_waveform
from dimc.pipeline.speech.transcription import languages, transcribe_clips
from dimc.pipeline.speech.transcripts import (
    Segment,
    SpeechOptions,
    segment_fields,
    subtitles,
    text_of,
    text_pieces,
    word_fields,
)
from dimc.serve.events import EventStream
from dimc.serve.handling import Exchange, in_thread
from dimc.serve.json_fields import shown
from dimc.serve.openai.context import Context, Task, invalid, require_known

_PIECE_BYTES = 2**18
_MOST_FIELDS = 32
_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_GRANULARITIES = "timestamp_granularities[]"
_TEXTS = ("model", "language", "prompt", "temperature")
# The first value of each field is its default.
_CHOICES = {
    "response_format": ("json", "text", *_TIMED_FORMATS),
    "stream": ("false", "true"),
    "chunking_strategy": ("", "auto"),
    _GRANULARITIES: ("segment", "word"),
}


async def respond(context: Context, exchange: Exchange, *, translates: bool = False) -> Response | EventStream:
    form = await _form(exchange)
    try:
        require_known(form, ["file", *_TEXTS, *_CHOICES])
        format = _chosen(form, "response_format")[-1]
        is_streamed = _chosen(form, "stream")[-1] == "true"
        options = _options(form, format, translates)
        if not isinstance(file := form.get("file"), UploadFile):
            raise invalid("file", "file must be an uploaded file")
        if not (model := _text(form, "model")):
            raise invalid("model", "model is needed")
        if options.is_timed and is_streamed:
            raise invalid("stream", f"a response in {format} cannot be streamed")
        task = context.task(exchange, model, "transcribe", "transcribe audio")
        rate = task.processor.settings["sampling_rate"]

        def begin() -> tuple[float, Iterator[Segment]]:
            """Decode the file and begin to transcribe it in one turn, so that a request which waits holds only its file
            and not its samples.
            """
            clip = read_waveform(file.file, "the file", rate, context.limits.audio_seconds)
            segments = transcribe_clips(
                task.processor, task.artifact.functions, [clip], task.artifact.batch_tokens, options
            )
            return len(clip) / rate, segments if is_streamed else iter([*segments])

        seconds, segments = await in_thread(task.function, begin)
    finally:
        await form.close()
    if is_streamed:
        return EventStream(_events(task, segments), lambda: None)
    return _formatted(task, [*segments], seconds, options, format)


async def _form(exchange: Exchange) -> FormData:
    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(exchange.body), _PIECE_BYTES):
            yield exchange.body[start : start + _PIECE_BYTES]

    headers = exchange.request.headers
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid(None, "the body must be multipart/form-data")
    try:
        return await MultiPartParser(headers, pieces(), max_files=1, max_fields=_MOST_FIELDS).parse()
    except (MultiPartException, ValueError) as error:
        raise invalid(None, f"the form cannot be read: {getattr(error, 'message', error)}") from None


def _chosen(form: FormData, name: str) -> Sequence[str]:
    """The values of a field, which may be repeated, or else its default."""
    choices = _CHOICES[name]
    given = [each.lower() if isinstance(each, str) else "a file" for each in form.getlist(name)]
    if wrong := [each for each in given if each not in choices]:
        taken = " or ".join(shown(each) for each in choices if each)
        raise invalid(name, f"this server takes only {taken} as {name}, not {shown(wrong[0])}")
    return given or choices[:1]


def _text(form: FormData, name: str) -> str | None:
    if isinstance(given := form.get(name), UploadFile):
        raise invalid(name, f"{name} must be a text, not a file")
    return given or None


def _options(form: FormData, format: str, translates: bool) -> SpeechOptions:
    """Read the options of a transcription from its form."""
    has_words = "word" in _chosen(form, _GRANULARITIES)
    if has_words and format != "verbose_json":
        raise invalid(_GRANULARITIES, "the times of words come only with the response_format verbose_json")
    given = _text(form, "temperature") or "0"
    try:
        temperature = float(given)
    except ValueError:
        raise invalid("temperature", f"temperature is a number from 0 to 1, not {shown(given)}") from None
    return SpeechOptions(
        timestamps=format in _TIMED_FORMATS,
        words=has_words,
        language=_text(form, "language"),
        translate=translates or None,
        prompt=_text(form, "prompt"),
        temperature=temperature,
        batched=_chosen(form, "chunking_strategy")[-1] == "auto",
    )


def _formatted(
    task: Task, segments: Sequence[Segment], seconds: float, options: SpeechOptions, format: str
) -> Response:
    """Write a finished transcript in the format that was asked for."""
    text = text_of(segments)
    if format == "text":
        return PlainTextResponse(f"{text}\n")
    if format in ("srt", "vtt"):
        return PlainTextResponse("".join(subtitles(map(segment_fields, segments), format)))
    fields: dict[str, Any] = {"text": text, "usage": {"type": "duration", "seconds": seconds}}
    if format == "verbose_json":
        fields |= {
            "task": "translate" if options.translate else "transcribe",
            "language": _language(task, segments, options),
            "duration": seconds,
            "segments": [_scored_fields(*each) for each in enumerate(segments)],
        }
    if options.words:
        fields["words"] = [word for each in segments for word in word_fields(each)]
    return JSONResponse(fields)


def _language(task: Task, segments: Sequence[Segment], options: SpeechOptions) -> str:
    """The code of the text's language. Only Whisper knows its own."""
    if "whisper" not in task.processor.settings:
        return ""
    codes = {token: code for code, token in languages(task.processor).items()}
    detected = codes.get(segments[-1].language) if segments else options.language
    return detected if detected and not options.translate else "en"


def _scored_fields(number: int, segment: Segment) -> dict[str, Any]:
    scores = asdict(segment.scores) if segment.scores else {}
    return {"id": number, "seek": segment.seek, **segment_fields(segment), "tokens": [*segment.tokens], **scores}


async def _events(task: Task, segments: Iterator[Segment]) -> AsyncGenerator[object, None]:
    """Yield an event for each segment as soon as it is final, and then one with the whole text."""
    pieces = text_pieces(segments)
    sent = []
    while piece := await in_thread(task.function, partial(next, pieces, "")):
        sent.append(piece)
        yield {"type": "transcript.text.delta", "delta": piece}
    yield {"type": "transcript.text.done", "text": "".join(sent)}
