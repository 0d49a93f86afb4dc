"""The lines that `dimc run` prints for text, images and audio."""

import json
from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from dimc.errors import DimcError
from dimc.pipeline.pipeline import Pipeline
from dimc.pipeline.speech.transcripts import subtitles

_MESSAGE_OPTIONS = {"tools", "tool_choice", "logprobs"}


class TranscriptFormat(StrEnum):
    text = auto()
    srt = auto()
    vtt = auto()
    json = auto()


def answer_options(
    schema: Path | None,
    regex: str | None,
    choice: Sequence[str] | None,
    tools: Path | None,
    tool_choice: str | None,
    logprobs: int | None,
    max_new_tokens: int | None,
) -> dict[str, Any]:
    """Return the options of `Pipeline.chat` that were given."""
    is_named = tool_choice not in (None, "auto", "none", "required")
    options = {
        "response_format": schema and {"type": "json_schema", "json_schema": {"schema": _read_json(schema)}},
        "regex": regex,
        "choice": choice or None,
        "tools": tools and _read_json(tools),
        "tool_choice": {"type": "function", "function": {"name": tool_choice}} if is_named else tool_choice,
        "logprobs": logprobs,
        "max_new_tokens": max_new_tokens,
    }
    return {name: each for name, each in options.items() if each is not None}


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DimcError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DimcError(f"{path} is not JSON in Unicode: {error}") from None


def answers(
    pipeline: Pipeline, texts: Sequence[str], function: str | None, is_chat: bool, options: Mapping[str, Any]
) -> list[str]:
    """Run the model's task on the texts, and return a line for each result."""
    if not {"encode", "step", "generate"} & {*pipeline.model}:
        raise DimcError("this model takes no --text")
    task = {"encode": "embed"}.get(function or "", function or pipeline.tasks[0])
    chats = [[{"role": "user", "content": text}] for text in texts]
    if _MESSAGE_OPTIONS & options.keys():
        if {"source_language", "target_language"} & options.keys():
            raise DimcError("the languages go with a translation, and the options about messages with a chat")
        return [json.dumps(each, ensure_ascii=False) for each in pipeline.chat(chats, **options)]
    if is_chat or options or task in ("generate", "generate_beam"):
        beam = function == "generate_beam" if function else None
        return list(pipeline.generate(chats if is_chat else texts, beam=beam, **options))
    if task == "classify":
        return [json.dumps(each, ensure_ascii=False) for each in pipeline.classify(texts)]
    if task == "answer":
        if len(texts) < 2:
            raise DimcError("give each question as a --text, and then their context as the last --text")
        return [json.dumps(each, ensure_ascii=False) for each in pipeline.answer([(q, texts[-1]) for q in texts[:-1]])]
    if task == "embed":
        return [json.dumps(each) for each in pipeline.embed(texts).tolist()]
    raise DimcError(f"{task} takes no --text")


def descriptions(pipeline: Pipeline, files: Sequence[Path], medium: str, function: str | None) -> list[str]:
    """Return the labels of each image or clip, or else its embedding."""
    verbs = [each for each in ("classify", "encode") if f"{each}_{medium}" in pipeline.model]
    if not verbs:
        raise DimcError(f"this model takes no {medium}")
    verb = function.removesuffix(f"_{medium}") if function else verbs[0]
    if verb not in verbs:
        raise DimcError(f"for {medium}, --function is {' or '.join(verbs)}")
    results = pipeline.classify(files) if verb == "classify" else pipeline.embed(files).tolist()
    return [json.dumps(each, ensure_ascii=False) for each in results]


def transcripts(
    pipeline: Pipeline, files: Sequence[Path], format: TranscriptFormat, timestamps: bool, options: Mapping[str, Any]
) -> list[str]:
    if format in ("srt", "vtt"):
        if len(files) > 1:
            raise DimcError(f"--format={format} prints one file of subtitles, and so takes one --audio")
        return ["".join(subtitles(pipeline.transcribe(files[0], timestamps=True, **options), format))[:-1]]
    results = pipeline.transcribe(files, timestamps=timestamps, words=format == "json", **options)
    if format == "json":
        return [json.dumps({"segments": each}, ensure_ascii=False) for each in results]
    if not timestamps:
        return list(results)
    lines = [[f"[{each['start']:.2f} - {each['end']:.2f}] {each['text']}" for each in own] for own in results]
    return ["\n\n".join(map("\n".join, lines))]
