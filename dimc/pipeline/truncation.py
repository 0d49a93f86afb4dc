"""Tokenizes texts to a limited length, without reading more of a long text than that takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dimc.pipeline.text import Item, Tokenizer

_CHARACTERS_PER_TOKEN = 8  # Most texts have fewer.
_MARGIN = 256  # Cutting a text changes the tokens of its last word, which are fewer than this.


class Truncator:
    """Keeps `length` tokens, and drops those on the `side`. `whole` gives the same tokenizer without a limit."""

    def __init__(self, description: Mapping[str, Any], length: int, side: str, whole: Callable[[], Tokenizer]) -> None:
        limit = {"direction": side.title(), "max_length": length, "strategy": "LongestFirst", "stride": 0}
        self._tokenizer = Tokenizer(description, limit)
        self._length = length
        self._keeps_end = side == "left"
        self._whole = whole

    def encode(self, items: Sequence[Item]) -> list[Any]:
        """For each text or pair, an encoding with its `ids` and `type_ids`."""
        return self._tokenizer.encode([*map(self._shortened, items)])

    def _shortened(self, item: Item) -> Item:
        """One that gives the same tokens. The longer text of a pair stays the longer, since it gets the odd token."""
        if isinstance(item, str):
            return self._part(item, self._length)
        parts = [self._part(text, self._length) for text in item]
        if cut := [at for at in (1, 0) if parts[at] != item[at]]:
            longer = cut[0] if len(cut) == 1 else max(cut, key=lambda at: self._count(item[at]))
            parts[longer] = self._part(item[longer], max(self._length, self._count(parts[1 - longer])))
        return parts[0], parts[1]

    def _part(self, text: str, tokens: int) -> str:
        """Enough of the end that is kept to give more than so many tokens, or else all of the text."""
        size = _CHARACTERS_PER_TOKEN * (tokens + _MARGIN)
        while size < len(text):
            part = text[-size:] if self._keeps_end else text[:size]
            if self._count(part) >= tokens + _MARGIN:
                return part
            size *= 2
        return text

    def _count(self, text: str) -> int:
        (encoding,) = self._whole().encode([text], adds_special_tokens=False)
        return len(encoding.ids)
