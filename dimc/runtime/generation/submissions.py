"""Checks what a caller submits to the scheduler against the model's limits."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from dimc.runtime.generation.constraints import Constraint
from dimc.runtime.generation.requests import GenerationRequest
from dimc.runtime.generation.sampling import OptionError, Sampling, require_within
from dimc.runtime.generation.stepping import StepFunction
from dimc.runtime.generation.text import Decode, Speller


class SubmissionChecker:
    """Makes requests of submissions to one step function, or raises an `OptionError`."""

    def __init__(self, step: StepFunction, decode: Decode | None) -> None:
        self._step = step
        self._decode = decode

    @property
    def context(self) -> float:
        return min(self._step.longest_stream, self._step.budget) if self._step.pools.is_paged else math.inf

    @property
    def longest_prompt(self) -> float:
        """The most tokens that a prompt may have.

        A prompt for an encoder is one row, together with the token that starts the decoder.
        """
        return self.context if self._step.decoder_start is None else min(self.context, self._step.longest_row) - 1

    @property
    def is_short_of_cache(self) -> bool:
        """Whether the budget is what limits a prompt."""
        step = self._step
        return (step.longest_stream if step.decoder_start is None else step.longest_row) > self.context

    def request(
        self,
        prompt: Any,
        decoder_prompt: Any,
        max_new_tokens: Any,
        end: Any,
        stop: Any,
        sampling: Sampling,
        salt: Any,
        constraint: Constraint | None,
    ) -> GenerationRequest:
        """Check a submission against the model's limits, and make a request of it."""
        tokens = self._tokens("prompt", prompt)
        longest = self.longest_prompt
        if not 0 < len(tokens) <= longest:
            limit = "" if longest == math.inf else f" and at most {longest}"
            limit += ", the budget of the cache" if limit and self.is_short_of_cache else ""
            raise OptionError("prompt", f"a prompt needs at least one token{limit}, and this one has {len(tokens)}")
        if max_new_tokens is not None:
            require_within("max_new_tokens", max_new_tokens, 1, kind=Integral)
        stops = [*stop] if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(each, str) and each for each in stops):
            raise OptionError("stop", "stop is a text or a list of texts, and none of them is empty")
        if stops and not self._decode:
            raise OptionError("stop", "stop strings need a tokenizer, which a Scheduler takes as decode=")
        if not isinstance(salt, str):
            raise OptionError("cache_salt", f"cache_salt is a text, not {salt!r:.60}")
        self._tokens("logit_bias", sampling.logit_bias)
        ends = self._tokens("end", [end] if isinstance(end, Integral) else end, 2**31)
        source_length = 0 if self._step.decoder_start is None else len(tokens)
        tokens += self._decoder_tokens(decoder_prompt)
        # A decoder has as many positions as its encoder.
        most_computed = min(self.context, source_length + self._step.longest_row - 1) if source_length else self.context
        if len(tokens) > most_computed:
            raise OptionError("decoder_prompt", f"decoder_prompt has {len(tokens) - most_computed} tokens too many")
        most_new = min(max_new_tokens or math.inf, most_computed - len(tokens) + 1)
        context = tokens[source_length + 1 :] if source_length else tokens
        speller = Speller(self._decode, context, stops, is_verbatim=bool(constraint))
        return GenerationRequest(tokens, most_new, frozenset(ends), sampling, speller, salt, constraint, source_length)

    def _decoder_tokens(self, decoder_prompt: Any) -> list[int]:
        """Return what follows a prompt that an encoder reads."""
        tokens = self._tokens("decoder_prompt", decoder_prompt)
        if self._step.decoder_start is not None:
            return [self._step.decoder_start, *tokens]
        if tokens:
            raise OptionError("decoder_prompt", "only a model with an encoder takes a decoder_prompt")
        return []

    def _tokens(self, option: str, given: Any, count: int | None = None) -> list[int]:
        if not isinstance(given, Iterable) or isinstance(given, str | bytes):
            raise OptionError(option, f"{option} takes token ids, not a {type(given).__name__}")
        tokens = given.tolist() if isinstance(given, np.ndarray) and given.ndim else [*given]
        last = (count or self._step.vocab) - 1
        for token in tokens:
            if not isinstance(token, int | np.integer) or not 0 <= token <= last:
                raise OptionError(option, f"{option} holds {token!r:.60}, which is no token from 0 to {last}")
        return [*map(int, tokens)]
