"""The tools of a request, and the forms in which each family of models writes its calls."""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dimc.errors import DimcError
from dimc.pipeline.language.constraints import as_json, schema_rule
from dimc.runtime.generation.sampling import OptionError

_MOST_TOOLS = 128
_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ID_CHARACTERS = 9  # Mistral's templates take no other length.

Call = tuple[str, Mapping[str, Any]]  # A name, and arguments.


@dataclass(frozen=True)
class Tools:
    """The tools of one request.

    `offered` are as a template takes them. `callable` has the schema of each that an answer may call.
    """

    offered: Sequence[Mapping[str, Any]]
    callable: Mapping[str, Mapping[str, Any]]
    is_required: bool
    is_parallel: bool
    is_strict: bool

    @classmethod
    def of(cls, tools: Any, choice: Any = None, is_parallel: bool = True) -> Self:
        """Read the tools from OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
        tools = [] if tools is None else tools
        if not isinstance(tools, list | tuple) or len(tools) > _MOST_TOOLS:
            raise OptionError("tools", f"tools is a list of at most {_MOST_TOOLS} functions")
        as_json("tools", tools)
        schemas = dict(map(_named_schema, tools))
        if len(schemas) < len(tools):
            raise OptionError("tools", "two tools have one name")
        match choice:
            case None | "auto" | "none":
                names = [] if choice == "none" else [*schemas]
            case "required" if schemas:
                names = [*schemas]
            case {"type": "function", "function": {"name": str(name)}} if name in schemas:
                names = [name]
                is_parallel = False
            case _:
                message = 'tool_choice is "none" or "auto", or with tools "required" or one of those functions'
                raise OptionError("tool_choice", f"{message}, not {choice!r:.80}")
        is_strict = any(each["function"].get("strict") for each in tools)
        is_required = choice not in (None, "auto", "none")
        return cls(tools, {name: schemas[name] for name in names}, is_required, is_parallel, is_strict and bool(names))


def _named_schema(tool: Any) -> tuple[str, Mapping[str, Any]]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function} if _NAME.fullmatch(name):
            if isinstance(parameters := function.get("parameters") or _NO_PARAMETERS, Mapping):
                return name, {"type": "object", **parameters}
    form = '{"type": "function", "function": {"name": ..., "parameters": SCHEMA}}, with a name of one word'
    raise OptionError("tools", f"a tool is {form}, not {tool!r:.80}")


def tool_call(call: Call) -> dict[str, Any]:
    """Format a call as OpenAI gives it, with a new id."""
    name, arguments = call
    key = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_CHARACTERS))
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": key, "type": "function", "function": function}


Marker = Callable[[str], str]  # Gives the rule for a marker.


class CallFormat:
    """The format of tool calls of Hermes and Qwen: each call is an object between two tags.

    Calls begin after `opening`, and end at `closing` or else with the answer.
    """

    opening = "<tool_call>"
    closing: str | None = "</tool_call>"
    others: Sequence[str] = ()  # Further markers.
    arguments_key = "arguments"
    needs_opening = True

    def calls(self, text: str) -> list[Call] | None:
        """Parse the text after `opening` as tool calls, or return None if it is anything else."""
        calls = [*map(_call, _json_values(text))]
        return [*filter(None, calls)] if calls and all(calls) else None

    def rules(self, tools: Tools, marker: Marker) -> dict[str, str]:
        """Return the grammar of the calls. `calls` is all that follows the first `opening`."""
        rules = {f"arguments_{at}": schema_rule("tools", each) for at, each in enumerate(tools.callable.values())}
        each = [self._call_rule(name, arguments, marker) for name, arguments in zip(tools.callable, rules, strict=True)]
        return {"calls": self._calls_rule(tools.is_parallel, marker), "call": " | ".join(each), **rules}

    def _call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        start = f'{{"name": "{name}", "{self.arguments_key}": '
        return f'{json.dumps(start)} {arguments} "}}"'

    def _calls_rule(self, repeat: bool, marker: Marker) -> str:
        one = f'"\\n" call "\\n" {marker(self.closing or "")}'
        return f'{one} ("\\n" {marker(self.opening)} {one})*' if repeat else one


class _LlamaFormat(CallFormat):
    """Llama 3's format of tool calls, which is a bare object. Its templates take only one call in a message."""

    opening = "<|python_tag|>"
    closing = None
    arguments_key = "parameters"
    needs_opening = False

    def _calls_rule(self, repeat: bool, marker: Marker) -> str:
        return "call"


class _MistralFormat(CallFormat):
    """Mistral's format of tool calls. A list of objects follows the marker."""

    opening = "[TOOL_CALLS]"
    closing = None

    def _calls_rule(self, repeat: bool, marker: Marker) -> str:
        return '" "? "[" call (", " call)* "]"' if repeat else '" "? "[" call "]"'


class _NewerMistralFormat(_MistralFormat):
    """The format of tool calls in Mistral's newer models.

    Each call is the marker, the name, perhaps an id, and then the arguments.
    """

    others = ("[CALL_ID]", "[ARGS]")
    _HEAD = re.compile(r"\s*(?:\[TOOL_CALLS\])?\s*([\w.:-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")

    def calls(self, text: str) -> list[Call] | None:
        calls: list[Call] = []
        end = 0
        while head := self._HEAD.match(text, end):
            arguments, end = _json_at(text, head.end())
            if not isinstance(arguments, dict):
                return None
            calls.append((head[1], arguments))
        return calls if calls and not text[end:].strip() else super().calls(text)

    def _call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        return f'"{name}" {marker("[ARGS]")} {arguments}'

    def _calls_rule(self, repeat: bool, marker: Marker) -> str:
        return f"call ({marker(self.opening)} call)*" if repeat else "call"


def knows_tools(template: str) -> bool:
    return bool(re.search(r"\btools\b", "".join(re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL))))


def call_format(template: str) -> CallFormat:
    """Return the format of tool calls that a chat template writes. A template that knows no tools is given Hermes's."""
    if "[TOOL_CALLS]" in template:
        return _NewerMistralFormat() if "[ARGS]" in template else _MistralFormat()
    if not knows_tools(template) or ("<tool_call>" in template and not re.search("<function=|<arg_key>", template)):
        return CallFormat()
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return _LlamaFormat()
    raise DimcError(
        "this model writes tool calls in a form that dimc cannot read; it reads Qwen's, Llama 3's and Mistral's"
    )


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _json_at(text: str, start: int) -> tuple[object, int]:
    """Parse the JSON at `start`. Return the value and its end, or else None and the text's end."""
    try:
        return json.JSONDecoder(parse_constant=_refuse).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, len(text)


def _json_values(text: str) -> list[object]:
    """Parse the JSON values that follow each other, alone or in lists."""
    values: list[object] = []
    end = 0
    while (start := len(text) - len(text[end:].lstrip(" \t\r\n;,"))) < len(text):
        value, end = _json_at(text, start)
        values += value if isinstance(value, list) else [value]
    return values


def _call(value: object) -> Call | None:
    match value:
        case {"name": str(name), "arguments": str(text)}:
            return _call({"name": name, "parameters": _json_at(text, 0)[0]})
        case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
            return name, arguments
        case {"name": str(name), **others} if not others:
            return name, {}
    return None
