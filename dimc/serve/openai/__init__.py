"""The routes for text and audio, in the APIs of OpenAI and of Text Embeddings Inference.

Each artifact of a checkpoint is served as a model, under its file's name.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dimc.serve.events import EventStream
from dimc.serve.handling import Exchange, Handling
from dimc.serve.openai import chat, completions, embeddings, rerank, responses, tei, tokens, transcriptions
from dimc.serve.openai.context import Context
from dimc.serve.served import Catalog, ServedArtifact

_Route = Callable[[Context, Exchange], Awaitable[Response | EventStream]]
_TASKS: dict[str, _Route] = {
    "/v1/chat/completions": chat.respond,
    "/v1/completions": completions.respond,
    "/v1/responses": responses.respond,
    "/v1/embeddings": embeddings.respond,
    "/v1/rerank": rerank.respond,
    "/v2/rerank": rerank.respond,
    "/v1/audio/transcriptions": transcriptions.respond,
    "/v1/audio/translations": partial(transcriptions.respond, translates=True),
    "/embed": tei.embed,
    "/rerank": tei.rerank,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def routes(catalog: Catalog, handling: Handling) -> list[Route]:
    context = Context(catalog, handling)

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [*map(_described, context.models.values())]})

    async def model(request: Request) -> Response:
        return JSONResponse(_described(context.model(request.path_params["name"])))

    async def task(respond: _Route, request: Request) -> Response:
        return await handling.answer(Exchange(request), partial(respond, context))

    tasks = [Route(path, partial(task, respond), methods=["POST"]) for path, respond in _TASKS.items()]
    return [Route("/v1/models", models), Route("/v1/models/{name}", model), *tasks]


def _described(artifact: ServedArtifact) -> dict[str, Any]:
    return {"id": artifact.name, "object": "model", "created": artifact.created, "owned_by": "dimc"}
