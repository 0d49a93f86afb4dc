"""Generates the choices of a completion or a chat, and answers with all of them at once or in chunks."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.responses import JSONResponse, Response

from dimc.errors import DimcError
from dimc.runtime.generation.results import Generation, NewToken
from dimc.serve.events import EventStream
from dimc.serve.generating import Generations
from dimc.serve.handling import Exchange, Rejection
from dimc.serve.openai.context import Context, Task, invalid, tokenising
from dimc.serve.openai.decoding_options import DecodingOptions

Fields = Mapping[str, Any]
_CHARACTERS_PER_SCORE = 16  # Tokenising this many takes about as long as writing one token's log probabilities.


class ChoiceWriter(Protocol):
    """Writes one choice in a route's form. It gets every piece, whether or not they are streamed."""

    def opening(self) -> Fields | None:
        """What a stream has before the first piece."""

    def add(self, piece: NewToken) -> Fields | None:
        """Return the chunk to send for a piece, unless there is nothing to say yet."""

    def whole(self) -> Fields: ...


@dataclass(frozen=True)
class ChoiceFormat:
    """How one route writes its choices. `writer` makes the writer of a choice, given the number of its prompt."""

    param: str  # The request's field that holds the prompts.
    id_prefix: str
    kind: str
    chunk_kind: str
    writer: Callable[[int, Generation], ChoiceWriter]


def decoder_task(context: Context, exchange: Exchange, options: DecodingOptions) -> Task:
    task = context.task(exchange, options.model, "step", "continue a text: that takes a model with a step function")
    if task.processor.has_encoder and options.rule:
        raise invalid("response_format", "a model with an encoder takes no constraint")
    try:
        task.processor.require_tokenizer()
    except DimcError as error:
        raise invalid("model", str(error)) from None
    return task


def submitted(
    context: Context,
    exchange: Exchange,
    task: Task,
    prompts: Sequence[Sequence[int]],
    options: DecodingOptions,
    param: str,
    own_options: Callable[[], Mapping[str, Any]],
) -> Generations:
    """Submit all choices of each prompt. `own_options` gives each the checkpoint's options, and any constraint."""
    check_sizes(context, task, prompts, options.choices, param)
    numbers = range(options.choices)
    submissions = [(prompt, options.of_choice(number, own_options())) for prompt in prompts for number in numbers]
    return Generations.submitted(task.function, submissions, exchange, context.metrics)


async def answer(
    generations: Generations,
    prompts: Sequence[Sequence[int]],
    options: DecodingOptions,
    format: ChoiceFormat,
    *,
    is_counted: bool = True,
) -> Response | EventStream:
    """Respond with these generations, whole or as a stream. Their tokens are in the usage only if `is_counted`."""
    writers = [format.writer(index // options.choices, each) for index, each in enumerate(generations.all)]
    common = {"id": f"{format.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": options.model}
    prompt_tokens = sum(map(len, prompts))

    def usage() -> Fields:
        new = sum(len(each.tokens) for each in generations.all) if is_counted else 0
        cached = sum(each.cached_tokens for each in generations.all[:: options.choices])  # A prompt counts once.
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": new, "total_tokens": prompt_tokens + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    async def contents() -> AsyncGenerator[tuple[int, Fields], None]:
        begun = set()
        async with aclosing(generations.updates()) as updates:
            async for index, piece in updates:
                # Not sooner, since clients take the first chunk's time for that of the first token.
                if index not in begun and options.is_streamed and (opening := writers[index].opening()):
                    yield index, opening
                begun.add(index)
                if content := writers[index].add(piece):
                    yield index, content

    async def chunks() -> AsyncGenerator[object, None]:
        chunk = common | {"object": format.chunk_kind} | ({"usage": None} if options.streams_usage else {})
        async with aclosing(contents()) as each:
            async for index, content in each:
                yield chunk | {"choices": [_choice(index, content)]}
        if options.streams_usage:
            yield chunk | {"choices": [], "usage": usage()}
        yield "[DONE]"

    if options.is_streamed:
        return EventStream(chunks(), generations.cancel)
    async with aclosing(contents()) as each:
        async for _ in each:
            pass

    def whole() -> Response:
        choices = [_choice(index, writer.whole()) for index, writer in enumerate(writers)]
        return JSONResponse(common | {"object": format.kind, "choices": choices, "usage": usage()})

    scored = sum(len(each.logprobs) + len(each.prompt_logprobs) for each in generations.all)
    return await tokenising(scored * _CHARACTERS_PER_SCORE, whole)


def _choice(index: int, content: Fields) -> Fields:
    return {"index": index, "logprobs": None, "finish_reason": None, **content}


def check_sizes(context: Context, task: Task, prompts: Sequence[Sequence[int]], choices: int, param: str) -> None:
    assert task.function.scheduler
    limits = context.limits
    if len(prompts) * choices > limits.texts:
        raise invalid("n", f"a request may have {limits.texts} choices in all, not {len(prompts) * choices}")
    if (longest := max(map(len, prompts))) > (most := task.function.scheduler._checker.longest_prompt):
        message = f"this model's context has {most} tokens, and a prompt has {longest}"
        if task.function.scheduler._checker.is_short_of_cache:
            message = f"this server's cache holds {most} tokens, and a prompt has {longest}; raise its --cache-tokens"
        raise Rejection(400, message, param, "context_length_exceeded")
    if (tokens := sum(map(len, prompts)) * choices) > limits.tokens:
        raise invalid(param, f"a request may have {limits.tokens} tokens, not {tokens}")
