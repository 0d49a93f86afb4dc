"""/v1/embeddings."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from dimc.format.dtypes import Array
from dimc.serve.converting import converting
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, parse, shown
from dimc.serve.limits import Limits
from dimc.serve.openai.context import Context, invalid, require_known, texts_or_tokens, tokenising

_BYTES_PER_VALUE = {"float": 20, "base64": 1}  # For base64, that of the JSON which would take as long.


@dataclass(frozen=True)
class _EmbeddingRequest:
    model: str
    inputs: Sequence[Any]  # Texts, or lists of tokens.
    encoding: str
    dimensions: int | None


async def respond(context: Context, exchange: Exchange) -> Response:
    asked = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    task = context.task(exchange, asked.model, "encode", "embed texts")
    signature = task.function.signature
    (features,) = (signature.dims[each.dims[-1]].size for each in signature.outputs if each.name == "embedding")
    if asked.dimensions not in (None, features):
        raise invalid("dimensions", f"the embeddings of {asked.model} have {features} dimensions, and no other number")
    ids = asked.inputs
    if isinstance(ids[0], str):
        ids = await tokenising(sum(map(len, ids)), lambda: task.processor.embedding_ids(asked.inputs))
    rows, tokens = await context.rows(task, {"ids": ids}, "embedding")
    size = len(rows) * rows[0].size * _BYTES_PER_VALUE[asked.encoding]
    return Response(
        await converting(size, _encode, asked.model, asked.encoding, rows, tokens), 200, None, "application/json"
    )


def _decode(body: bytes, limits: Limits) -> _EmbeddingRequest:
    fields = parse(body)
    model = field(fields, "model", str)
    require_known(fields, ["model", "input", "encoding_format", "dimensions", "user"])
    encoding = field(fields, "encoding_format", str, optional=True) or "float"
    if encoding not in _BYTES_PER_VALUE:
        raise invalid("encoding_format", f'encoding_format is "float" or "base64", not {shown(encoding)}')
    inputs = texts_or_tokens(fields, "input", limits)
    if not all(inputs):
        raise invalid("input", "an input cannot be empty")
    return _EmbeddingRequest(model, inputs, encoding, field(fields, "dimensions", int, optional=True))


def _encode(model: str, encoding: str, rows: Sequence[Array], tokens: int) -> bytes:
    def written(row: Array) -> object:
        return base64.b64encode(row.astype("<f4").tobytes()).decode() if encoding == "base64" else row.tolist()

    data = [{"object": "embedding", "index": index, "embedding": written(row)} for index, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json.dumps({"object": "list", "data": data, "model": model, "usage": usage}, separators=(",", ":")).encode()
