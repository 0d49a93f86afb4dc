"""Turns tokens into text as they come, and finds the stop strings in it."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]
_CONTEXT_TOKENS = 4
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """A token's text may depend on those before it, as where a tokenizer drops a text's first space."""

    def __init__(self, decode: Decode, prompt: list[int]) -> None:
        self._decode = decode
        count = _CONTEXT_TOKENS
        while count < len(prompt) and not decode(prompt[-count:]):
            count *= 2
        self._context = prompt[-count:]
        self._unread: list[int] = []

    def add(self, token: int) -> str:
        """The text that is now certain. Several tokens may make up one character."""
        self._unread.append(token)
        text = self._unread_text()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._context = self._unread
        self._unread = []
        return text

    def rest(self) -> str:
        return self._unread_text() if self._unread else ""

    def _unread_text(self) -> str:
        before = self._decode(self._context)
        whole = self._decode(self._context + self._unread)
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(self._unread)


class StopStrings:
    """Text that may be the start of one is held back, until it is known not to be."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.is_found = False

    def add(self, text: str, *, is_last: bool) -> str:
        """The text that is now known to come before any of them."""
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_found = True
            return text[: min(starts)]
        open_starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if is_last else next(open_starts, len(text))
        self._held = text[end:]
        return text[:end]
