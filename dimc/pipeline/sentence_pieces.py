"""Splits a text with SentencePiece itself, for a tokenizer that numbers the pieces by a vocabulary of its own."""

import re
from collections.abc import Mapping
from typing import Any

from dimc.errors import DimcError
from dimc.support.extras import require_extra


class PieceSplitter:
    """Splits texts with SentencePiece.

    `description` is a tokenizer.json that holds the vocabulary and the added tokens.

    If it `finds_codes`, a code such as >>de<< at the start of a text is one piece.
    """

    def __init__(self, model: bytes, description: Mapping[str, Any], *, end: str, finds_codes: bool) -> None:
        require_extra("hf", "sentencepiece")
        import sentencepiece

        try:
            self._model = sentencepiece.SentencePieceProcessor(model_proto=model)
        except RuntimeError as error:
            raise DimcError(f"the library sentencepiece cannot read this model's pieces: {error}") from None
        added = {each["content"]: each["id"] for each in description["added_tokens"]}
        self._numbers: dict[str, int] = description["model"]["vocab"] | added
        self._unknown = self._numbers[description["model"]["unk_token"]]
        self._added = re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})")
        self._end = end
        self._finds_codes = finds_codes

    def encode(self, text: str) -> list[int]:
        """Return the token ids of the text's pieces, and then the end token."""
        pieces: list[str] = []
        for number, part in enumerate(self._added.split(text)):
            pieces += [part] if number % 2 else self._pieces(part)
        return [self._numbers.get(piece, self._unknown) for piece in [*pieces, self._end]]

    def _pieces(self, text: str) -> list[str]:
        code = re.match("(?s)>>.*?<<", text) if self._finds_codes else None
        pieces: list[str] = self._model.encode(text[code.end() :] if code else text, out_type=str)
        return [code[0], *pieces] if code else pieces
