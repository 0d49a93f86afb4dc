"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from dimc.serve.converting import converting
from dimc.serve.events import EventStream
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import parse, shown
from dimc.serve.limits import Limits
from dimc.serve.openai.choices import ChoiceFormat, answer, decoder_task
from dimc.serve.openai.context import Context, invalid, require_few, tokenising
from dimc.serve.openai.decoding_options import DecodingOptions, decoding_options

# None of these changes what is generated.
_IGNORED = (
    "metadata",
    "parallel_tool_calls",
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
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "documents": [],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logprobs": [False],
    "modalities": [["text"]],
    "moderation": [],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": [],
    "web_search_options": [],
}
# What chat templates call each role.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_FORMAT = ChoiceFormat(
    param="messages",
    id_prefix="chatcmpl",
    kind="chat.completion",
    chunk_kind="chat.completion.chunk",
    whole=lambda _, text: {"message": {"role": "assistant", "content": text, "refusal": None}},
    piece=lambda text: {"delta": {"content": text} if text else {}},
    opening=lambda _: {"delta": {"role": "assistant", "content": ""}},
)


async def respond(context: Context, exchange: Exchange) -> Response | EventStream:
    messages, options = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    task = decoder_task(context, exchange, options)
    prompt = await tokenising(len(exchange.body), lambda: task.processor.prompt_ids(messages))
    return await answer(context, exchange, task, [prompt], options, _FORMAT, task.processor.chat_options)


def _decode(body: bytes, limits: Limits) -> tuple[list[dict[str, str]], DecodingOptions]:
    fields = parse(body)
    is_older = isinstance(fields, dict) and fields.get("max_completion_tokens") is None
    own = ["messages", "max_tokens", "max_completion_tokens", *_IGNORED]
    options = decoding_options(fields, "max_tokens" if is_older else "max_completion_tokens", None, own, _NEUTRAL)
    given = fields.get("messages")
    if not isinstance(given, list) or not 0 < len(given) <= limits.texts:
        raise invalid("messages", f"messages is a list of from 1 to {limits.texts} items")
    messages = [_message(each, f"messages[{number}]") for number, each in enumerate(given)]
    require_few([each["content"] + each.get("name", "") for each in messages], "messages", limits)
    return messages, options


def _message(given: Any, param: str) -> dict[str, str]:
    role = given.get("role") if isinstance(given, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{param}.role", f"a message's role is one of {', '.join(_ROLES)}, not {shown(role)}")
    # A client sends an earlier answer back as it came, with empty fields.
    for name in given.keys() - {"role", "content", "name"}:
        if given[name]:
            raise invalid(f"{param}.{name[:60]}", f"this server supports no {shown(name)} in a message")
    message = {"role": _ROLES[role], "content": _text(given.get("content"), f"{param}.content")}
    if given.get("name") is not None:
        message["name"] = _text(given["name"], f"{param}.name")
    return message


def _text(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    raise invalid(param, f'this server takes a text here, or a list of parts of the type "text", not {shown(content)}')


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
