"""Limits a model's output to a JSON schema, a regular expression or a choice, with llguidance.

Grammars are written in llguidance's dialect of Lark. A "rule" here is the right-hand side of a production.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.pipeline.text import checked_text
from dimc.runtime.generation.constraints import Constraint
from dimc.runtime.generation.sampling import OptionError
from dimc.support.extras import require_extra

MOST_CHARACTERS = 2**17  # The limit on a schema, a pattern, all choices, or all tools.
# Given free white space, a small model may write nothing else.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_LONGEST_MESSAGE = 300


def as_json(option: str, given: object) -> str:
    """Return an option as JSON, and refuse one that is too large."""
    try:
        text = checked_text(json.dumps(given, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError, DimcError) as error:
        raise OptionError(option, f"{option} must be JSON: {error}") from None
    if len(text) > MOST_CHARACTERS:
        raise OptionError(option, f"{option} may have {MOST_CHARACTERS} characters as JSON, not {len(text)}")
    return text


def schema_rule(option: str, schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise OptionError(option, f"a JSON schema in {option} is an object, not {schema!r:.60}")
    return f"%json {as_json(option, {**schema, **_LAYOUT})}"


def output_rule(response_format: Any = None, regex: Any = None, choice: Any = None) -> str | None:
    """The rule for an answer's text, from the options that `Pipeline.generate` describes."""
    rules = [_format_rule(response_format), _regex_rule(regex), _choice_rule(choice)]
    match [*filter(None, rules)]:
        case [_, _, *_]:
            raise OptionError("response_format", "an answer follows one of a response format, a regex and a choice")
        case [rule]:
            return rule
    return None


def _format_rule(given: Any) -> str | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return schema_rule("response_format", {"type": "object"})
        case {"type": "json_schema", "json_schema": Mapping() as named}:
            return schema_rule("response_format", named.get("schema"))
    forms = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}'
    raise OptionError("response_format", f"response_format is {forms}, not {given!r:.60}")


def _regex_rule(given: Any) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str) or not given:
        raise OptionError("regex", f"regex is a text that is not empty, unlike {given!r:.60}")
    as_json("regex", given)
    require_extra("hf", "llguidance")
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(given, 'd')}/"  # Whoever writes \d wants no digits of other scripts.


def _choice_rule(given: Any) -> str | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not given or not all(isinstance(each, str) for each in given):
        raise OptionError("choice", f"choice is a list of texts that is not empty, unlike {given!r:.60}")
    as_json("choice", given)
    return " | ".join(json.dumps(each, ensure_ascii=False) for each in given)


class Grammars:
    """Compiles grammars for one vocabulary. A text that is complete goes on with one of the `end` tokens."""

    def __init__(self, description: Mapping[str, Any], end: Sequence[int]) -> None:
        require_extra("hf", "llguidance")
        import llguidance

        if not end:
            raise DimcError("this model has no end token, so its output cannot be constrained")
        self.end = end
        try:
            self._tokenizer = llguidance.LLTokenizer(json.dumps(description), eos_token=[*dict.fromkeys(end)])
        except ValueError as error:
            raise DimcError(f"llguidance cannot read this model's tokenizer: {error}") from None

    def special_token(self, text: str) -> str | None:
        """The rule for a marker that is a special token. No other rule matches such a token."""
        match self._tokenizer.tokenize_str(text, parse_special=True):
            case [token] if self._tokenizer.is_special_token(token):
                return f"<[{token}]>"
        return None

    def compiled(self, option: str, rules: Mapping[str, str]) -> Callable[[], Constraint]:
        """Compile a grammar, and return a function that makes a constraint for each request.

        The first rule is `start`.
        """
        import llguidance

        grammar = llguidance.LLMatcher.grammar_from_lark("\n".join(f"{name}: {rule}" for name, rule in rules.items()))
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # A pattern may turn out too large, or empty, only now.
        if matcher.is_error():
            raise OptionError(option, f"the constraint is not supported: {_reason(matcher)}")
        return lambda: _Matcher(matcher.deep_copy())


def _reason(matcher: Any) -> str:
    """Return the matcher's error, without the lines of the grammar that follow it, which no user has written."""
    first, *others = str(matcher.get_error()).splitlines() or [""]
    details = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return "".join([re.sub(r"^at \S+: ", "", first)[:_LONGEST_MESSAGE], *details[:1]])


class _Matcher:
    """One request's place in a grammar, as a `Constraint` for the scheduler."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def fill_masks(self, masks: Array, draft: Sequence[int]) -> None:
        """Write a mask of the allowed tokens for the next step, and one after each token of the `draft`.

        The masks after a forbidden token stay as they are, since the draft is rejected there.
        """
        matcher = self._matcher
        taken = 0
        while not matcher.is_error():
            words = np.frombuffer(matcher.compute_bitmask(), np.int32)[: masks.shape[1]]
            if matcher.is_error():
                return
            masks[taken, : len(words)] = words
            masks[taken, len(words) :] = 0
            if taken == len(draft) or matcher.is_stopped() or not matcher.try_consume_tokens([draft[taken]]):
                break
            taken += 1
        if taken:
            matcher.rollback(taken)

    def forced(self) -> Sequence[int]:
        return list(self._matcher.compute_ff_tokens())

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise DimcError(f"the constraint on this answer has failed: {_reason(self._matcher)}")
