"""Runs the server until a signal ends it."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterable
from types import FrameType

import uvicorn
from starlette.applications import Starlette

from dimc.errors import DimcError
from dimc.serve.connections import protocol_dropping_after
from dimc.serve.limits import Limits

_STOPS = (signal.SIGTERM, signal.SIGINT)
_LAST_SECONDS = 5  # After the requests were given up, for a call that cannot be stopped.


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            seconds = (self.config.timeout_graceful_shutdown or 0) + _LAST_SECONDS
            last_resort = threading.Timer(seconds, os._exit, [1])
            last_resort.daemon = True
            last_resort.start()
        super().handle_exit(sig, frame)


def run(app: Starlette, host: str, port: int, limits: Limits, names: Iterable[str]) -> None:
    """Listen on the address, and serve until a signal ends that."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        access_log=False,
        loop="asyncio",  # uvloop is no faster here, and stalls for longer on a large body.
        proxy_headers=False,
        http=protocol_dropping_after(limits.stall_seconds),
        timeout_graceful_shutdown=limits.shutdown_seconds,  # type: ignore[arg-type]
    )
    server = _Server(config)
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # The client hears of its bad form.
    # uvicorn finishes its requests and then raises the signal again, which should not count as a crash.
    for stop in _STOPS:
        signal.signal(stop, server.handle_exit)
    with _listen(host, port) as listener:
        address = f"[{host}]" if ":" in host else host
        print(
            f"serving {', '.join(names)} on http://{address}:{listener.getsockname()[1]}", file=sys.stderr, flush=True
        )
        server.run([listener])
    # Python drops its handlers while it exits, and one more signal would then count as a crash.
    for stop in _STOPS:
        signal.signal(stop, signal.SIG_IGN)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise DimcError(f"cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    return listener
