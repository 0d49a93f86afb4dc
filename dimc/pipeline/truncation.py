"""Tokenizes texts to a limited length, without reading more of a long text than that takes."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from dimc.pipeline.text import Item, Tokenizer

_CHARACTERS_PER_TOKEN = 8  # Most texts have fewer.
_MARGIN = 256  # Cutting a text changes the tokens of its last word, which are fewer than this.


class Truncator:
    """Tokenizes a text to at most `length` tokens, and drops those on the `side`.

    `whole` gives the same tokenizer without a limit.
    """

    def __init__(self, description: Mapping[str, Any], length: int, side: str, whole: Callable[[], Tokenizer]) -> None:
        limit = {"direction": side.title(), "max_length": length, "strategy": "LongestFirst", "stride": 0}
        self._tokenizer = Tokenizer(description, limit)
        self.length = length
        self._keeps_end = side == "left"
        self._whole = whole

    def encode(self, items: Sequence[Item]) -> list[Any]:
        """Return, for each text or pair, an encoding with its `ids` and `type_ids`."""
        return self._tokenizer.encode([*map(self._shortened, items)])

    @cached_property
    def special_tokens(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and those after it."""
        bare, marked = (self._whole().encode(["a"], adds_special_tokens=each)[0].ids for each in (False, True))
        start = next(at for at in range(len(marked) + 1) if marked[at : at + len(bare)] == bare)
        return [*marked[:start]], [*marked[start + len(bare) :]]

    def cuts(self, text: str) -> bool:
        """Return whether the text has more tokens than the limit."""
        return self._count(self._part(text, self.length)) + sum(map(len, self.special_tokens)) > self.length

    def cut(self, ids: Sequence[int], length: int) -> list[int]:
        """Keep at most `length` of a text's tokens, with the special tokens around them."""
        before, after = self.special_tokens
        inner = ids[len(before) : len(ids) - len(after)]
        dropped = max(len(ids) - length, 0)
        return [*before, *(inner[dropped:] if self._keeps_end else inner[: max(len(inner) - dropped, 0)]), *after]

    def beginning(self, text: str, tokens: int) -> str:
        """The longest start of a text that has at most `tokens` tokens."""
        if tokens >= self.length and not self._keeps_end:
            return text
        size = _CHARACTERS_PER_TOKEN * tokens
        while self._count(text[:size]) <= tokens:
            if size >= len(text):
                return text
            size = max(2 * size, 1)
        return text[: bisect(range(1, min(size, len(text)) + 1), tokens, key=lambda end: self._count(text[:end]))]

    def _shortened(self, item: Item) -> Item:
        """Cut a long text or pair down to one that gives the same tokens once truncated.

        The longer text of a pair stays the longer, since it gets the odd token.
        """
        if isinstance(item, str):
            return self._part(item, self.length)
        parts = [self._part(text, self.length) for text in item]
        if cut := [at for at in (1, 0) if parts[at] != item[at]]:
            longer = cut[0] if len(cut) == 1 else max(cut, key=lambda at: self._count(item[at]))
            parts[longer] = self._part(item[longer], max(self.length, self._count(parts[1 - longer])))
        return parts[0], parts[1]

    def _part(self, text: str, tokens: int) -> str:
        """Return enough of the kept end of a text to give more than `tokens` tokens, or else all of it."""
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
