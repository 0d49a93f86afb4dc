"""Drops the connections of clients that stall. uvicorn would wait for them for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

_CHECKS = 10  # In the time that a client may stall.


def protocol_dropping_after(seconds: float) -> type[H11Protocol]:
    class WatchedProtocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._check(None, 0)

        def connection_lost(self, exc: Exception | None) -> None:
            self._next_check.cancel()
            super().connection_lost(exc)

        def _check(self, earlier: object, stalled_checks: int) -> None:
            """A client makes progress by finishing its headers, or by reading. While its request runs, it need not."""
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
