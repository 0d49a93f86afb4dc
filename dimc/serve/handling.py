"""What all routes that compute have in common: a bounded body, a deadline, and an end when the client leaves."""

import asyncio
import json
import time
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio.to_process
import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from dimc.errors import DeviceError, DimcError, OutOfMemoryError
from dimc.runtime.batching.batcher import QueueFullError
from dimc.serve.limits import Limits
from dimc.serve.metrics import Metrics
from dimc.support.cancellation import Cancellation

T = TypeVar("T")
# Work on more bytes would keep other requests waiting. JSON holds Python's lock, so much of it needs a process.
_THREAD_BYTES = 2**16
_PROCESS_BYTES = 2**20
_CLIENT_LEFT = 499  # As nginx logs it.


class Rejection(HTTPException):
    """With the `param` and the `code` that OpenAI's errors have."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param = param
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return Rejection, (self.status_code, self.detail, self.param, self.code)


def _rejection(error: Exception) -> Rejection:
    match error:
        case Rejection():
            return error
        case HTTPException():
            return Rejection(error.status_code, error.detail)
        case QueueFullError():
            return Rejection(503, str(error))
        case OutOfMemoryError() | DeviceError():
            return Rejection(500, str(error))
        case MemoryError() | anyio.BrokenWorkerProcess():
            return Rejection(500, "the server ran out of memory for this request")
        case DimcError():
            return Rejection(400, str(error))
    return Rejection(500, repr(error))


def error_response(request: Request, error: Exception) -> Response:
    """In the form of the protocol that the path belongs to."""
    rejection = _rejection(error)
    status = rejection.status_code
    described: object = rejection.detail
    if request.url.path.startswith("/v1/"):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        described = {"message": rejection.detail, "type": kind, "param": rejection.param, "code": rejection.code}
    headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return Response(json.dumps({"error": described}), status, headers, "application/json")


@dataclass
class Exchange:
    """One request. Its `model` is for the metrics, once it is known."""

    request: Request
    body: bytes = b""
    model: str = ""


@dataclass(frozen=True)
class Handling:
    limits: Limits
    metrics: Metrics

    async def answer(self, exchange: Exchange, respond: Callable[[Exchange], Awaitable[Response]]) -> Response:
        start = time.perf_counter()
        try:
            exchange.body = await self._body(exchange.request)
            response = await self._while_wanted(exchange.request, respond(exchange))
        except (HTTPException, DimcError, MemoryError, anyio.BrokenWorkerProcess) as error:
            response = error_response(exchange.request, error)
        self.metrics.requests.labels(exchange.model, response.status_code).inc()
        self.metrics.seconds.labels(exchange.model).observe(time.perf_counter() - start)
        return response

    async def _while_wanted(self, request: Request, work: Awaitable[Response]) -> Response:
        """After the body, the only message that can come is that the client has left."""
        working = asyncio.ensure_future(work)
        leaving = asyncio.ensure_future(request.receive())
        seconds = self.limits.request_seconds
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
        raise Rejection(504, f"the request did not end within {seconds:g} s")

    async def _body(self, request: Request) -> bytes:
        limit = self.limits.body_bytes
        body = bytearray()
        too_large = Rejection(413, f"a request's body may have {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self.limits.stall_seconds):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise Rejection(408, f"the body did not arrive within {self.limits.stall_seconds:g} s") from None
        if (encoding := request.headers.get("content-encoding", "identity").lower()) == "identity":
            return bytes(body)
        try:  # It tells gzip from deflate by itself.
            plain = await anyio.to_thread.run_sync(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress, body, limit + 1)
        except zlib.error:
            raise DimcError(f"the body is marked as {encoding!r}, but is neither gzip nor deflate") from None
        if len(plain) > limit:
            raise too_large
        return plain


async def converting(json_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that reads or writes about so much JSON, where it keeps no other request waiting."""
    if json_bytes > _PROCESS_BYTES:
        return await anyio.to_process.run_sync(function, *arguments, cancellable=True)
    return await anyio.to_thread.run_sync(function, *arguments) if json_bytes > _THREAD_BYTES else function(*arguments)


async def in_thread(work: Callable[[], T]) -> T:
    """For work that waits for batchers. It ends if its task is cancelled."""
    cancellation = Cancellation()

    def cancellable() -> T:
        with cancellation:
            return work()

    try:
        return await anyio.to_thread.run_sync(cancellable, abandon_on_cancel=True)
    finally:
        cancellation.cancel()
