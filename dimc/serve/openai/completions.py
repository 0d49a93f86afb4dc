"""/v1/completions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import anyio.to_thread
from starlette.responses import Response

from dimc.pipeline.language.logprobs import finite, token_text
from dimc.pipeline.text import Tokenizer
from dimc.pipeline.translation import Direction
from dimc.runtime.generation.logprobs import Logprobs
from dimc.runtime.generation.results import Generation, NewToken
from dimc.serve.converting import converting
from dimc.serve.events import EventStream
from dimc.serve.generating import Generations
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, parse
from dimc.serve.limits import Limits
from dimc.serve.openai.beams import obstacle_to_beam, searched
from dimc.serve.openai.choices import ChoiceFormat, Fields, answer, check_sizes, decoder_task, submitted
from dimc.serve.openai.context import Context, Task, invalid, texts_or_tokens, tokenising
from dimc.serve.openai.decoding_options import DecodingOptions, alternatives, decoding_options

_DEFAULT_TOKENS = 16
_DEFAULT_TOKENS_WITH_ENCODER = 256
_LANGUAGES = ("source_language", "target_language")
_NEUTRAL: dict[str, Sequence[object]] = {"add_special_tokens": [True], "suffix": [""], "use_beam_search": [False, True]}


@dataclass(frozen=True)
class _CompletionRequest:
    """A request for completions. With `only_echoes` it wants no new token, and the one that comes anyway is dropped.

    `given` names the fields that it has.
    """

    prompts: list[Any]
    options: DecodingOptions
    echoes: bool
    only_echoes: bool
    has_logprobs: bool
    beam: bool | None
    languages: Sequence[str | None]
    given: Collection[str]


async def respond(context: Context, exchange: Exchange) -> Response | EventStream:
    asked = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    task = decoder_task(context, exchange, asked.options)
    processor = task.processor
    direction = Direction.of(processor.settings, *asked.languages)
    given = asked.prompts
    prompts = given
    if isinstance(given[0], str):
        prompts = await tokenising(
            sum(map(len, given)), lambda: [direction.framed(processor.prompt_ids(each)) for each in given]
        )
    rule = asked.options.rule
    if processor.has_encoder:
        generations = await _with_encoder(context, exchange, task, asked, prompts, direction)
    elif asked.beam:
        raise invalid("use_beam_search", "only a model with an encoder has a beam search")
    else:
        own = (
            await anyio.to_thread.run_sync(processor.constrained_options, rule)
            if rule
            else processor.constrained_options(None)
        )
        generations = submitted(context, exchange, task, prompts, asked.options, "prompt", own)

    def writer(number: int, generation: Generation) -> _TextWriter:
        return _TextWriter(asked, processor.tokenizer, generation, given[number], prompts[number][0])

    format = ChoiceFormat("prompt", "cmpl", "text_completion", "text_completion", writer)
    return await answer(generations, prompts, asked.options, format, is_counted=not asked.only_echoes)


async def _with_encoder(
    context: Context,
    exchange: Exchange,
    task: Task,
    asked: _CompletionRequest,
    prompts: Sequence[list[int]],
    direction: Direction,
) -> Generations:
    """Start the generations of a model with an encoder.

    Such a model is used to find the one best text, so it samples only if it is asked to.
    """
    if asked.echoes:
        raise invalid("echo", "a model with an encoder does not continue its prompt, and so does not echo it")
    scheduled = {**asked.options.scheduled, "decoder_prompt": direction.decoder_prompt}
    scheduled |= {} if "temperature" in asked.given else {"temperature": 0}
    scheduled |= {} if "max_tokens" in asked.given else {"max_new_tokens": _DEFAULT_TOKENS_WITH_ENCODER}
    options = replace(asked.options, scheduled=scheduled)
    if asked.beam or (asked.beam is None and task.processor.settings["beam"] and not obstacle_to_beam(options)):
        check_sizes(context, task, prompts, options.choices, "prompt")
        return await searched(context, exchange, prompts, options, direction)
    return submitted(context, exchange, task, prompts, options, "prompt", task.processor.constrained_options(None))


def _decode(body: bytes, limits: Limits) -> _CompletionRequest:
    """Parse and check a request's body."""
    fields = parse(body)
    own = ["prompt", "max_tokens", "echo", "logprobs", *_LANGUAGES]
    options = decoding_options(fields, "max_tokens", _DEFAULT_TOKENS, own, _NEUTRAL)
    echoes = bool(field(fields, "echo", bool, optional=True))
    count = alternatives(fields, "logprobs")
    most = options.scheduled["max_new_tokens"]
    scheduled = {"max_new_tokens": most or 1, "logprobs": count, "prompt_logprobs": count if echoes else None}
    options = replace(options, scheduled={**options.scheduled, **scheduled})
    return _CompletionRequest(
        texts_or_tokens(fields, "prompt", limits),
        options,
        echoes,
        only_echoes=not most,
        has_logprobs=count is not None,
        beam=fields.get("use_beam_search"),
        languages=[field(fields, name, str, optional=True) for name in _LANGUAGES],
        given=[name for name, each in fields.items() if each is not None],
    )


class _TextWriter:
    """Writes one choice of a completion.

    A token's `text_offset` counts the characters before it, from the start of the choice's text.
    """

    def __init__(
        self, asked: _CompletionRequest, tokenizer: Tokenizer, generation: Generation, prompt: Any, first_token: int
    ) -> None:
        self._asked = asked
        self._tokenizer = tokenizer
        self._generation = generation
        self._first_token = first_token
        self._echo = "" if not asked.echoes else prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        self._offsets: list[int] = []
        self._length = len(self._echo)

    def opening(self) -> Fields | None:
        return (
            {"text": self._echo, "logprobs": self._logprob_fields(self._prompt_entries())}
            if self._asked.echoes
            else None
        )

    def add(self, piece: NewToken) -> Fields | None:
        if self._asked.only_echoes:
            return {"text": "", "finish_reason": "length"}
        self._offsets.append(self._length)
        self._length += len(piece.text)
        if not self._asked.options.is_streamed or not (piece.text or piece.finish_reason or self._asked.has_logprobs):
            return None
        logprobs = self._logprob_fields(self._new_entries(len(self._offsets) - 1))
        return {"text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def whole(self) -> Fields:
        logprobs = self._logprob_fields([*self._prompt_entries(), *self._new_entries(0)])
        if self._asked.only_echoes:
            return {"text": self._echo, "logprobs": logprobs, "finish_reason": "length"}
        generation = self._generation
        return {"text": self._echo + generation.text, "logprobs": logprobs, "finish_reason": generation.finish_reason}

    def _prompt_entries(self) -> list[tuple[int, Logprobs | None, int]]:
        """List the prompt's tokens with their log probabilities and offsets. The first token has no probability."""
        if not self._asked.echoes or not self._asked.has_logprobs:
            return []
        entries = []
        offset = 0
        for each in (None, *self._generation.prompt_logprobs):
            token = each.token if each else self._first_token
            entries.append((token, each, min(offset, len(self._echo))))
            data = self._tokenizer.token_bytes(token)
            is_unwritten = token in self._tokenizer.special_tokens and not self._echo.startswith(data.decode(), offset)
            data = b"" if is_unwritten else data.lstrip(b" ") if not offset and self._echo[:1] != " " else data
            offset += sum(byte & 0xC0 != 0x80 for byte in data)  # The first bytes of characters.
        return entries

    def _new_entries(self, first: int) -> list[tuple[int, Logprobs | None, int]]:
        pairs = zip(self._generation.logprobs[first : len(self._offsets)], self._offsets[first:], strict=False)
        return [(each.token, each, offset) for each, offset in pairs]

    def _logprob_fields(self, entries: Sequence[tuple[int, Logprobs | None, int]]) -> Fields | None:
        def top(own: Logprobs) -> dict[str, float]:
            """Return the likeliest tokens, with the token itself. Of two tokens with one text, the likelier stays."""
            ranked = sorted((own.top | {own.token: own.logprob}).items(), key=lambda item: item[1])
            return dict(reversed({token_text(self._tokenizer, token): finite(each) for token, each in ranked}.items()))

        if not self._asked.has_logprobs:
            return None
        return {
            "tokens": [token_text(self._tokenizer, token) for token, _, _ in entries],
            "token_logprobs": [own and finite(own.logprob) for _, own, _ in entries],
            "top_logprobs": [own and top(own) for _, own, _ in entries],
            "text_offset": [offset for _, _, offset in entries],
        }
