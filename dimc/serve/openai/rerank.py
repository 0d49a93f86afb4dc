"""/v1/rerank and /v2/rerank, which OpenAI lacks, with the fields that Cohere's and Jina's clients send."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from dimc.format.dtypes import Array
from dimc.pipeline.text import checked_text
from dimc.serve.converting import converting
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, parse
from dimc.serve.limits import Limits
from dimc.serve.openai.context import Context, invalid, require_few, require_known, tokenising

_FIELDS = ["model", "query", "documents", "top_n", "return_documents", "rank_fields", "max_tokens_per_doc"]
_FIELDS += ["priority", "user"]  # They change no score.
_MOST_RANK_FIELDS = 64


@dataclass(frozen=True)
class RerankRequest:
    model: str
    query: str
    documents: Sequence[Mapping[str, Any]]
    texts: Sequence[str]
    most_tokens: int | None  # The limit on each text.
    top_n: int | None
    returns_documents: bool


async def respond(context: Context, exchange: Exchange) -> Response:
    asked = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    ranking, tokens = await ranked(context, exchange, asked)
    results = []
    for index, _, score in ranking:
        result: dict[str, Any] = {"index": index, "relevance_score": score}
        results.append(result | ({"document": asked.documents[index]} if asked.returns_documents else {}))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    answer = {"id": str(uuid.uuid4()), "model": asked.model, "results": results, "usage": usage}
    return Response(json.dumps(answer), media_type="application/json")


async def ranked(
    context: Context, exchange: Exchange, asked: RerankRequest
) -> tuple[list[tuple[int, float, float]], int]:
    """Rank the texts. Return each one's index, logit and score, from the best on, and the number of tokens."""
    task = context.task(exchange, asked.model, "classify", "rank documents")
    processor = task.processor
    if processor.classifies_tokens or len(processor.settings["labels"]) != 1:
        raise invalid("model", f"the model {asked.model} cannot rank documents, since it gives a pair no single score")

    def inputs() -> list[tuple[list[int], Array]]:
        most = asked.most_tokens
        texts = [processor.truncator.beginning(checked_text(each), most) if most else each for each in asked.texts]
        return processor.classifier_inputs([(asked.query, each) for each in texts])

    characters = sum(len(asked.query) + len(each) for each in asked.texts)
    ids, segments = zip(*await tokenising(characters, inputs), strict=True)
    logits, tokens = await context.rows(task, {"ids": ids, "segments": segments}, "logits")
    order = sorted(range(len(logits)), key=lambda at: -logits[at][0])[: asked.top_n]
    return [(at, float(logits[at][0]), processor.labelled(logits[at])["score"]) for at in order], tokens


def _decode(body: bytes, limits: Limits) -> RerankRequest:
    fields = parse(body)
    model = field(fields, "model", str)
    require_known([name for name, value in fields.items() if value is not None], _FIELDS)
    query = field(fields, "query", str)
    documents = [{"text": each} if type(each) is str else each for each in field(fields, "documents", list)]
    names = field(fields, "rank_fields", list, optional=True) or ["text"]
    if len(names) > _MOST_RANK_FIELDS or not all(type(each) is str for each in names):
        raise invalid("rank_fields", f"rank_fields is a list of at most {_MOST_RANK_FIELDS} names")
    texts = ["\n".join(field(each, name, str) for name in dict.fromkeys(names)) for each in documents]
    require_few_pairs(query, texts, "documents", limits)
    returns_documents = bool(field(fields, "return_documents", bool, optional=True))
    counts = _count(fields, "max_tokens_per_doc"), _count(fields, "top_n")
    return RerankRequest(model, query, documents, texts, *counts, returns_documents)


def require_few_pairs(query: str, texts: Sequence[str], param: str, limits: Limits) -> None:
    require_few(texts, param, limits)
    if len(query) * len(texts) + sum(map(len, texts)) > limits.characters:
        raise invalid("query", f"the query and each document may have {limits.characters} characters in all")


def _count(fields: Mapping[str, Any], name: str) -> int | None:
    count: int | None = field(fields, name, int, optional=True)
    if count is not None and count < 1:
        raise invalid(name, f"{name} must be 1 or more, not {count}")
    return count
