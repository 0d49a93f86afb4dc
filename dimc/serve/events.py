"""Responses that stream server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from starlette.types import Send

_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
STREAM_START = {"type": "http.response.start", "status": 200, "headers": _HEADERS}


@dataclass(frozen=True)
class EventStream:
    """What a route gives in place of a response. Each event is JSON, or a text. `close` is called however it ends.

    With `names_events`, each event is named after its `type`.
    """

    events: AsyncGenerator[object, None]
    close: Callable[[], None]
    names_events: bool = False

    async def send_all(self, send: Send) -> None:
        async with aclosing(self.events):
            async for event in self.events:
                await send_event(send, event, event["type"] if self.names_events and isinstance(event, dict) else "")
                await asyncio.sleep(0)  # A backlog of events would keep other requests waiting.


async def send_event(send: Send, event: object, name: str = "") -> None:
    text = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
    head = f"event: {name}\n" if name else ""
    await send({"type": "http.response.body", "body": f"{head}data: {text}\n\n".encode(), "more_body": True})
