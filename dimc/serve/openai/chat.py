"""/v1/chat/completions."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from dimc.pipeline.language.answers import Answer
from dimc.pipeline.language.chats import Chat, ChatRequest
from dimc.pipeline.language.logprobs import described
from dimc.pipeline.language.tools import Tools
from dimc.pipeline.text import Tokenizer
from dimc.runtime.generation.results import Generation, NewToken
from dimc.serve.converting import converting
from dimc.serve.events import EventStream
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, parse
from dimc.serve.limits import Limits
from dimc.serve.openai.choices import ChoiceFormat, Fields, answer, decoder_task, submitted
from dimc.serve.openai.context import Context, Task, invalid, tokenising
from dimc.serve.openai.decoding_options import DecodingOptions, alternatives, decoding_options
from dimc.serve.openai.messages import messages_of

# None of these changes what is generated.
_IGNORED = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
)
_NEUTRAL: dict[str, Sequence[object]] = {
    "add_generation_prompt": [True],
    "add_special_tokens": [False],
    "audio": [],
    "continue_final_message": [False],
    "documents": [],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "reasoning_effort": ["none"],
    "verbosity": [],
    "web_search_options": [],
}
_OWN = ("messages", "max_tokens", "max_completion_tokens", "logprobs", "top_logprobs", "chat_template_kwargs")
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")


async def respond(context: Context, exchange: Exchange) -> Response | EventStream:
    request, options = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    task, chat = await planned(context, exchange, request, options)
    generations = submitted(context, exchange, task, [chat.prompt], options, "messages", chat.options)

    def writer(_: int, generation: Generation) -> _MessageWriter:
        return _MessageWriter(chat.answer(), task.processor.tokenizer, generation, options)

    format = ChoiceFormat("messages", "chatcmpl", "chat.completion", "chat.completion.chunk", writer)
    return await answer(generations, [chat.prompt], options, format)


async def planned(
    context: Context, exchange: Exchange, request: ChatRequest, options: DecodingOptions
) -> tuple[Task, Chat]:
    """Prepare a chat's prompt and constraint. A grammar may take long to compile, however short it is."""
    task = decoder_task(context, exchange, options)
    size = sys.maxsize if request.rule or request.tools.callable else len(exchange.body)
    return task, await tokenising(size, lambda: Chat(task.processor, request))


def chat_request(fields: Mapping[str, Any], rule: str | None, limits: Limits) -> ChatRequest:
    is_parallel = field(fields, "parallel_tool_calls", bool, optional=True) is not False
    tools = Tools.of(fields.get("tools"), fields.get("tool_choice"), is_parallel)
    return ChatRequest(messages_of(fields.get("messages"), limits), tools, rule, fields.get("chat_template_kwargs"))


def _decode(body: bytes, limits: Limits) -> tuple[ChatRequest, DecodingOptions]:
    fields = parse(body)
    uses_max_tokens = isinstance(fields, dict) and fields.get("max_completion_tokens") is None
    own = [*_OWN, *_TOOL_FIELDS, *_IGNORED]
    options = decoding_options(
        fields, "max_tokens" if uses_max_tokens else "max_completion_tokens", None, own, _NEUTRAL
    )
    count = alternatives(fields, "top_logprobs")
    if field(fields, "logprobs", bool, optional=True):
        options = replace(options, scheduled={**options.scheduled, "logprobs": count or 0})
    elif count:
        raise invalid("top_logprobs", "top_logprobs goes with logprobs")
    return chat_request(fields, options.rule, limits), options


class _MessageWriter:
    """Writes one choice of a chat. Clients know its reasoning as `reasoning` or `reasoning_content`, so it has both."""

    def __init__(self, answer: Answer, tokenizer: Tokenizer, generation: Generation, options: DecodingOptions) -> None:
        self._answer = answer
        self._tokenizer = tokenizer
        self._generation = generation
        self._options = options
        self._tokens = 0
        self._calls = 0

    def opening(self) -> Fields:
        return {"delta": {"role": "assistant", "content": ""}}

    def add(self, piece: NewToken) -> Fields | None:
        """Take a new token, and return the chunk that it makes, if any."""
        first = self._tokens
        self._tokens += piece.finish_reason != "stop" or bool(piece.text)  # An end token is not listed.
        delta: dict[str, Any] = {}
        for name, value in self._answer.add(piece):
            if name == "tool_calls":
                delta.setdefault(name, []).append({"index": self._calls, **value})
                self._calls += 1
            else:
                delta[name] = delta.get(name, "") + value
        if not self._options.is_streamed:
            return None
        logprobs = self._logprobs(first)
        has_news = delta or piece.finish_reason or logprobs
        return (
            {"delta": _with_alias(delta), "logprobs": logprobs, "finish_reason": self._answer.finish_reason}
            if has_news
            else None
        )

    def whole(self) -> Fields:
        message = _with_alias(self._answer.message) | {"refusal": None}
        return {"message": message, "logprobs": self._logprobs(0), "finish_reason": self._answer.finish_reason}

    def _logprobs(self, first: int) -> Fields | None:
        if "logprobs" not in self._options.scheduled:
            return None
        own = self._generation.logprobs[first : self._tokens]
        return {"content": [described(self._tokenizer, each) for each in own], "refusal": None}


def _with_alias(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"reasoning": fields["reasoning_content"]} if "reasoning_content" in fields else fields
