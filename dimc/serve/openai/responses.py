"""/v1/responses. The server stores nothing, so a request brings its whole history. It is read as a chat."""

import time
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from starlette.responses import JSONResponse, Response

from dimc.pipeline.language.chats import ChatRequest
from dimc.pipeline.language.constraints import output_rule
from dimc.serve.converting import converting
from dimc.serve.events import EventStream
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, parse, shown
from dimc.serve.limits import Limits
from dimc.serve.openai.chat import chat_request, planned
from dimc.serve.openai.choices import submitted
from dimc.serve.openai.context import Context, invalid, require_known
from dimc.serve.openai.decoding_options import DecodingOptions, alternatives, decoding_options
from dimc.serve.openai.messages import text_of
from dimc.serve.openai.response_items import OutputItems

_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "text", "top_logprobs", "top_p")
_OWN = ("input", "include", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", *_ECHOED)
# None of these changes what is generated.
_IGNORED = (
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
)
_NEUTRAL: dict[str, Sequence[object]] = {
    "background": [False],
    "max_tool_calls": [],
    "n": [1],
    "reasoning": [{}, {"effort": "none"}],
    "response_format": [],
    "truncation": ["disabled"],
}
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt")
_LOGPROBS = "message.output_text.logprobs"


@dataclass(frozen=True)
class _ResponseRequest:
    chat: ChatRequest
    options: DecodingOptions
    echoed: Mapping[str, Any]


async def respond(context: Context, exchange: Exchange) -> Response | EventStream:
    asked = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    task, chat = await planned(context, exchange, asked.chat, asked.options)
    generations = submitted(context, exchange, task, [chat.prompt], asked.options, "input", chat.options)
    (generation,) = generations.all
    items = OutputItems(chat.answer(), task.processor.tokenizer, generation)
    begun = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time()), **asked.echoed}
    begun |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}

    def ended() -> dict[str, Any]:
        given = len(chat.prompt)
        new = len(generation.tokens)
        usage = {
            "input_tokens": given,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": items.reasoning_tokens},
            "total_tokens": given + new,
        }
        is_cut = generation.finish_reason == "length"
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {}
        return begun | {"status": "completed", "output": items.all, "usage": usage} | cut

    async def events() -> AsyncGenerator[dict[str, Any], None]:
        yield {"type": "response.created", "response": begun}
        yield {"type": "response.in_progress", "response": begun}
        async with aclosing(generations.updates()) as updates:
            async for _, piece in updates:
                for event in items.add(piece):
                    yield event
        response = ended()
        yield {"type": f"response.{response['status']}", "response": response}

    async def numbered() -> AsyncGenerator[object, None]:
        number = 0
        async with aclosing(events()) as each:
            async for event in each:
                yield event | {"sequence_number": number}
                number += 1

    if asked.options.is_streamed:
        return EventStream(numbered(), generations.cancel, names_events=True)
    async with aclosing(events()) as each:
        async for _ in each:
            pass
    return JSONResponse(ended())


def _decode(body: bytes, limits: Limits) -> _ResponseRequest:
    """Parse and check a request's body."""
    fields = parse(body)
    field(fields, "model", str)
    for name in filter(fields.get, _STATEFUL_FIELDS):
        raise invalid(name, f"this server stores nothing, and so has no {name}; send the whole history as input")
    options = decoding_options(fields, "max_output_tokens", None, [*_OWN, *_IGNORED], _NEUTRAL)
    count = alternatives(fields, "top_logprobs")
    if count or _LOGPROBS in (field(fields, "include", list, optional=True) or []):
        options = replace(options, scheduled={**options.scheduled, "logprobs": count or 0})
    instructions = field(fields, "instructions", str, optional=True)
    tools = field(fields, "tools", list, optional=True) or []
    choice = fields.get("tool_choice") or "auto"
    as_chat = {
        "messages": [
            *([{"role": "system", "content": instructions}] if instructions else []),
            *_messages(fields.get("input")),
        ],
        "tools": [*map(_nested, tools)],
        "tool_choice": _nested(choice),
    }
    rule = _text_rule(field(fields, "text", dict, optional=True) or {}) or options.rule
    request = chat_request(fields | as_chat, rule, limits)
    echoed = {name: fields.get(name) for name in ("model", *_ECHOED)} | {"tools": tools, "tool_choice": choice}
    return _ResponseRequest(
        request, options, echoed | {"parallel_tool_calls": request.tools.is_parallel, "store": False}
    )


def _nested(given: Any) -> Any:
    """Convert a function tool of the Responses API to the nested form of a chat."""
    if not isinstance(given, dict) or given.get("type") != "function":
        return given
    return {"type": "function", "function": {name: each for name, each in given.items() if name != "type"}}


def _text_rule(text: Mapping[str, Any]) -> str | None:
    require_known([name for name, each in text.items() if each is not None], ["format"])
    format = field(text, "format", dict, optional=True)
    return output_rule(format and {"type": format.get("type"), "json_schema": format})


def _messages(given: Any) -> list[dict[str, Any]]:
    """Turn input items into messages.

    An assistant's thought, text and calls are items of their own here, and one message in a chat.
    """
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or not given:
        raise invalid("input", f"input is a text or a list of items, not {shown(given)}")
    messages: list[dict[str, Any]] = []

    def assistant(*unset: str) -> dict[str, Any]:
        """Return the assistant's last message, or begin a new one if that has any of the fields `unset` already."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unset)):
            messages.append({"role": "assistant", "content": None})
        return messages[-1]

    for number, item in enumerate(given):
        param = f"input[{number}]"
        match item:
            case {"type": "function_call", "call_id": key, "name": name, "arguments": arguments}:
                call = {"id": key, "function": {"name": name, "arguments": arguments}}
                assistant().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": key, "output": output}:
                messages.append({"role": "tool", "tool_call_id": key, "content": text_of(output, param)})
            case {"type": "reasoning"}:
                assistant("content", "tool_calls", "reasoning")["reasoning"] = text_of(item.get("content") or "", param)
            case {"role": "assistant", "content": content}:
                assistant("content", "tool_calls")["content"] = text_of(content, param)
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": text_of(content, param)})
            case _:
                raise invalid(
                    param, f"an item is a message, a thought, a function's call or its output, not {shown(item)}"
                )
    return messages
