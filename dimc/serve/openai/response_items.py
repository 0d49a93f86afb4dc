"""The output items of a response, and the events that stream them."""

import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from dimc.pipeline.language.answers import Answer
from dimc.pipeline.language.logprobs import described
from dimc.pipeline.text import Tokenizer
from dimc.runtime.generation.results import Generation, NewToken

Event = dict[str, Any]

# For each field of a message that is a text: the type of its item, the prefix of its id, and the type of its part.
_KINDS = {"content": ("message", "msg", "output_text"), "reasoning_content": ("reasoning", "rs", "reasoning_text")}


class OutputItems:
    """Collects the output items of a response.

    A text's item stays open until another item begins, or the answer ends.
    """

    def __init__(self, answer: Answer, tokenizer: Tokenizer, generation: Generation) -> None:
        self.all: list[dict[str, Any]] = []
        self.reasoning_tokens = 0
        self._answer = answer
        self._tokenizer = tokenizer
        self._generation = generation
        self._tokens = 0
        self._listed = 0  # The number of tokens before the next text.
        self._open: str | None = None  # The message field whose item is open.
        self._texts: list[str] = []
        self._logprobs: list[dict[str, Any]] = []

    def add(self, piece: NewToken) -> Iterator[Event]:
        self._tokens += 1
        for field, value in self._answer.add(piece):
            if field != self._open:
                yield from self._close("completed")
            yield from self._call(value) if field == "tool_calls" else self._text(field, value)
            self._listed = self._tokens
        if piece.finish_reason:
            yield from () if self.all else self._begin("content")
            yield from self._close("incomplete" if piece.finish_reason == "length" else "completed")

    def _item_event(self, kind: str) -> Event:
        return {"type": f"response.output_item.{kind}", "output_index": len(self.all) - 1, "item": self.all[-1]}

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "item_id": self.all[-1]["id"], "output_index": len(self.all) - 1, **fields}

    def _part(self, field: str) -> dict[str, Any]:
        own = {"annotations": [], "logprobs": [*self._logprobs]} if field == "content" else {}
        return {"type": _KINDS[field][2], "text": "".join(self._texts), **own}

    def _begin(self, field: str) -> Iterator[Event]:
        kind, prefix, _ = _KINDS[field]
        own: dict[str, Any] = {"role": "assistant"} if field == "content" else {"summary": []}
        self._open = field
        self._texts = []
        self._logprobs = []
        self.all.append(
            {"type": kind, "id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", "content": [], **own}
        )
        yield self._item_event("added")
        yield self._event("content_part.added", content_index=0, part=self._part(field))

    def _text(self, field: str, text: str) -> Iterator[Event]:
        yield from () if self._open else self._begin(field)
        self._texts.append(text)
        own: dict[str, Any] = {}
        if field == "content":
            scores = self._generation.logprobs[self._listed : self._tokens]
            own["logprobs"] = [described(self._tokenizer, each) for each in scores]
            self._logprobs += own["logprobs"]
        else:
            self.reasoning_tokens = self._tokens
        yield self._event(f"{_KINDS[field][2]}.delta", content_index=0, delta=text, **own)

    def _close(self, status: str) -> Iterator[Event]:
        if self._open:
            part = self._part(self._open)
            self._open = None
            self.all[-1] = self.all[-1] | {"status": status, "content": [part]}
            own = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._event(f"{part['type']}.done", content_index=0, **own)
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._item_event("done")

    def _call(self, call: Mapping[str, Any]) -> Iterator[Event]:
        function = call["function"]
        item = {"type": "function_call", "id": f"fc_{uuid.uuid4().hex}", "call_id": call["id"], **function}
        self.all.append(item | {"status": "in_progress", "arguments": ""})
        yield self._item_event("added")
        yield self._event("function_call_arguments.delta", delta=function["arguments"])
        yield self._event("function_call_arguments.done", **function)
        self.all[-1] = item | {"status": "completed"}
        yield self._item_event("done")
