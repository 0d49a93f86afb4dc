"""Generates the choices of a completion or a chat, and answers with all of them at once or in chunks."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse, Response

from dimc.errors import DimcError
from dimc.serve.events import EventStream
from dimc.serve.generating import Generations
from dimc.serve.handling import Exchange, Rejection
from dimc.serve.openai.context import Context, Task, invalid
from dimc.serve.openai.decoding_options import DecodingOptions

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class ChoiceFormat:
    """How a route writes a choice's text: whole, or a piece of it. A stream begins each choice with its `opening`."""

    param: str  # Of the prompts.
    id_prefix: str
    kind: str
    chunk_kind: str
    whole: Callable[[int, str], Fields]
    piece: Callable[[str], Fields]
    opening: Callable[[int], Fields | None]


def decoder_task(context: Context, exchange: Exchange, options: DecodingOptions) -> Task:
    task = context.task(exchange, options.model, "step", "continue a text: that takes a language model with no encoder")
    try:
        task.processor.require_tokenizer()
    except DimcError as error:
        raise invalid("model", str(error)) from None
    return task


async def answer(
    context: Context,
    exchange: Exchange,
    task: Task,
    prompts: Sequence[Sequence[int]],
    options: DecodingOptions,
    format: ChoiceFormat,
    defaults: Mapping[str, Any],
) -> Response | EventStream:
    """`defaults` are the checkpoint's options for the scheduler."""
    _check_sizes(context, task, prompts, options.choices, format.param)
    by_choice = [options.of_choice(number, defaults) for number in range(options.choices)]
    submissions = [(prompt, each) for prompt in prompts for each in by_choice]
    generations = Generations(task.function, submissions, exchange, context.metrics)
    common = {"id": f"{format.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": options.model}
    prompt_tokens = sum(map(len, prompts))

    def usage() -> Fields:
        new = sum(len(each.tokens) for each in generations.all)
        cached = sum(each.cached_tokens for each in generations.all[:: options.choices])  # A prompt counts once.
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": new, "total_tokens": prompt_tokens + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    async def chunks() -> AsyncGenerator[object, None]:
        chunk = common | {"object": format.chunk_kind} | ({"usage": None} if options.streams_usage else {})
        begun = set()
        async with aclosing(generations.updates()) as updates:
            async for index, piece in updates:
                # Not sooner, since clients take the first chunk's time for that of the first token.
                if index not in begun and (opening := format.opening(index)):
                    yield chunk | {"choices": [_choice(index, opening, None)]}
                begun.add(index)
                if piece.text or piece.finish_reason:
                    yield chunk | {"choices": [_choice(index, format.piece(piece.text), piece.finish_reason)]}
        if options.streams_usage:
            yield chunk | {"choices": [], "usage": usage()}
        yield "[DONE]"

    if options.is_streamed:
        return EventStream(chunks(), generations.cancel)
    await generations.finish()
    choices = [
        _choice(index, format.whole(index, each.text), each.finish_reason) for index, each in enumerate(generations.all)
    ]
    return JSONResponse(common | {"object": format.kind, "choices": choices, "usage": usage()})


def _choice(index: int, content: Fields, finish_reason: str | None) -> Fields:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _check_sizes(context: Context, task: Task, prompts: Sequence[Sequence[int]], choices: int, param: str) -> None:
    assert task.function.scheduler
    limits = context.limits
    if len(prompts) * choices > limits.texts:
        raise invalid("n", f"a request may have {limits.texts} choices in all, not {len(prompts) * choices}")
    if (longest := max(map(len, prompts))) > (most := task.function.scheduler.context):
        message = f"this model's context has {most} tokens, and a prompt has {longest}"
        if task.function.scheduler._is_short_of_cache:
            message = f"this server's cache holds {most} tokens, and a prompt has {longest}; raise its --cache-tokens"
        raise Rejection(400, message, param, "context_length_exceeded")
    if (tokens := sum(map(len, prompts)) * choices) > limits.tokens:
        raise invalid(param, f"a request may have {limits.tokens} tokens, not {tokens}")
