"""Takes an assistant's answer apart while it is generated: into its thoughts, its text and its tool calls."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dimc.pipeline.language.tools import CallFormat, Tools, tool_call
from dimc.runtime.generation.results import NewToken

THOUGHT_TAGS = ("<think>", "</think>")


class Delta(NamedTuple):
    """A further piece of the message: a text for `content` or `reasoning_content`, or a whole call for `tool_calls`."""

    field: str
    value: Any


class Answer:
    """Parses one answer as it is generated.

    Text that may be the start of a marker is held back. A tool call that does not parse stays text.

    `markers` has the text of those special tokens that matter here. The answer may begin with a thought if it
    `reasons`, and begins within one if it `is_thinking`.
    """

    def __init__(
        self, tools: Tools, format: CallFormat | None, markers: Mapping[int, str], *, reasons: bool, is_thinking: bool
    ) -> None:
        self.finish_reason: str | None = None
        self._tools = tools
        self._format = format
        self._markers = markers
        self._deltas: list[Delta] = []
        self._has_calls = False
        self._unread = ""
        self._opened = ""  # The present call's opening marker, which becomes text if the call does not parse.
        self._searched = 0  # No closing marker before this ends the present call.
        self._is_last = False
        self._trims = is_thinking  # Whether white space after a marker is still to be dropped.
        # Each state reads what it can, and returns whether another state has taken over.
        self._state: Callable[[], bool] = self._thought if is_thinking else self._start if reasons else self._bare_call

    def add(self, piece: NewToken) -> list[Delta]:
        """Take in a token's piece, and return what has become certain with it."""
        known = len(self._deltas)
        self._unread += piece.text + ("" if piece.finish_reason == "stop" else self._markers.get(piece.token, ""))
        self._is_last = bool(piece.finish_reason)
        while True:
            if self._trims:
                self._unread = self._unread.lstrip()
                self._trims = not self._unread
            if not self._state():
                break
        self.finish_reason = "tool_calls" if piece.finish_reason == "stop" and self._has_calls else piece.finish_reason
        return self._deltas[known:]

    @property
    def message(self) -> dict[str, Any]:
        """The message so far, as OpenAI gives it and a chat template takes it."""
        calls, content, thoughts = (
            [each.value for each in self._deltas if each.field == field]
            for field in ("tool_calls", "content", "reasoning_content")
        )
        message: dict[str, Any] = {"role": "assistant", "content": "".join(content) if content or not calls else None}
        message |= {"reasoning_content": "".join(thoughts)} if thoughts else {}
        return message | ({"tool_calls": calls} if calls else {})

    def _enter(self, state: Callable[[], bool], *, trims: bool = False) -> bool:
        self._state = state
        self._trims = trims
        self._searched = 0
        return True

    def _emit(self, field: str, end: int) -> None:
        if end:
            self._deltas.append(Delta(field, self._unread[:end]))
            self._unread = self._unread[end:]

    def _emit_until(self, field: str, marker: str) -> bool:
        """Emit the text before a marker and its white space. Returns whether the marker has come, and takes it off."""
        text = self._unread
        if (start := text.find(marker)) >= 0:
            end = len(text[:start].rstrip())
            self._emit(field, end)
            self._opened = text[end : start + len(marker)]
            self._unread = text[start + len(marker) :]
            return True
        starts = (at for at in range(max(len(text) - len(marker), 0), len(text)) if marker.startswith(text[at:]))
        self._emit(field, len(text) if self._is_last else len(text[: next(starts, None)].rstrip()))
        return False

    def _start(self) -> bool:
        opening = THOUGHT_TAGS[0]
        text = self._unread.lstrip()
        if text.startswith(opening):
            self._unread = text.removeprefix(opening)
            return self._enter(self._thought, trims=True)
        return (self._is_last or not opening.startswith(text)) and self._enter(self._bare_call)

    def _thought(self) -> bool:
        return self._emit_until("reasoning_content", THOUGHT_TAGS[1]) and self._enter(self._bare_call, trims=True)

    def _bare_call(self) -> bool:
        """Look for a call at the start of the text, where a call may come with no marker."""
        if not self._format or self._format.needs_opening:
            return self._enter(self._text, trims=self._trims)
        self._opened = ""
        text = self._unread.lstrip()
        return bool(text or self._is_last) and self._enter(self._call if text.startswith("{") else self._text)

    def _text(self) -> bool:
        if not self._format:
            self._emit("content", len(self._unread))
            return False
        return self._emit_until("content", self._format.opening) and self._enter(self._call)

    def _call(self) -> bool:
        """Read on inside a tool call, and return whether that has ended."""
        assert self._format
        closing = self._format.closing
        text = self._unread
        # The closing marker may also be a part of an argument.
        ends = []
        while closing and (end := text.find(closing, self._searched)) >= 0:
            ends.append(end)
            self._searched = end + 1
        for end in [*ends, len(text)] if self._is_last else ends:
            calls = self._format.calls(text[:end])
            if calls and (self._opened or all(name in self._tools.callable for name, _ in calls)):
                kept = calls if self._tools.is_parallel else calls[: not self._has_calls]
                self._deltas += [Delta("tool_calls", tool_call(each)) for each in kept]
                self._has_calls = True
                self._unread = text[end + len(closing or "") :]
                return self._enter(self._text, trims=True)
        if self._is_last:
            self._unread = self._opened + text
            self._emit("content", len(self._unread))
        return False
