"""Turns a chat with its tools and its format into a prompt, the options of a scheduler, and a reader of the answer."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dimc.errors import DimcError
from dimc.pipeline.chat import Message, checked_messages
from dimc.pipeline.language.answers import THOUGHT_TAGS, Answer
from dimc.pipeline.language.constraints import as_json
from dimc.pipeline.language.tools import CallFormat, Tools, call_format, knows_tools
from dimc.pipeline.processor import Processor
from dimc.runtime.generation.constraints import Constraint
from dimc.runtime.generation.sampling import OptionError

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_PROMPT_END = 8  # The last tokens of a prompt, in which a template may open or close a thought.
_ANY_TEXT = "/(?s:.*)/"
_ABOUT_TOOLS = """You can call these functions:
{}
To call one, write <tool_call>, then {{"name": NAME, "arguments": ARGUMENTS}} as JSON, and then </tool_call>."""


@dataclass(frozen=True)
class ChatRequest:
    """A chat with its tools and constraints.

    `rule` is what the answer's text has to match. `variables` are further ones for the template.
    """

    messages: Sequence[Message]
    tools: Tools = field(default_factory=lambda: Tools.of(None))
    rule: str | None = None
    variables: Any = None

    def __post_init__(self) -> None:
        checked_messages(self.messages)
        if not isinstance(self.variables, Mapping | None) or any(
            map((self.variables or {}).__contains__, _OWN_VARIABLES)
        ):
            message = f"chat_template_kwargs maps names other than {', '.join(_OWN_VARIABLES)} to their values"
            raise OptionError("chat_template_kwargs", message)
        as_json("chat_template_kwargs", self.variables)


class Chat:
    """A chat request that is ready to generate, with its `prompt` as token ids.

    Each generation needs its own `options()` for the scheduler, and its own `answer()` to parse its text.
    """

    def __init__(self, processor: Processor, request: ChatRequest) -> None:
        self._processor = processor
        self._request = request
        tools = request.tools
        encoder = processor.chat_encoder(has_tools=bool(tools.offered))
        self._format = call_format(encoder.source) if tools.callable else None
        messages = [*map(_with_parsed_arguments, request.messages)]
        if not knows_tools(encoder.source):
            messages = _with_tools_as_text(messages, tools)
        try:
            self.prompt = encoder.encode(messages, tools.offered, request.variables)
        except DimcError:
            if all(each.get("content", "") is not None for each in messages):
                raise
            # Many templates take a call's missing content only as an empty text.
            messages = [{**each, "content": each.get("content") or ""} for each in messages]
            self.prompt = encoder.encode(messages, tools.offered, request.variables)
        end = processor.tokenizer.with_special_tokens(self.prompt[-_PROMPT_END:]).rstrip()
        self._is_thinking = end.endswith(THOUGHT_TAGS[0])
        self._reasons = THOUGHT_TAGS[1] in encoder.source and not end.endswith(THOUGHT_TAGS[1])
        self._constraint = self._compiled() if request.rule or tools.is_required or tools.is_strict else None

    def options(self) -> dict[str, Any]:
        """The options for `Scheduler.submit`."""
        return self._processor.chat_options | ({"constraint": self._constraint()} if self._constraint else {})

    def answer(self) -> Answer:
        format = self._format
        texts = {*THOUGHT_TAGS} if self._reasons or self._is_thinking else set()
        texts |= {format.opening, format.closing or "", *format.others} if format else set()
        markers = {token: text for token, text in self._processor.tokenizer.special_tokens.items() if text in texts}
        return Answer(self._request.tools, format, markers, reasons=self._reasons, is_thinking=self._is_thinking)

    def _compiled(self) -> Callable[[], Constraint]:
        """Compile the grammar of the answer. The grammar is any thought, and then either calls or the text."""
        grammars = self._processor.grammars
        tools = self._request.tools
        rules = {"start": "answer"}

        def marker(text: str) -> str:
            return grammars.special_token(text) or json.dumps(text)

        def through(name: str, text: str) -> dict[str, str]:
            """The rule of any text that ends with its first such marker."""
            token = grammars.special_token(text)
            return {name: f"{_ANY_TEXT}? {token}"} if token else {f"{name}[lazy]": f"{_ANY_TEXT} {marker(text)}"}

        if self._is_thinking or self._reasons:
            thought = 'thought "\\n\\n"'
            rules["start"] = (
                f"{thought} answer" if self._is_thinking else f"({marker(THOUGHT_TAGS[0])} {thought})? answer"
            )
            rules |= through("thought", THOUGHT_TAGS[1])
        forms = []
        if format := self._format:
            rules |= format.rules(tools, marker)
            is_free = format.needs_opening and not tools.is_required and not self._request.rule
            rules |= through("preface", format.opening) if is_free else {}
            forms.append(
                "preface calls" if is_free else f"{marker(format.opening) if format.needs_opening else ''} calls"
            )
        if not tools.is_required:
            rules["text"] = self._request.rule or _free_text(format)
            forms.append("text")
        option = "response_format" if self._request.rule and not tools.is_required else "tools"
        return grammars.compiled(option, rules | {"answer": " | ".join(forms)})


def _free_text(format: CallFormat | None) -> str:
    """The rule of an answer that calls no tool."""
    return _ANY_TEXT if not format or format.needs_opening else r"/\s*[^{\s](?s:.*)/"


def _with_parsed_arguments(message: Message) -> Message:
    """Parse the arguments of a message's tool calls.

    OpenAI's calls have their arguments as JSON, and templates take them as an object.
    """

    def parsed(call: Any) -> Any:
        match call:
            case {"function": {"arguments": str(text)} as function}:
                try:
                    return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
                except (ValueError, RecursionError) as error:
                    raise OptionError("messages", f"the arguments of a tool call are not JSON: {error}") from None
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [*map(parsed, calls)]} if isinstance(calls, list | tuple) else message


def _with_tools_as_text(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Write tools and calls into the messages, for a template that would drop them.

    They are written out in Hermes's form.
    """
    written = [_with_calls_as_text(each) if each.get("tool_calls") else each for each in messages]
    if not tools.offered:
        return written
    about = _ABOUT_TOOLS.format("\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools.offered))
    if written[0]["role"] != "system":
        return [{"role": "system", "content": about}, *written]
    return [{**written[0], "content": f"{written[0].get('content')}\n\n{about}"}, *written[1:]]


def _with_calls_as_text(message: Message) -> Message:
    functions = (json.dumps(each.get("function", each), ensure_ascii=False) for each in message["tool_calls"])
    texts = [message.get("content"), *(f"<tool_call>\n{each}\n</tool_call>" for each in functions)]
    others = {name: each for name, each in message.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, texts))}
