"""Reads a request's messages, and gives them the form that chat templates take."""

from typing import Any

from dimc.serve.json_fields import shown
from dimc.serve.limits import Limits
from dimc.serve.openai.context import invalid, require_few

# What chat templates call each role.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# For each role, its further fields that are texts, and what templates call those.
_TEXTS = {
    "assistant": {"name": "name", "reasoning": "reasoning_content", "reasoning_content": "reasoning_content"},
    "tool": {"name": "name", "tool_call_id": "tool_call_id"},
}
_ADDED_BY_CLIENTS = ("parsed",)  # A client adds this to an answer, from its content.
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


def messages_of(given: Any, limits: Limits) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not 0 < len(given) <= limits.texts:
        raise invalid("messages", f"messages is a list of from 1 to {limits.texts} items")
    messages = [_message(each, f"messages[{number}]") for number, each in enumerate(given)]
    require_few([*map(_all_text, messages)], "messages", limits)
    return messages


def _all_text(message: dict[str, Any]) -> str:
    texts = (each for name, each in message.items() if name != "role" and isinstance(each, str))
    return "".join([*texts, *map(str, message.get("tool_calls", ()))])


def _message(given: Any, param: str) -> dict[str, Any]:
    """Check one message, and give it the form that templates take."""
    role = given.get("role") if isinstance(given, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{param}.role", f"a message's role is one of {', '.join(_ROLES)}, not {shown(role)}")
    texts = _TEXTS.get(role, {"name": "name"})
    calls = given.get("tool_calls") if role == "assistant" else None
    # A client sends an earlier answer back as it came, with empty fields.
    for name in given.keys() - {"role", "content", *texts, *_ADDED_BY_CLIENTS, *(["tool_calls"] if calls else [])}:
        if given[name]:
            raise invalid(f"{param}.{name[:60]}", f"this server supports no {shown(name)} in a message of the {role}")
    content = given.get("content")
    is_missing = content is None and role == "assistant"
    message = {"role": _ROLES[role], "content": None if is_missing else text_of(content, f"{param}.content")}
    message |= {
        own: text_of(given[name], f"{param}.{name}") for name, own in texts.items() if given.get(name) is not None
    }
    return message | ({"tool_calls": _calls(calls, f"{param}.tool_calls")} if calls else {})


def _calls(given: Any, param: str) -> list[dict[str, Any]]:
    def call(each: Any) -> dict[str, Any]:
        match each:
            case {"id": str(key), "function": {"name": str(name), "arguments": str(arguments)}}:
                return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}
        raise invalid(
            param, f"a tool call has an id, and a function with a name and arguments as JSON, not {shown(each)}"
        )

    return [*map(call, given if isinstance(given, list) else [None])]


def text_of(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    raise invalid(param, f'this server takes a text here, or a list of parts of the type "text", not {shown(content)}')


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)
