"""/v1/embeddings."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from starlette.responses import Response

from dimc.format.dtypes import Array
from dimc.pipeline.embeddings import shortened
from dimc.pipeline.processor import Processor
from dimc.runtime.generation.sampling import require_within
from dimc.serve.converting import converting
from dimc.serve.handling import Exchange, Rejection
from dimc.serve.json_fields import field, parse, shown
from dimc.serve.limits import Limits
from dimc.serve.openai.context import Context, invalid, require_known, texts_or_tokens, tokenising

_BYTES_PER_VALUE = {"float": 20, "base64": 1}  # Bytes of JSON that take as long to write as one value.
_TRUNCATING = ("truncate", "truncate_prompt_tokens")  # As Text Embeddings Inference and vLLM name it.
_FOREIGN_TOKENS = (
    "these are not the tokens of {}, whose inputs begin with {} and end with {}. Send texts instead: "
    "with LangChain, set check_embedding_ctx_length=False"
)
_TOO_LONG = (
    "the maximum context length of {} is {} tokens, and input {} has more. Split it, "
    'or have it cut with "truncate": true or with the server\'s --truncate'
)


@dataclass(frozen=True)
class EmbeddingRequest:
    model: str
    inputs: Sequence[Any]  # Texts, or lists of tokens.
    encoding: str
    dimensions: int | None
    may_truncate: bool
    most_tokens: int | None  # The request's own limit on each input, if it has one.


async def respond(context: Context, exchange: Exchange) -> Response:
    asked = await converting(len(exchange.body), _decode, exchange.body, context.limits)
    rows, tokens = await embedded(context, exchange, asked)
    size = rows.size * _BYTES_PER_VALUE[asked.encoding]
    return Response(
        await converting(size, _encode, asked.model, asked.encoding, rows, tokens), 200, None, "application/json"
    )


async def embedded(context: Context, exchange: Exchange, asked: EmbeddingRequest) -> tuple[Array, int]:
    """Embed a request's inputs, and return the embeddings with the number of input tokens."""
    task = context.task(exchange, asked.model, "encode", "embed texts")
    signature = task.function.signature
    (features,) = (signature.dims[each.dims[-1]].size for each in signature.outputs if each.name == "embedding")
    require_within("dimensions", 1 if asked.dimensions is None else asked.dimensions, 1, features or 1, Integral)
    ids = await tokenising(sum(map(len, asked.inputs)), lambda: _ids(task.processor, asked))
    rows, tokens = await context.rows(task, {"ids": ids}, "embedding")
    return shortened(np.stack(rows), asked.dimensions), tokens


def _ids(processor: Processor, asked: EmbeddingRequest) -> Sequence[Sequence[int]]:
    are_texts = isinstance(asked.inputs[0], str)
    if not are_texts and not processor.has_tokenizer:
        return asked.inputs
    truncator = processor.truncator
    rows = processor.embedding_ids(asked.inputs) if are_texts else asked.inputs
    before, after = truncator.special_tokens
    if not are_texts and any(row[: len(before)] != before or row[len(row) - len(after) :] != after for row in rows):
        raise invalid("input", _FOREIGN_TOKENS.format(asked.model, before, after))
    if asked.may_truncate:
        return [truncator.cut(row, min(truncator.length, asked.most_tokens or truncator.length)) for row in rows]
    for number, (given, row) in enumerate(zip(asked.inputs, rows, strict=True)):
        if are_texts and len(row) == truncator.length and processor.cuts(given):
            raise Rejection(400, _TOO_LONG.format(asked.model, len(row), number), "input", "context_length_exceeded")
    return rows


def _decode(body: bytes, limits: Limits) -> EmbeddingRequest:
    """Parse and check a request's body."""
    fields = parse(body)
    model = field(fields, "model", str)
    require_known(fields, ["model", "input", "encoding_format", "dimensions", "user", *_TRUNCATING])
    encoding = field(fields, "encoding_format", str, optional=True) or "float"
    if encoding not in _BYTES_PER_VALUE:
        raise invalid("encoding_format", f'encoding_format is "float" or "base64", not {shown(encoding)}')
    inputs = texts_or_tokens(fields, "input", limits)
    if not all(inputs):
        raise invalid("input", "an input cannot be empty")
    truncates = field(fields, "truncate", bool, optional=True)
    most = field(fields, "truncate_prompt_tokens", int, optional=True)
    if most is not None and most < 1 and most != -1:
        raise invalid("truncate_prompt_tokens", "truncate_prompt_tokens is 1 or more, or -1 for the model's own limit")
    may_truncate = most is not None or (limits.truncates if truncates is None else truncates)
    dimensions = field(fields, "dimensions", int, optional=True)
    return EmbeddingRequest(model, inputs, encoding, dimensions, may_truncate, None if most == -1 else most)


def _encode(model: str, encoding: str, rows: Array, tokens: int) -> bytes:
    def written(row: Array) -> object:
        return base64.b64encode(row.astype("<f4").tobytes()).decode() if encoding == "base64" else row.tolist()

    data = [{"object": "embedding", "index": index, "embedding": written(row)} for index, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json.dumps({"object": "list", "data": data, "model": model, "usage": usage}, separators=(",", ":")).encode()
