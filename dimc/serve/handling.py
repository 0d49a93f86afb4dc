"""What all routes that compute have in common: a bounded body, a deadline, and an end when the client leaves."""

import asyncio
import json
import math
import time
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dimc.errors import DeviceError, DimcError, OutOfMemoryError, QueueFullError
from dimc.runtime.generation.sampling import OptionError
from dimc.serve.events import STREAM_START, EventStream, send_event
from dimc.serve.limits import Limits
from dimc.serve.metrics import Metrics
from dimc.serve.served import ServedFunction
from dimc.support.cancellation import Cancellation

T = TypeVar("T")
_QUICK_BYTES = 2**20  # Joining more would keep other requests waiting.
_CLIENT_LEFT = 499  # As nginx logs it.
_EXPECTED = (HTTPException, DimcError, MemoryError)


class Rejection(HTTPException):
    """An HTTP error, with the `param` and the `code` that OpenAI's errors have."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param = param
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return Rejection, (self.status_code, self.detail, self.param, self.code)


def _rejection(error: Exception) -> Rejection:
    """Choose the HTTP status and the message for an error."""
    match error:
        case Rejection():
            return error
        case HTTPException():
            return Rejection(error.status_code, error.detail)
        case OptionError():
            return Rejection(400, str(error), error.option)
        case QueueFullError():
            return Rejection(503, str(error))
        case OutOfMemoryError() | DeviceError():
            return Rejection(500, str(error))
        case MemoryError():
            return Rejection(500, "the server ran out of memory for this request")
        case DimcError():
            return Rejection(400, str(error))
    return Rejection(500, repr(error))


def _described(request: Request, rejection: Rejection) -> dict[str, object]:
    """Describe a rejection in the form of the protocol that the path belongs to."""
    if not request.url.path.startswith("/v1/"):
        return {"error": rejection.detail}
    kind = "server_error" if rejection.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": rejection.detail, "type": kind, "param": rejection.param, "code": rejection.code}}


def error_response(request: Request, error: Exception) -> Response:
    rejection = _rejection(error)
    status = rejection.status_code
    headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return Response(json.dumps(_described(request, rejection)), status, headers, "application/json")


@dataclass
class Exchange:
    """One request. Its `model` is for the metrics, once it is known."""

    request: Request
    body: bytes = b""
    model: str = ""
    start: float = field(default_factory=time.perf_counter)
    deadline: float = math.inf


Respond = Callable[[Exchange], Awaitable[Response | EventStream]]


class _Deferred(Response):
    """A response that sends itself."""

    def __init__(self, run: Callable[[Send], Awaitable[None]]) -> None:
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._run(send)


@dataclass(frozen=True)
class Handling:
    """Answers requests within the server's limits, and counts them for the metrics."""

    limits: Limits
    metrics: Metrics

    async def answer(self, exchange: Exchange, respond: Respond) -> Response:
        try:
            exchange.body = await self._body(exchange.request)
            exchange.deadline = time.perf_counter() + self.limits.request_seconds
            response = await self._while_wanted(exchange, respond(exchange))
        except _EXPECTED as error:
            response = error_response(exchange.request, error)
        if isinstance(response, EventStream):
            return _Deferred(partial(self._stream, exchange, response))
        self._count(exchange, response.status_code)
        return response

    async def _stream(self, exchange: Exchange, stream: EventStream, send: Send) -> None:
        """Send a stream of events. Its status has been sent already, so an error is its last event."""
        try:
            await send(STREAM_START)
            await self._while_wanted(exchange, stream.send_all(send))
            self._count(exchange, 200)
        except _EXPECTED as error:
            stream.close()
            rejection = _rejection(error)
            self._count(exchange, rejection.status_code)
            await send_event(send, _described(exchange.request, rejection))
        finally:
            stream.close()
        await send({"type": "http.response.body"})

    def _count(self, exchange: Exchange, status: int) -> None:
        self.metrics.requests.labels(exchange.model, status).inc()
        self.metrics.seconds.labels(exchange.model).observe(time.perf_counter() - exchange.start)

    async def _while_wanted(self, exchange: Exchange, work: Awaitable[T]) -> T:
        """Await the work, unless its client leaves or its time is up.

        After the body, the only message that can come is that the client has left.
        """
        working = asyncio.ensure_future(work)
        leaving = asyncio.ensure_future(exchange.request.receive())
        seconds = exchange.deadline - time.perf_counter()
        try:
            done, _ = await asyncio.wait([working, leaving], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            raise Rejection(503, "the server is shutting down") from None
        finally:
            working.cancel()
            leaving.cancel()
        if working in done:
            return working.result()
        if done:
            raise Rejection(_CLIENT_LEFT, "the client has left")
        raise Rejection(504, f"the request did not end within {self.limits.request_seconds:g} s")

    async def _body(self, request: Request) -> bytes:
        limit = self.limits.body_bytes
        pieces = []
        size = 0
        too_large = Rejection(413, f"a request's body may have {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self.limits.stall_seconds):
                async for piece in request.stream():
                    pieces.append(piece)
                    size += len(piece)
                    if size > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise Rejection(408, f"the body did not arrive within {self.limits.stall_seconds:g} s") from None
        body = await anyio.to_thread.run_sync(b"".join, pieces) if size > _QUICK_BYTES else b"".join(pieces)
        if (encoding := request.headers.get("content-encoding", "identity").lower()) == "identity":
            return body
        try:  # It tells gzip from deflate by itself.
            plain = await anyio.to_thread.run_sync(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress, body, limit + 1)
        except zlib.error:
            raise DimcError(f"the body is marked as {encoding!r}, but is neither gzip nor deflate") from None
        if len(plain) > limit:
            raise too_large
        return plain


async def in_thread(function: ServedFunction, work: Callable[[], T]) -> T:
    """Run in a thread some work that waits for this function's batcher. It ends if its task is cancelled."""
    cancellation = Cancellation()

    def cancellable() -> T:
        with cancellation:
            return work()

    try:
        return await anyio.to_thread.run_sync(cancellable, abandon_on_cancel=True, limiter=function.threads)
    finally:
        cancellation.cancel()
