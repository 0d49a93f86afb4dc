"""The lines that `dimc run` prints for text and audio."""

import json
from collections.abc import Sequence
from pathlib import Path

from dimc.errors import DimcError
from dimc.pipeline.pipeline import Pipeline


def answers(pipeline: Pipeline, texts: Sequence[str], function: str | None, is_chat: bool) -> list[str]:
    task = {"encode": "embed"}.get(function or "", function or pipeline.tasks[0])
    if is_chat or task in ("generate", "generate_beam"):
        prompts = [[{"role": "user", "content": text}] if is_chat else text for text in texts]
        return list(pipeline.generate(prompts, beam=function == "generate_beam" if function else None))
    if task == "classify":
        return [json.dumps(each, ensure_ascii=False) for each in pipeline.classify(texts)]
    if task == "embed":
        return [json.dumps(each) for each in pipeline.embed(texts).tolist()]
    raise DimcError(f"{task} takes no --text")


def transcripts(pipeline: Pipeline, files: Sequence[Path], timestamps: bool) -> list[str]:
    results = pipeline.transcribe(files, timestamps=timestamps)
    if not timestamps:
        return list(results)
    lines = [[f"[{each['start']:.2f} - {each['end']:.2f}] {each['text']}" for each in own] for own in results]
    return ["\n\n".join(map("\n".join, lines))]
