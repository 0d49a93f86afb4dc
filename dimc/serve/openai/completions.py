"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from dimc.serve.converting import converting
from dimc.serve.events import EventStream
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, parse
from dimc.serve.limits import Limits
from dimc.serve.openai.choices import ChoiceFormat, answer, decoder_task
from dimc.serve.openai.context import Context, texts_or_tokens, tokenising
from dimc.serve.openai.decoding_options import DecodingOptions, decoding_options

_DEFAULT_TOKENS = 16
_NEUTRAL: dict[str, Sequence[object]] = {"add_special_tokens": [True], "logprobs": [], "suffix": [""]}


async def respond(context: Context, exchange: Exchange) -> Response | EventStream:
    given, echoes, options = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    task = decoder_task(context, exchange, options)
    are_texts = isinstance(given[0], str)
    prompts = given
    if are_texts:
        prompts = await tokenising(sum(map(len, given)), lambda: [*map(task.processor.prompt_ids, given)])

    def echo(index: int) -> str:
        prompt = given[index // options.choices]
        if not echoes:
            return ""
        return str(prompt) if are_texts else task.processor.tokenizer.decode(prompt)

    format = ChoiceFormat(
        param="prompt",
        id_prefix="cmpl",
        kind="text_completion",
        chunk_kind="text_completion",
        whole=lambda index, text: {"text": echo(index) + text},
        piece=lambda text: {"text": text},
        opening=lambda index: {"text": echo(index)} if echoes else None,
    )
    return await answer(context, exchange, task, prompts, options, format, task.processor.generation_options)


def _decode(body: bytes, limits: Limits) -> tuple[list[Any], bool, DecodingOptions]:
    fields = parse(body)
    options = decoding_options(fields, "max_tokens", _DEFAULT_TOKENS, ["prompt", "max_tokens", "echo"], _NEUTRAL)
    return texts_or_tokens(fields, "prompt", limits), bool(field(fields, "echo", bool, optional=True)), options
