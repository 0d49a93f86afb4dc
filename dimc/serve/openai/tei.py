"""/embed and /rerank, as the clients of Text Embeddings Inference call them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from starlette.responses import Response

from dimc.format.dtypes import Array
from dimc.pipeline.embeddings import normalized
from dimc.serve.converting import converting
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, parse
from dimc.serve.limits import Limits
from dimc.serve.openai.context import Context, invalid, require_known, texts_or_tokens
from dimc.serve.openai.embeddings import EmbeddingRequest, embedded
from dimc.serve.openai.rerank import RerankRequest, ranked, require_few_pairs

_BYTES_PER_VALUE = 20


async def embed(context: Context, exchange: Exchange) -> Response:
    asked, normalizes = await converting(len(exchange.body), _embedding_request, exchange.body, context.limits)
    rows, _ = await embedded(
        context, exchange, replace(asked, model=context.name_of_only(asked.model or None, "encode"))
    )
    body = await converting(rows.size * _BYTES_PER_VALUE, _encode, normalized(rows) if normalizes else rows)
    return Response(body, media_type="application/json")


async def rerank(context: Context, exchange: Exchange) -> Response:
    asked, gives_logits = await converting(len(exchange.body), _rerank_request, exchange.body, context.limits)
    ranking, _ = await ranked(
        context, exchange, replace(asked, model=context.name_of_only(asked.model or None, "classify"))
    )
    results = [
        {"index": index, "score": logit if gives_logits else float(np.exp(-np.logaddexp(0, -logit)))}
        | ({"text": asked.texts[index]} if asked.returns_documents else {})
        for index, logit, _ in ranking
    ]
    return Response(json.dumps(results), media_type="application/json")


def _fields(body: bytes, own: Sequence[str]) -> tuple[Mapping[str, Any], str]:
    """Parse a body, and return its fields that are not null and the name of its model, which may be empty."""
    fields = parse(body)
    model = field(fields, "model", str, optional=True) or ""
    given = {name: each for name, each in fields.items() if each is not None}
    require_known(given, ["model", "truncate", "truncation_direction", *own])
    if str(given.get("truncation_direction", "right")).lower() != "right":
        raise invalid("truncation_direction", "a text is cut on the side that its model's files name, and on no other")
    return given, model


def _embedding_request(body: bytes, limits: Limits) -> tuple[EmbeddingRequest, bool]:
    fields, model = _fields(body, ["inputs", "normalize", "dimensions"])
    inputs = texts_or_tokens(fields, "inputs", limits)
    if not all(inputs):
        raise invalid("inputs", "an input cannot be empty")
    truncates = field(fields, "truncate", bool, optional=True)
    dimensions = field(fields, "dimensions", int, optional=True)
    asked = EmbeddingRequest(
        model, inputs, "float", dimensions, limits.truncates if truncates is None else truncates, None
    )
    return asked, field(fields, "normalize", bool, optional=True) is not False


def _rerank_request(body: bytes, limits: Limits) -> tuple[RerankRequest, bool]:
    fields, model = _fields(body, ["query", "texts", "raw_scores", "return_text"])
    query = field(fields, "query", str)
    texts = field(fields, "texts", list)
    if not all(type(each) is str for each in texts):
        raise invalid("texts", "texts is a list of texts")
    require_few_pairs(query, texts, "texts", limits)
    returns_texts, gives_logits = (
        bool(field(fields, name, bool, optional=True)) for name in ("return_text", "raw_scores")
    )
    return RerankRequest(model, query, (), texts, None, None, returns_texts), gives_logits


def _encode(rows: Array) -> bytes:
    return json.dumps(rows.tolist(), separators=(",", ":")).encode()
