"""Generating for a step function that need not have a tokenizer: tokens go in, and tokens come out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, Response

from dimc.errors import DimcError, suggest
from dimc.pipeline.processor import Processor
from dimc.serve.converting import converting
from dimc.serve.events import EventStream
from dimc.serve.generating import SAMPLING_FIELDS, Generations, stop_strings
from dimc.serve.handling import Exchange, Handling
from dimc.serve.json_fields import field, parse, shown
from dimc.serve.served import ServedFunction

_PARAMETERS = ("max_new_tokens", "end", "stop", "cache_salt", "decoder_prompt", *SAMPLING_FIELDS)


async def generate_tokens(
    function: ServedFunction, processor: Processor | None, handling: Handling, exchange: Exchange, is_streamed: bool
) -> Response | EventStream:
    if not function.scheduler:
        raise DimcError(f"{exchange.model} is no step function, with caches and ragged rows of tokens; call its infer")
    prompt, given = await converting(len(exchange.body), _decode, exchange.body, handling.limits.tokens)
    options = (processor.generation_options if processor else {}) | given
    generations = Generations.submitted(function, [(prompt, options)], exchange, handling.metrics)
    if is_streamed:
        return EventStream(_events(generations), generations.cancel)
    await generations.finish()
    (generation,) = generations.all
    return JSONResponse({"tokens": generation.tokens, "finish_reason": generation.finish_reason})


async def _events(generations: Generations) -> AsyncGenerator[object, None]:
    async with aclosing(generations.updates()) as updates:
        async for _, piece in updates:
            yield {"tokens": [piece.token], "finish_reason": piece.finish_reason}


def _decode(body: bytes, most_tokens: int) -> tuple[list[int], dict[str, Any]]:
    fields = parse(body)
    prompt = field(fields, "tokens", list)
    if len(prompt) > most_tokens:
        raise DimcError(f"a request may have {most_tokens} tokens, not {len(prompt)}")
    parameters = field(fields, "parameters", dict, optional=True) or {}
    for given, known in ((fields, ("tokens", "parameters")), (parameters, _PARAMETERS)):
        for name in given.keys() - known:
            raise DimcError(f"this route has no field {shown(name)}{suggest(name[:60], known)}")
    options = {name: value for name, value in parameters.items() if value is not None}
    return prompt, options | {"stop": stop_strings(parameters.get("stop"))}
