"""Turns a chat into tokens. The template writes special tokens, while those typed in a message stay text."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, NoReturn

from dimc.errors import DimcError
from dimc.pipeline.text import Tokenizer, checked_text
from dimc.support.extras import require_extra

Message = Mapping[str, Any]

_TAG = re.compile(r"<.+>|\[.+\]")


class ChatEncoder:
    """Turns a chat into tokens, so that no message can inject a special token.

    Its tokenizer knows each special token only by a secret name, which no text can spell. A chat takes three steps:

    1. Whatever looks like a special token in a message is escaped, by a secret marker inside it.
    2. The template runs. The special tokens that are now intact are its own, and get their secret names.
    3. The markers are taken out, and the text is tokenized.
    """

    def __init__(
        self, template: str, roles: Mapping[str, str], control: Collection[str], description: Mapping[str, Any]
    ) -> None:
        """Prepare the template and the tokenizer.

        `roles` are the named special tokens. Added tokens among `control` count as special.
        """
        self.source = template
        self._template = _parsed(template)
        self._roles = roles
        added = description.get("added_tokens") or []
        # A single character is ordinary text too, even if it has a role such as padding.
        special = {each["content"] for each in added if each["special"] or each["content"] in control}
        special = {each for each in special if len(each) > 1}
        # Some tokenizers do not call their turns' tags special. An assistant writes some itself, as around a thought.
        tags = {each["content"] for each in added if _TAG.fullmatch(each["content"]) and each["content"] in template}
        self._marker = _secret()
        self._escape_answer = _escaper(special, self._marker)
        self._escape_other = _escaper(special | tags, self._marker)
        self._names = {token: _secret() for token in special | tags}
        self._added = re.compile(_any_of([each["content"] for each in added]))
        self._tokenizer = Tokenizer(_renamed(description, self._names))

    def encode(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The prompt for the assistant's next turn. `options` are further variables of the template."""
        from jinja2 import TemplateError

        given = {"messages": [*map(self._escaped, messages)], "tools": _map_texts(self._escape_other, tools) or None}
        own = {"documents": None, **_map_texts(self._escape_other, options or {}), "add_generation_prompt": True}
        try:
            text = self._template.render({**own, **self._roles, **given})
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise DimcError(f"the chat template refuses these messages: {error}".replace(self._marker, "")) from None
        text = self._added.sub(lambda token: self._names.get(token[0], token[0]), checked_text(text))
        (encoding,) = self._tokenizer.encode([text.replace(self._marker, "")], adds_special_tokens=False)
        return list(encoding.ids)

    def _escaped(self, message: Message) -> Message:
        escaped: dict[str, Any] = _map_texts(self._escape_other, message)
        if message["role"] == "assistant" and "content" in message:
            escaped["content"] = _map_texts(self._escape_answer, message["content"])
        return escaped


def checked_messages(messages: Sequence[Any]) -> Sequence[Message]:
    if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise DimcError('a chat is a list of messages such as {"role": "user", "content": "Hello"}')
    return messages


def _secret() -> str:
    """Return a random marker. It is of digits, which neither a template's filters nor a normalizer change."""
    return str(10**30 + secrets.randbelow(10**30))


def _any_of(texts: Collection[str]) -> str:
    """Return a regular expression that matches any of the texts, the longest first."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _escaper(tokens: Collection[str], marker: str) -> Callable[[str], str]:
    """Return a function that puts the marker after the first character of each of these tokens in a text.

    It also escapes the start of a token at the end of the text, which the next text might complete.
    """
    whole = re.compile(f"(?={_any_of(tokens)}).", re.DOTALL)
    starts = {token[:end] for token in tokens for end in range(1, len(token))}
    longest = max(map(len, starts), default=0)

    def escaped(text: str) -> str:
        end = len(text.rstrip())
        places = {each.end() for each in whole.finditer(text)}
        places |= {
            at + 1 for at in range(max(end - longest, 0), end) if text[at:end] in starts and not text[at].isalnum()
        }
        cuts = [0, *sorted(places), len(text)]
        return marker.join(text[start:stop] for start, stop in pairwise(cuts))

    return escaped


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_map_texts(change, key): _map_texts(change, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


def _renamed(description: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Give the control tokens their secret names.

    The tokens are renamed among the model's pieces too. So each keeps its id, and no word or merge gives it.
    """
    model = dict(description["model"])
    if isinstance(vocab := model["vocab"], list):
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in vocab]
    else:
        model["vocab"] = {names.get(piece, piece): number for piece, number in vocab.items()}
    if "merges" in model:
        pairs = (each.split(" ") if isinstance(each, str) else each for each in model["merges"])
        model["merges"] = [pair for pair in pairs if not any(piece in names for piece in (*pair, "".join(pair)))]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    tokens = description.get("added_tokens") or []
    added = [each | {"content": names.get(each["content"], each["content"])} for each in tokens]
    return {**description, "model": model, "added_tokens": added, "post_processor": None}


def _parsed(template: str) -> Any:
    """Parse a chat template, with what transformers gives a template.

    It comes from the checkpoint, so it runs in a sandbox.
    """
    require_extra("hf", "jinja2")
    from jinja2 import TemplateError, ext, nodes, parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(ext.Extension):
        """Marks the assistant's text for training, and changes no prompt."""

        tags = {"generation"}  # noqa: RUF012  (Jinja declares it so.)

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    def refuse(reason: str) -> NoReturn:
        raise TemplateError(reason)

    def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=lambda format: datetime.now().strftime(format))
    try:
        return environment.from_string(template)
    except TemplateError as error:
        raise DimcError(f"cannot read this model's chat template: {error}") from None
