"""Turns text into tokens and back, with what an artifact carries."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dimc.errors import DimcError
from dimc.support.extras import require_extra

Item = str | tuple[str, str]

# The strings from which `clean_up_tokenization_spaces` removes spaces, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# Their prefixes. A stream holds back a text that ends in one.
OPEN_ENDINGS = (*sorted({each[:end] for each in _SPACED for end in range(1, len(each))}),)

# A byte-level vocabulary writes the printable bytes as themselves, and the others in turn from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


class Tokenizer:
    """A tokenizer.json, run by the library `tokenizers`."""

    def __init__(
        self,
        description: Mapping[str, Any],
        truncation: Mapping[str, Any] | None = None,
        *,
        cleans_up_spaces: bool = False,
    ) -> None:
        """Read the tokenizer. A tokenizer.json may pad or truncate by itself, which is turned off."""
        require_extra("hf", "tokenizers")
        import tokenizers

        fields = {**description, "padding": None, "truncation": truncation}
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(fields))
            # Only version 1 has this step, and transformers pins many environments to an earlier one.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # The library raises plain Exceptions.
            raise DimcError(f"the library tokenizers cannot read this model's tokenizer.json: {error}") from None
        self._cleans_up_spaces = cleans_up_spaces
        self._added = {each["content"] for each in description.get("added_tokens") or []}
        self._is_byte_level = '"ByteLevel"' in json.dumps(description.get("decoder"))
        special = [each["content"] for each in description.get("added_tokens") or [] if each["special"]]
        self.special_tokens: dict[int, str] = {self._tokenizer.token_to_id(each): each for each in special}

    def encode(self, texts: Sequence[Item], *, adds_special_tokens: bool = True) -> list[Any]:
        """Return, for each text or pair, an encoding with its `ids` and `type_ids`."""
        return list(self._tokenizer.encode_batch(list(texts), add_special_tokens=adds_special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        return cleaned_up(self.verbatim(ids)) if self._cleans_up_spaces else self.verbatim(ids)

    def verbatim(self, ids: Sequence[int]) -> str:
        """Decode the tokens, and keep any spaces that `decode` would clean up."""
        return str(self._tokenizer.decode([*map(int, ids)]))

    def with_special_tokens(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([*map(int, ids)], skip_special_tokens=False))

    def token_bytes(self, number: int) -> bytes:
        """Return the bytes that a token stands for within a text. They may be a part of a character."""
        piece = self._tokenizer.id_to_token(number) or ""
        if piece in self._added:
            return str(piece).encode()
        if self._is_byte_level:
            return bytes(_BYTES.get(each, ord("?")) for each in piece)
        return bytes.fromhex(piece[3:5]) if _BYTE_PIECE.fullmatch(piece) else str(piece).replace("\u2581", " ").encode()

    def has(self, number: int) -> bool:
        return number >= 0 and self._tokenizer.id_to_token(number) is not None

    def number(self, token: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(token)
        return number

    def token(self, number: int) -> str:
        return str(self._tokenizer.id_to_token(number))


def cleaned_up(text: str) -> str:
    """The text without spaces before punctuation and contractions."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise DimcError(f"expected a text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DimcError(f"a text is not valid Unicode at character {error.start}; decode it as UTF-8") from None
    return text


def text_or_pair(item: object) -> Item:
    if isinstance(item, list | tuple) and len(item) == 2:
        return checked_text(item[0]), checked_text(item[1])
    return checked_text(item)
