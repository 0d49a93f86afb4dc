"""/v1/rerank, which OpenAI lacks, with the fields that Cohere's and Jina's clients send."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from dimc.serve.converting import converting
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, parse
from dimc.serve.limits import Limits
from dimc.serve.openai.context import Context, invalid, require_few, require_known, tokenising


@dataclass(frozen=True)
class _RerankRequest:
    model: str
    query: str
    documents: Sequence[str]
    top_n: int | None
    returns_documents: bool


async def respond(context: Context, exchange: Exchange) -> Response:
    asked = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    task = context.task(exchange, asked.model, "classify", "rank documents")
    processor = task.processor
    if processor.classifies_tokens or len(processor.settings["labels"]) != 1:
        raise invalid("model", f"the model {asked.model} cannot rank documents, since it gives a pair no single score")
    pairs = [(asked.query, each) for each in asked.documents]
    characters = sum(len(query) + len(document) for query, document in pairs)
    ids, segments = zip(*await tokenising(characters, lambda: processor.classifier_inputs(pairs)), strict=True)
    logits, tokens = await context.rows(task, {"ids": ids, "segments": segments}, "logits")
    results = []
    for index in sorted(range(len(logits)), key=lambda at: -logits[at][0])[: asked.top_n]:
        result: dict[str, Any] = {"index": index, "relevance_score": processor.labelled(logits[index])["score"]}
        results.append(result | ({"document": {"text": asked.documents[index]}} if asked.returns_documents else {}))
    answer = {"model": asked.model, "results": results, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return Response(json.dumps(answer), media_type="application/json")


def _decode(body: bytes, limits: Limits) -> _RerankRequest:
    fields = parse(body)
    model = field(fields, "model", str)
    require_known(fields, ["model", "query", "documents", "top_n", "return_documents", "user"])
    query = field(fields, "query", str)
    documents = [each if type(each) is str else field(each, "text", str) for each in field(fields, "documents", list)]
    require_few(documents, "documents", limits)
    if len(query) * len(documents) + sum(map(len, documents)) > limits.characters:
        raise invalid("query", f"the query and each document may have {limits.characters} characters in all")
    top_n = field(fields, "top_n", int, optional=True)
    if top_n is not None and top_n < 1:
        raise invalid("top_n", f"top_n must be 1 or more, not {top_n}")
    return _RerankRequest(model, query, documents, top_n, bool(field(fields, "return_documents", bool, optional=True)))
