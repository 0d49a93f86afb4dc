"""/v1/audio/transcriptions."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import JSONResponse, PlainTextResponse, Response

from dimc.format.dtypes import Array
from dimc.pipeline.audio import read_waveform
from dimc.serve.handling import Exchange, in_thread
from dimc.serve.json_fields import shown
from dimc.serve.openai.context import Context, Task, invalid, require_known

_PIECE_BYTES = 2**18
_MOST_FIELDS = 32
_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
# The values of each field that leave the result as this server makes it. The first is the default.
_CHOICES = {
    "response_format": ("json", "text", *_TIMED_FORMATS),
    "stream": ("false", "true"),
    "prompt": ("",),
    "temperature": ("0", "0.0"),
    "timestamp_granularities[]": ("segment",),
}


@dataclass(frozen=True)
class _Heard:
    text: str
    seconds: float
    language: str | None = None
    segments: Sequence[Mapping[str, Any]] = ()


async def respond(context: Context, exchange: Exchange) -> Response:
    form = await _form(exchange)
    try:
        require_known(form, ["file", "model", "language", *_CHOICES])
        options = {name: _choice(form, name) for name in _CHOICES}
        file, model, language = map(form.get, ("file", "model", "language"))
        if not isinstance(file, UploadFile):
            raise invalid("file", "file must be an uploaded file")
        if not isinstance(model, str) or isinstance(language, UploadFile):
            raise invalid("model", "model is needed, and it and language must be texts")
        task = context.task(exchange, model, "transcribe", "transcribe audio")
        format = options["response_format"]
        is_timed = format in _TIMED_FORMATS
        if is_timed and options["stream"] == "true":
            raise invalid("stream", f"a response in {format} cannot be streamed")
        if "whisper" not in task.processor.settings and (is_timed or language):
            raise invalid(None, f"the model {model} has neither timestamps nor a choice of language")
        rate = task.processor.settings["sampling_rate"]

        def hear() -> _Heard:
            """In one turn, so that a request which waits holds only its file and not its samples."""
            clip = read_waveform(file.file, "the file", rate, context.limits.audio_seconds)
            return _transcribe(task, clip, is_timed, language or None)

        heard = await in_thread(task.function, hear)
    finally:
        await form.close()
    return _events(heard) if options["stream"] == "true" else _formatted(heard, format)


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


def _choice(form: FormData, name: str) -> str:
    choices = _CHOICES[name]
    given = [each.lower() if isinstance(each, str) else "a file" for each in form.getlist(name)]
    if wrong := [each for each in given if each not in choices]:
        raise invalid(
            name, f"this server takes only {' or '.join(map(shown, choices))} as {name}, not {shown(wrong[0])}"
        )
    return given[-1] if given else choices[0]


def _transcribe(task: Task, clip: Array, is_timed: bool, language: str | None) -> _Heard:
    processor = task.processor
    budget = task.artifact.batch_tokens
    seconds = len(clip) / processor.settings["sampling_rate"]
    if "whisper" not in processor.settings:
        return _Heard(processor.ctc_texts(task.function, [clip], budget)[0], seconds)
    functions = task.artifact.functions
    (transcript,) = processor.whisper_transcripts(functions, [clip], budget, timestamps=is_timed, language=language)
    codes = {token: code for code, token in processor.languages.items()}
    segments = processor.scored_segments_of(transcript)
    return _Heard(processor.text_of(transcript), seconds, codes.get(transcript.language, "en"), segments)


def _formatted(heard: _Heard, format: str) -> Response:
    fields: dict[str, Any] = {"text": heard.text, "usage": {"type": "duration", "seconds": heard.seconds}}
    if format == "verbose_json":
        fields |= {
            "task": "transcribe",
            "language": heard.language,
            "duration": heard.seconds,
            "segments": heard.segments,
        }
    if format in ("json", "verbose_json"):
        return JSONResponse(fields)
    if format == "text":
        return PlainTextResponse(f"{heard.text}\n")
    mark = "," if format == "srt" else "."
    cues = [
        f"{_clock(each['start'], mark)} --> {_clock(each['end'], mark)}\n{each['text']}\n\n" for each in heard.segments
    ]
    if format == "srt":
        return PlainTextResponse("".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1)))
    return PlainTextResponse("".join(["WEBVTT\n\n", *cues]))


def _clock(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"


def _events(heard: _Heard) -> Response:
    """The text comes in one piece, once it is whole."""
    events = [
        {"type": "transcript.text.delta", "delta": heard.text},
        {"type": "transcript.text.done", "text": heard.text},
    ]
    return Response("".join(f"data: {json.dumps(each)}\n\n" for each in events), media_type="text/event-stream")
