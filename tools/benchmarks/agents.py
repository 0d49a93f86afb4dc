"""SmolLM2 behind the server as agents use it: answers to schemas, and the scores of lm-evaluation-harness."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jsonschema
import numpy as np
import openai

from benchmarks.narrow.texts import paragraphs
from benchmarks.options import Options, serving
from benchmarks.scheduler import MODEL
from benchmarks.timing import median_milliseconds

USERS = 8
ANSWERS = 10  # To each schema.
TOKENS = 64
TOLERANCE = 1e-3


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def listed(items: Any, most: int = 3) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


TEXT = {"type": "string", "maxLength": 40}
COUNT = {"type": "integer", "minimum": 0, "maximum": 999}
PERSON = record(name=TEXT, age={"type": "integer", "minimum": 18, "maximum": 99})
SCHEMAS = {
    "a person": PERSON,
    "a team": record(leader={"$ref": "#/$defs/person"}, others=listed({"$ref": "#/$defs/person"}, 2))
    | {"$defs": {"person": PERSON}},
    "a review's mood": record(mood={"enum": ["positive", "negative", "neutral"]}, is_sure={"type": "boolean"}),
    "a meeting": record(day={"type": "string", "format": "date"}, topic=TEXT),
    "a server": record(address={"type": "string", "format": "ipv4"}, key={"type": "string", "format": "uuid"}),
    "a postcode": record(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{1,2} [0-9][A-Z]{2}$"}),
    "some fruits": listed(TEXT, 5),
    "a matrix": listed(listed(COUNT)),
    "a point": {"type": "array", "prefixItems": [COUNT, COUNT, TEXT], "minItems": 3, "items": False},
    "a pet": {
        "anyOf": [record(kind={"const": "cat"}, lives=COUNT), record(kind={"const": "dog"}, tricks=listed(TEXT))]
    },
    "a shape": {
        "oneOf": [record(kind={"const": "circle"}, radius=COUNT), record(kind={"const": "square"}, side=COUNT)]
    },
    "a nickname": record(nickname={"type": ["string", "null"], "maxLength": 12}),
    "a book": record(title=TEXT, year=COUNT, note=TEXT) | {"required": ["title"]},
    "an order": record(items=listed(record(name=TEXT, count=COUNT), 2), is_paid={"type": "boolean"}),
    "an even number": {"type": "integer", "multipleOf": 2, "exclusiveMinimum": -50, "exclusiveMaximum": 50},
    "a colour": {"enum": ["red", "grün", "青", None, 7]},
    "a password": {"type": "string", "minLength": 8, "maxLength": 12},
    "some scores": {"type": "object", "additionalProperties": COUNT, "maxProperties": 1},
    "a town": {"allOf": [record(name=TEXT), {"properties": {"name": {"minLength": 3}}}]},
    "a route": record(start=record(town=TEXT, country=record(name=TEXT)), stops=listed(TEXT, 2)),
}
# Nearly all of an answer is free text here, so no forced token saves a step.
STORY = record(story={"type": "string", "minLength": 2000})


def formatted(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def client_of(address: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)


def check(options: Options) -> None:
    artifact = options.built(MODEL)
    with serving(artifact, options) as address, client_of(address) as client:
        for name, schema in SCHEMAS.items():
            messages = [{"role": "user", "content": f"Describe {name} as JSON."}]
            asked = {"model": artifact.stem, "messages": messages, "n": ANSWERS, "seed": 0, "max_tokens": 600}
            for choice in client.chat.completions.create(**asked, response_format=formatted(schema)).choices:
                jsonschema.validate(
                    json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker()
                )
        print(f"{ANSWERS * len(SCHEMAS)} sampled answers to {len(SCHEMAS)} schemas all validate")
        _check_scores(partial(client.completions.create, model=artifact.stem))


def _check_scores(complete: Any) -> None:
    """As the harness does, it sums an echoed prompt's log probabilities after a context, and drops the new token's."""
    import torch
    import transformers

    repository = MODEL.removeprefix("hf:")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    peer = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    prompts = [tokenizer(each)["input_ids"][:300] for each in paragraphs()[:12]]
    choices = complete(prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0).choices
    differences = []
    for prompt, choice in zip(prompts, choices, strict=True):
        context = len(prompt) // 2
        with torch.no_grad():
            logprobs = peer(torch.tensor([prompt])).logits[0].double().log_softmax(-1)
        expected = logprobs[range(context - 1, len(prompt) - 1), prompt[context:]].sum().item()
        differences.append(abs(sum(choice.logprobs.token_logprobs[context:-1]) - expected))
    print(f"the log-likelihoods of {len(prompts)} continuations are within {np.max(differences):.1e} of transformers'")
    if not np.max(differences) <= TOLERANCE:
        sys.exit(f"error: that is more than {TOLERANCE}")


def time(options: Options) -> None:
    artifact = options.built(MODEL)
    with serving(artifact, options) as address, client_of(address) as client, ThreadPoolExecutor(USERS) as pool:

        def tokens(asked: dict[str, Any], user: int) -> int:
            messages = [{"role": "user", "content": f"Write a long story about {[*SCHEMAS][user]}."}]
            own = {"model": artifact.stem, "messages": messages, "seed": user, "max_tokens": TOKENS}
            return client.chat.completions.create(**own, **asked).usage.completion_tokens

        kinds = [{"extra_body": {"ignore_eos": True}}, {"response_format": formatted(STORY)}]
        calls = [lambda asked=asked: sum(pool.map(partial(tokens, asked), range(USERS))) for asked in kinds]
        counts = [call() for call in calls]
        free, constrained = np.divide(counts, median_milliseconds(calls, options.rounds or 9)) * 1000
        print(f"{USERS} users: {free:.0f} tokens/s, and held to a schema {constrained:.0f} ({constrained / free:.0%})")
