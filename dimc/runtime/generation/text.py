"""Turns tokens into text as they come, and finds the stop strings in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Decode = Callable[[list[int]], str]
_CONTEXT_TOKENS = 4
_CHARACTER_BYTES = 4
_FIRST_SURROGATE = 0xD800
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Spelling:
    """A `Decode`, with what a stream of text needs to know of its tokenizer.

    `special_tokens` gives the text of the tokens that it leaves out. A text that has one of the `open_endings` may
    still change with the next token. A constrained text is decoded `verbatim`, if that differs.
    """

    decode: Decode
    special_tokens: Callable[[], Mapping[int, str]] = dict
    open_endings: tuple[str, ...] = ()
    verbatim: Decode | None = None

    def __call__(self, tokens: list[int]) -> str:
        return self.decode(tokens)


class Detokenizer:
    """Turns tokens into text, one at a time.

    A token's text may depend on those before it, as where a tokenizer drops a text's first space.
    """

    def __init__(self, decode: Decode, prompt: list[int], open_endings: tuple[str, ...] = ()) -> None:
        self._decode = decode
        self._open_endings = (_UNFINISHED, *open_endings)
        count = _CONTEXT_TOKENS
        while count < len(prompt) and not decode(prompt[-count:]):
            count *= 2
        # A context that began within a character would spoil all byte tokens that follow it.
        contexts = [prompt[-count - more :] for more in range(_CHARACTER_BYTES)]
        self._context = min(contexts, key=lambda each: decode(each).count(_UNFINISHED))
        self._unread: list[int] = []

    def add(self, token: int) -> str:
        """Take in a token, and return the text that is now certain. Several tokens may make up one character."""
        self._unread.append(token)
        text = self._unread_text()
        if not text or text.endswith(self._open_endings):
            return ""
        self._advance()
        return text

    def rest(self) -> str:
        """The text that was held back."""
        text = self._unread_text() if self._unread else ""
        if text:
            self._advance()
        return text

    def _advance(self) -> None:
        self._context = self._unread
        self._unread = []

    def _unread_text(self) -> str:
        before = self._decode(self._context)
        whole = self._decode(self._context + self._unread)
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(self._unread)


class StopStrings:
    """Finds stop strings in a growing text. What may be the start of one is held back, until it is known not to be.

    Decoding leaves special tokens out. So those that a stop string spells get `marks`: characters that no text holds.
    """

    def __init__(self, stops: Sequence[str], special_tokens: Mapping[int, str] | None = None) -> None:
        spelled = {token: text for stop in stops for token, text in (special_tokens or {}).items() if text in stop}
        self.marks = {token: chr(code) for code, token in enumerate(spelled, _FIRST_SURROGATE)}
        marked = [*stops]
        for token in sorted(spelled, key=lambda each: -len(spelled[each])):
            marked = [stop.replace(spelled[token], self.marks[token]) for stop in marked]
        self._stops = {*stops, *marked}
        self._unmarked = dict.fromkeys(map(ord, self.marks.values()))
        self._held = ""
        self.is_found = False

    def add(self, text: str, *, is_last: bool) -> str:
        """Take in more text, and return what is now known to come before any stop string."""
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_found = True
            return text[: min(starts)].translate(self._unmarked)
        open_starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if is_last else next(open_starts, len(text))
        self._held = text[end:]
        return text[:end].translate(self._unmarked)


class Speller:
    """Detokenizes one request's new tokens as they come, up to a stop string."""

    def __init__(
        self, decode: Decode | None, prompt: list[int], stops: Sequence[str], is_verbatim: bool = False
    ) -> None:
        spelling = decode if decode is None or isinstance(decode, Spelling) else Spelling(decode)
        if is_verbatim and spelling and spelling.verbatim:
            spelling = Spelling(spelling.verbatim, spelling.special_tokens)
        self.has_stops = bool(stops)
        self._detokenizer = Detokenizer(spelling, prompt, spelling.open_endings) if spelling else None
        self._stops = StopStrings(stops, spelling.special_tokens() if spelling else {})

    def spell(self, token: int, finish_reason: str | None) -> tuple[str, str | None]:
        """Return the text that is now certain, and the finish reason if this token is the last.

        An end token, whose reason is "stop", has no text.
        """
        mark = self._stops.marks.get(token, "")
        text = ""
        if self._detokenizer and finish_reason != "stop":
            text += self._detokenizer.add(token)
        if self._detokenizer and (finish_reason or mark):
            text += self._detokenizer.rest()
        text = self._stops.add(text + mark, is_last=bool(finish_reason))
        return text, "stop" if self._stops.is_found else finish_reason
