"""The fields that completions and chats share, as options of the scheduler."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from dimc.pipeline.language.constraints import output_rule
from dimc.runtime.generation.logprobs import MOST_ALTERNATIVES
from dimc.runtime.generation.sampling import require_within
from dimc.serve.generating import SAMPLING_FIELDS, stop_strings
from dimc.serve.json_fields import field, is_tokens, parse, shown
from dimc.serve.openai.context import invalid, require_known

_SHARED = ("model", "n", "stream", "stream_options", "stop", "logit_bias", "stop_token_ids", "ignore_eos", "user")
# Clients that were written for vLLM send these. The first changes no text, and the others none with these values.
_IGNORED = ("request_id",)
_NEUTRAL: dict[str, Sequence[object]] = {
    "bad_words": [[]],
    "best_of": [1],
    "include_stop_str_in_output": [False],
    "length_penalty": [1, 1.0],
    "min_tokens": [0],
    "priority": [0],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "use_beam_search": [False],
}
# OpenAI's field, vLLM's, and vLLM's older ones.
_CONSTRAINING = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")
_ALL_TOKENS = (0, -1)  # As top_k.
# OpenAI's are narrower than the scheduler's.
_RANGES = {"temperature": (0, 2), "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2)}
_MOST_CHOICES = 128
_MOST_LISTED_TOKENS = 4096


@dataclass(frozen=True)
class DecodingOptions:
    """How a request wants its texts generated. `scheduled` has the options for `Scheduler.submit`."""

    model: str
    choices: int  # For each prompt.
    is_streamed: bool
    streams_usage: bool
    ignores_end: bool
    stop_tokens: Sequence[int]
    scheduled: Mapping[str, Any]
    rule: str | None  # The grammar rule that each text has to match.

    def of_choice(self, number: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return one choice's options, with the `defaults` of the checkpoint.

        Each choice's seed is the request's plus its `number`.
        """
        options = {**defaults, **self.scheduled}
        ignores_end = self.ignores_end and "constraint" not in options  # Nothing else may follow a complete text.
        options["end"] = [*(() if ignores_end else defaults["end"]), *self.stop_tokens]
        if "seed" in options:
            options["seed"] += number
        return options


def decoding_options(
    fields: Any, limit: str, default_limit: int | None, own: Collection[str], neutral: Mapping[str, Sequence[object]]
) -> DecodingOptions:
    """Read the options of a request's generations.

    `limit` is the field for the most tokens. A `neutral` field is supported only where it changes nothing.
    """
    model = field(fields, "model", str)
    neutral = {**_NEUTRAL, **neutral}
    given = {name: value for name, value in fields.items() if value is not None}
    require_known(given, [*_SHARED, "cache_salt", *_IGNORED, *SAMPLING_FIELDS, *_CONSTRAINING, *own, *neutral])
    if type(given.get("top_k")) is int and given["top_k"] in _ALL_TOKENS:
        del given["top_k"]
    for name in given.keys() & neutral.keys():
        if not any(type(given[name]) is type(each) and given[name] == each for each in neutral[name]):
            allowed = " or ".join(map(shown, [*neutral[name], None]))
            raise invalid(name, f"this server supports {name} only as {allowed}, not {shown(given[name])}")
    _check_numbers(given, limit)
    scheduled = {"temperature": 1} | {name: given[name] for name in SAMPLING_FIELDS if name in given}
    scheduled |= {
        "max_new_tokens": given.get(limit, default_limit),
        "stop": stop_strings(given.get("stop")),
        "cache_salt": field(given, "cache_salt", str, optional=True) or "",
        "logit_bias": _logit_bias(given.get("logit_bias", {})),
    }
    is_streamed = bool(field(given, "stream", bool, optional=True))
    streaming = field(given, "stream_options", dict, optional=True) or {}
    if streaming and not is_streamed:
        raise invalid("stream_options", "stream_options go with stream")
    require_known(streaming, ["include_usage", "include_obfuscation"])
    stop_tokens = given.get("stop_token_ids", [])
    if not is_tokens(stop_tokens) or len(stop_tokens) > _MOST_LISTED_TOKENS:
        raise invalid("stop_token_ids", f"stop_token_ids is a list of at most {_MOST_LISTED_TOKENS} tokens")
    return DecodingOptions(
        model=model,
        choices=given.get("n", 1),
        is_streamed=is_streamed,
        streams_usage=bool(field(streaming, "include_usage", bool, optional=True)),
        ignores_end=bool(field(given, "ignore_eos", bool, optional=True)),
        stop_tokens=stop_tokens,
        scheduled=scheduled,
        rule=_rule(given),
    )


def _check_numbers(given: Mapping[str, Any], limit: str) -> None:
    for name in given.keys() & _RANGES.keys():
        require_within(name, given[name], *_RANGES[name])
    require_within(limit, given.get(limit, 1), 0 if given.get("echo") is True else 1, kind=Integral)
    require_within("n", given.get("n", 1), 1, _MOST_CHOICES, Integral)
    require_within("seed", given.get("seed", 0), -(2**63), 2**64, Integral)


def _rule(given: Mapping[str, Any]) -> str | None:
    asked = {kind: given.get(f"guided_{kind}") for kind in ("json", "regex", "choice")}
    structured = field(given, "structured_outputs", dict, optional=True) or {}
    structured = {kind: each for kind, each in structured.items() if each is not None}
    require_known(structured, asked)
    asked |= structured
    format = given.get("response_format")
    if (schema := asked["json"]) is not None:
        if format:
            raise invalid("response_format", "a request has either a response_format or another JSON schema")
        schema = parse(schema.encode(errors="replace")) if isinstance(schema, str) else schema
        format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return output_rule(format, asked["regex"], asked["choice"])


def alternatives(given: Mapping[str, Any], name: str) -> int | None:
    """Read and check the field that says how many of the likeliest tokens to list."""
    count: int | None = field(given, name, int, optional=True)
    require_within(name, count or 0, 0, MOST_ALTERNATIVES, Integral)
    return count


def _logit_bias(given: object) -> dict[int, Any]:
    is_by_token = isinstance(given, dict) and all(re.fullmatch("[0-9]{1,10}", key) for key in given)
    if not isinstance(given, dict) or not is_by_token or len(given) > _MOST_LISTED_TOKENS:
        raise invalid("logit_bias", f"logit_bias maps at most {_MOST_LISTED_TOKENS} token ids to their biases")
    return {int(token): bias for token, bias in given.items()}
