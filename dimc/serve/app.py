"""The routes. Each function of the artifact is one of the protocol's models."""

import asyncio
import json
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dimc.errors import DimcError
from dimc.format.manifest import Signature
from dimc.runtime.batching.batcher import Batcher, QueueFullError
from dimc.runtime.calls.result import with_lengths
from dimc.serve import protocol
from dimc.serve.metrics import Metrics

T = TypeVar("T")
# Work on more bytes than this goes to a thread, so that other requests need not wait for it.
_LARGE_BYTES = 2**16


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    tokens: int
    body_seconds: float = 30


class _Server:
    def __init__(self, batchers: Mapping[str, Batcher], alias: str, limits: Limits) -> None:
        self.batchers = batchers
        self.limits = limits
        self.metrics = Metrics(batchers)
        self.names = ({alias: next(iter(batchers))} if len(batchers) == 1 else {}) | {name: name for name in batchers}

    def signature(self, request: Request) -> Signature:
        name = request.path_params["name"]
        if name not in self.names or request.path_params.get("version", "1") != "1":
            raise HTTPException(404, f"there is no such model; there is version 1 of {', '.join(self.batchers)}")
        return self.batchers[self.names[name]]._signature

    async def healthy(self, _: Request) -> Response:
        return JSONResponse({"live": True, "ready": True})

    async def about(self, _: Request) -> Response:
        return JSONResponse({"name": "dimc", "version": version("dimc"), "extensions": ["binary_tensor_data"]})

    async def index(self, _: Request) -> Response:
        return JSONResponse([{"name": name, "version": "1", "state": "READY"} for name in self.batchers])

    async def scrape(self, _: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def model_ready(self, request: Request) -> Response:
        self.signature(request)
        return JSONResponse({"name": request.path_params["name"], "ready": True})

    async def model(self, request: Request) -> Response:
        signature = self.signature(request)
        sides = {"inputs": signature.arguments, "outputs": protocol.outputs_of(signature)}
        tensors = {side: [protocol.metadata(signature, each) for each in sides[side]] for side in sides}
        return JSONResponse({"name": request.path_params["name"], "versions": ["1"], "platform": "dimc", **tensors})

    async def infer(self, request: Request) -> Response:
        signature = self.signature(request)
        start = time.perf_counter()
        try:
            response = await self._infer(request, signature)
        except HTTPException as error:
            response = _error(error.status_code, error.detail)
        except DimcError as error:
            response = _error(503 if isinstance(error, QueueFullError) else 400, str(error))
        self.metrics.requests.labels(signature.name, response.status_code).inc()
        self.metrics.seconds.labels(signature.name).observe(time.perf_counter() - start)
        return response

    async def _infer(self, request: Request, signature: Signature) -> Response:
        body = await self._body(request)
        header_length = request.headers.get(protocol.HEADER_LENGTH)
        inference = await _run(len(body), protocol.decode, signature, body, header_length, self.limits.tokens)
        result = await self.batchers[signature.name].call_async(**inference.inputs)
        arrays = with_lengths(result)
        size = sum(arrays[name].nbytes for name in inference.outputs)
        text, binary = await _run(size, protocol.encode, request.path_params["name"], inference, arrays)
        if not binary:
            return Response(text, media_type="application/json")
        return Response(
            b"".join([text, *binary]), 200, {protocol.HEADER_LENGTH: str(len(text))}, "application/octet-stream"
        )

    async def _body(self, request: Request) -> bytes:
        limit = self.limits.body_bytes
        body = bytearray()
        too_large = HTTPException(413, f"a request's body may have {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self.limits.body_seconds):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the body did not arrive within {self.limits.body_seconds:g} s") from None
        if (encoding := request.headers.get("content-encoding", "identity").lower()) == "identity":
            return bytes(body)
        try:  # It tells gzip from deflate by itself.
            plain = await _run(len(body), zlib.decompressobj(zlib.MAX_WBITS | 32).decompress, body, limit + 1)
        except zlib.error:
            raise DimcError(f"the body is marked as {encoding!r}, but is neither gzip nor deflate") from None
        if len(plain) > limit:
            raise too_large
        return plain


async def _run(size: int, function: Callable[..., T], *arguments: Any) -> T:
    return await run_in_threadpool(function, *arguments) if size > _LARGE_BYTES else function(*arguments)


def _error(status: int, message: str) -> Response:
    return Response(
        json.dumps({"error": message}), status, {"Retry-After": "1"} if status == 503 else {}, "application/json"
    )


def _refused(_: Request, error: Exception) -> Response:
    return _error(error.status_code, error.detail) if isinstance(error, HTTPException) else _error(500, repr(error))


def create_app(batchers: Mapping[str, Batcher], alias: str, limits: Limits) -> Starlette:
    """If there is only one function, it also goes by `alias`."""
    server = _Server(batchers, alias, limits)
    routes = [
        Route("/v2", server.about),
        Route("/v2/health/live", server.healthy),
        Route("/v2/health/ready", server.healthy),
        Route("/v2/repository/index", server.index, methods=["GET", "POST"]),
        Route("/metrics", server.scrape),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(model, server.model),
            Route(f"{model}/ready", server.model_ready),
            Route(f"{model}/infer", server.infer, methods=["POST"]),
        ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refused, Exception: _refused})
