"""Turns text into tokens and back, with what an artifact carries."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from dimc.errors import DimcError
from dimc.support.extras import require_extra

Message = Mapping[str, Any]


class Tokenizer:
    def __init__(self, description: bytes, truncation: int | None = None) -> None:
        """A tokenizer.json may pad or truncate by itself, which is turned off."""
        require_extra("hf", "tokenizers")
        import tokenizers

        limit = {"direction": "Right", "max_length": truncation, "strategy": "LongestFirst", "stride": 0}
        fields = json.loads(description) | {"padding": None, "truncation": limit if truncation else None}
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(fields))
            # Version 1 has this further step, and transformers holds many environments below that.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # It raises no more special class.
            raise DimcError(f"the library tokenizers cannot read this model's tokenizer.json: {error}") from None

    def encode(self, texts: Sequence[str | tuple[str, str]], *, adds_special_tokens: bool = True) -> list[Any]:
        """For each text or pair, an encoding with its `ids` and `type_ids`."""
        return list(self._tokenizer.encode_batch(list(texts), add_special_tokens=adds_special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([*map(int, ids)]))

    def token(self, number: int) -> str:
        return str(self._tokenizer.id_to_token(number))


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise DimcError(f"expected a text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DimcError(f"a text is not valid Unicode at character {error.start}; decode it as UTF-8") from None
    return text


def render_chat(template: str | None, special_tokens: Mapping[str, str], messages: Sequence[Message]) -> str:
    """The prompt for the assistant's next turn. The template comes from the checkpoint, so it runs in a sandbox."""
    if not template:
        raise DimcError("this model has no chat template; give it plain text")
    if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise DimcError('a chat is a list of messages such as {"role": "user", "content": "Hello"}')
    require_extra("hf", "jinja2")
    from jinja2 import TemplateError

    try:
        return str(_parsed(template).render(messages=messages, add_generation_prompt=True, **special_tokens))
    except (TemplateError, TypeError) as error:
        raise DimcError(f"the chat template refuses these messages: {error}") from None


@functools.lru_cache
def _parsed(template: str) -> Any:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(reason: str) -> NoReturn:
        raise TemplateError(reason)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(template)
