"""Puts the routes together, behind any API key."""

import hmac
from collections.abc import Awaitable, Callable

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dimc.serve import openai
from dimc.serve.handling import Handling, Rejection, error_response
from dimc.serve.kserve import KServeRoutes
from dimc.serve.limits import Limits
from dimc.serve.metrics import Metrics
from dimc.serve.served import Catalog


def create_app(catalog: Catalog, limits: Limits, api_key: str | None) -> Starlette:
    handling = Handling(limits, Metrics(catalog))

    async def scrape(_: Request) -> Response:
        return Response(generate_latest(handling.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    kserve = KServeRoutes(catalog, handling)
    routes = [*openai.routes(catalog, handling), *kserve.routes(), Route("/metrics", scrape)]
    if api_key:
        routes = [Route(each.path, _guarded(each.endpoint, api_key), methods=each.methods) for each in routes]
    return Starlette(
        routes=[*routes, *kserve.health_routes()],
        exception_handlers={HTTPException: error_response, Exception: error_response},
    )


def _guarded(endpoint: Callable[[Request], Awaitable[Response]], key: str) -> Callable[[Request], Awaitable[Response]]:
    async def guarded(request: Request) -> Response:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
            raise Rejection(401, "this route needs the header Authorization: Bearer KEY", code="invalid_api_key")
        return await endpoint(request)

    return guarded
