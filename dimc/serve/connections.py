"""Drops the connections of clients that stall, or whose headers never end. uvicorn would wait for them for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_CHECKS = 10  # In the time that a client may stall.
_MOST_HEADER_BYTES = 2**16


def protocol_dropping_after(seconds: float) -> type[HttpToolsProtocol]:
    """Return uvicorn's protocol, extended to drop a connection that makes no progress for `seconds`."""

    class WatchedProtocol(HttpToolsProtocol):
        _header_bytes = 0

        def data_received(self, data: Any) -> None:  # Newer versions of uvicorn also pass a memoryview.
            self._header_bytes += len(data)
            super().data_received(data)
            if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response("The headers are too large.")

        def on_headers_complete(self) -> None:
            self._header_bytes = 0
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._header_bytes = 0
            super().on_body(body)

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._check(None, 0)

        def connection_lost(self, exc: Exception | None) -> None:
            self._next_check.cancel()
            super().connection_lost(exc)

        def _check(self, earlier: object, stalled_checks: int) -> None:
            """Drop the connection if its client has stalled.

            A client makes progress by finishing its headers, or by reading. While its request runs, it need not.
            """
            unsent = self.transport.get_write_buffer_size()
            is_served = self.cycle is not None and not self.cycle.response_complete and not unsent
            progress = (self.cycle, unsent)
            stalled_checks = 0 if is_served or progress != earlier else stalled_checks + 1
            self._next_check: asyncio.TimerHandle = self.loop.call_later(
                seconds / _CHECKS, self._check, progress, stalled_checks
            )
            if stalled_checks >= _CHECKS:
                self.transport.abort()

    return WatchedProtocol
