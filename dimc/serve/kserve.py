"""The routes of the Open Inference Protocol. Each function of an artifact is one of its models."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dimc.runtime.calls.result import with_lengths
from dimc.serve import tensors
from dimc.serve.converting import converting
from dimc.serve.events import EventStream
from dimc.serve.handling import Exchange, Handling, Rejection, in_thread
from dimc.serve.served import Catalog, ServedFunction, Tally
from dimc.serve.token_routes import generate_tokens

_JSON_BYTES_PER_VALUE = 20
_LARGE_BODY_BYTES = 2**23  # Checking and copying its arrays would keep other requests waiting.


class KServeRoutes:
    """The handlers of the Open Inference Protocol's routes."""

    def __init__(self, catalog: Catalog, handling: Handling) -> None:
        self.catalog = catalog
        self.handling = handling

    def health_routes(self) -> list[Route]:
        routes = [
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/health", self.ready),
        ]
        return routes + _for_each_model({"/ready": self.model_ready})

    def routes(self) -> list[Route]:
        return [
            Route("/v2", self.about),
            Route("/v2/repository/index", self.index, methods=["GET", "POST"]),
            # A function of that name keeps the route for its metadata.
            *([] if "stats" in self.catalog.by_any_name else [Route("/v2/models/stats", self.all_stats)]),
            *_for_each_model({"": self.model, "/config": self.config, "/stats": self.stats}),
            *_for_each_model({"/infer": self.infer}, "POST"),
            *_for_each_model({"/generate": self.generate, "/generate_stream": self.generate_stream}, "POST"),
        ]

    def function(self, request: Request) -> ServedFunction:
        function = self.catalog.by_any_name.get(request.path_params["name"])
        if not function or request.path_params.get("version", "1") != "1":
            raise Rejection(404, f"there is no such model; there is version 1 of {', '.join(self.catalog.listed)}")
        return function

    def why_not_ready(self, function: ServedFunction) -> str | None:
        return self.catalog.owners[function].why_not_ready(self.handling.limits.request_seconds)

    async def live(self, _: Request) -> Response:
        return JSONResponse({"live": True, "ready": not any(map(self.why_not_ready, self.catalog.owners))})

    async def ready(self, _: Request) -> Response:
        reason = next(filter(None, map(self.why_not_ready, self.catalog.owners)), None)
        return _readiness({"live": True}, reason)

    async def model_ready(self, request: Request) -> Response:
        return _readiness({"name": request.path_params["name"]}, self.why_not_ready(self.function(request)))

    async def about(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration", "statistics"]
        return JSONResponse({"name": "dimc", "version": version("dimc"), "extensions": extensions})

    async def index(self, _: Request) -> Response:
        return JSONResponse(
            [
                {"name": name, "version": "1", "state": "UNAVAILABLE" if self.why_not_ready(function) else "READY"}
                for name, function in self.catalog.listed.items()
            ]
        )

    async def model(self, request: Request) -> Response:
        inputs, outputs = tensors.metadata(self.function(request).signature)
        name = request.path_params["name"]
        return JSONResponse({"name": name, "versions": ["1"], "platform": "dimc", "inputs": inputs, "outputs": outputs})

    async def config(self, request: Request) -> Response:
        """Answer Triton's extension for a model's configuration.

        A `max_batch_size` of 0 says that the shapes are whole, with any batch dim.
        """
        inputs, outputs = (
            [{"name": each["name"], "data_type": f"TYPE_{each['datatype']}", "dims": each["shape"]} for each in side]
            for side in tensors.metadata(self.function(request).signature)
        )
        fields = {"name": request.path_params["name"], "platform": "dimc", "backend": "dimc", "max_batch_size": 0}
        return JSONResponse(fields | {"input": inputs, "output": outputs})

    async def stats(self, request: Request) -> Response:
        return JSONResponse({"model_stats": [_statistics(request.path_params["name"], self.function(request))]})

    async def all_stats(self, _: Request) -> Response:
        return JSONResponse({"model_stats": [_statistics(*each) for each in self.catalog.listed.items()]})

    async def infer(self, request: Request) -> Response:
        return await self._answer(request, self._infer)

    async def generate(self, request: Request) -> Response:
        return await self._answer(request, partial(self._generate, is_streamed=False))

    async def generate_stream(self, request: Request) -> Response:
        return await self._answer(request, partial(self._generate, is_streamed=True))

    async def _answer(
        self, request: Request, respond: Callable[[ServedFunction, Exchange], Awaitable[Response | EventStream]]
    ) -> Response:
        function = self.function(request)
        exchange = Exchange(request, model=self.catalog.labels[function])
        return await self.handling.answer(exchange, partial(respond, function))

    async def _generate(
        self, function: ServedFunction, exchange: Exchange, is_streamed: bool
    ) -> Response | EventStream:
        processor = self.catalog.owners[function].processor
        return await generate_tokens(function, processor, self.handling, exchange, is_streamed)

    async def _infer(self, function: ServedFunction, exchange: Exchange) -> Response:
        request = exchange.request
        header_length = request.headers.get(tensors.HEADER_LENGTH)
        json_bytes = tensors.json_length(exchange.body, header_length)
        most_tokens = self.handling.limits.tokens
        inference = await converting(
            json_bytes, tensors.decode, function.signature, exchange.body, json_bytes, most_tokens
        )
        if len(exchange.body) > _LARGE_BODY_BYTES:
            result = await in_thread(function, partial(function, **inference.inputs))
        else:
            result = await function.call_async(**inference.inputs)
        all_arrays = await anyio.to_thread.run_sync(with_lengths, result)
        arrays = {name: all_arrays[name] for name in inference.outputs}
        values = sum(arrays[name].size for name, as_binary in inference.outputs.items() if not as_binary)
        fields = (request.path_params["name"], inference.id, inference.outputs, arrays)
        text, binary = await converting(values * _JSON_BYTES_PER_VALUE, tensors.encode, *fields)
        if not binary:
            return Response(text, media_type="application/json")
        headers = {tensors.HEADER_LENGTH: str(len(text))}
        return Response(b"".join([text, *binary]), 200, headers, "application/octet-stream")


def _for_each_model(endpoints: dict[str, Any], method: str = "GET") -> list[Route]:
    starts = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    return [Route(start + end, endpoint, methods=[method]) for start in starts for end, endpoint in endpoints.items()]


def _readiness(fields: dict[str, Any], reason: str | None) -> Response:
    if reason:
        return JSONResponse(fields | {"ready": False, "error": reason}, 503)
    return JSONResponse(fields | {"ready": True})


def _statistics(name: str, function: ServedFunction) -> dict[str, Any]:
    """Return a function's entry in Triton's extension for statistics.

    The phases of a request are not timed apart, and so count nothing.
    """
    tallies = {"success": function.successes, "fail": function.failures}
    phases = ("queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")
    tallies |= dict.fromkeys(phases, Tally())
    return {
        "name": name,
        "version": "1",
        "last_inference": int(function.last_request * 1000),
        "inference_count": function.successes.count,
        "execution_count": function.calls,
        "inference_stats": {kind: {"count": each.count, "ns": each.nanoseconds} for kind, each in tallies.items()},
        "batch_stats": [],
    }
