"""/tokenize and /detokenize, with the fields of vLLM."""

import json
from typing import Any

from starlette.responses import Response

from dimc.pipeline.language.chats import Chat, ChatRequest
from dimc.pipeline.language.logprobs import token_text
from dimc.pipeline.processor import Processor
from dimc.pipeline.text import checked_text
from dimc.pipeline.translation import Direction
from dimc.serve.converting import converting
from dimc.serve.handling import Exchange
from dimc.serve.json_fields import field, is_tokens, parse
from dimc.serve.limits import Limits
from dimc.serve.openai.chat import chat_request
from dimc.serve.openai.context import Context, invalid, require_few, require_known, tokenising
from dimc.serve.served import ServedArtifact

_TOKENIZING = ("prompt", "messages", "tools", "chat_template_kwargs", "add_special_tokens", "return_token_strs")


async def tokenize(context: Context, exchange: Exchange) -> Response:
    fields, given = await converting(len(exchange.body), _to_tokenize, exchange.body, context.limits)
    artifact, processor = _model(context, exchange, fields)

    def answer() -> bytes:
        if isinstance(given, ChatRequest):
            tokens = Chat(processor, given).prompt
        else:
            adds = fields["add_special_tokens"] is not False
            tokens = processor.text_ids(checked_text(given), adds_special_tokens=adds)
            tokens = Direction.of_source(processor.settings).framed(tokens) if adds else tokens
        texts = [token_text(processor.tokenizer, each) for each in tokens] if fields["return_token_strs"] else None
        step = artifact.functions.get("step")
        scheduler = step.scheduler if step else None
        most = scheduler._checker.longest_prompt if scheduler else processor.settings.get("truncation")
        return json.dumps({"count": len(tokens), "max_model_len": most, "tokens": tokens, "token_strs": texts}).encode()

    return Response(await tokenising(len(exchange.body), answer), media_type="application/json")


async def detokenize(context: Context, exchange: Exchange) -> Response:
    fields, tokens = await converting(len(exchange.body), _to_detokenize, exchange.body, context.limits)
    _, processor = _model(context, exchange, fields)

    def answer() -> bytes:
        for token in (each for each in {*tokens} if not processor.tokenizer.has(each)):
            raise invalid("tokens", f"this model has no token {token}")
        return json.dumps({"prompt": processor.tokenizer.with_special_tokens(tokens)}).encode()

    return Response(await tokenising(len(tokens), answer), media_type="application/json")


def _model(context: Context, exchange: Exchange, fields: dict[str, Any]) -> tuple[ServedArtifact, Processor]:
    artifact = context.model(context.name_of_only(fields["model"], None))
    exchange.model = artifact.name
    assert artifact.processor
    return artifact, artifact.processor


def _to_tokenize(body: bytes, limits: Limits) -> tuple[dict[str, Any], str | ChatRequest]:
    fields = parse(body)
    kinds = {"model": str, "add_special_tokens": bool, "return_token_strs": bool}
    small = {name: field(fields, name, kind, optional=True) for name, kind in kinds.items()}
    require_known([name for name, each in fields.items() if each is not None], ["model", *_TOKENIZING])
    if (fields.get("messages") is None) == (fields.get("prompt") is None):
        raise invalid("prompt", "a request has either a prompt or messages")
    if fields.get("prompt") is None:
        return small, chat_request(fields | {"tool_choice": "none"}, None, limits)
    require_few([field(fields, "prompt", str)], "prompt", limits)
    return small, fields["prompt"]


def _to_detokenize(body: bytes, limits: Limits) -> tuple[dict[str, Any], list[int]]:
    fields = parse(body)
    model = field(fields, "model", str, optional=True)
    require_known(fields, ["model", "tokens"])
    if not is_tokens(tokens := fields.get("tokens")) or len(tokens) > limits.tokens:
        raise invalid("tokens", f"tokens is a list of at most {limits.tokens} numbers")
    return {"model": model}, tokens
