"""The searches of a model with an encoder, as a checkpoint's generation_config.json asks for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

import dimc.frontend as rf
from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.exports.declaration import Export, Spec, export
from dimc.frontend.search.label_synchronous import best_hypothesis
from dimc.models.config import Config
from dimc.models.keys import Keys

BEAM_KEYS = Keys(honoured="num_beams length_penalty early_stopping")
RULE_KEYS = Keys(honoured="forced_bos_token_id forced_eos_token_id min_length no_repeat_ngram_size")
_USUAL_BEAM = 4


@dataclass(frozen=True)
class Beam:
    dim: rf.Dim
    is_default: bool
    length_penalty: float
    early_stopping: bool | str

    @classmethod
    def of(cls, generation: Config, usual_size: int) -> Self:
        size = generation.count("num_beams", 1)
        choices: list[bool | str] = [False, True, "never"]
        return cls(
            rf.Dim(size if size > 1 else usual_size, name="beam"),
            size > 1,
            generation.get("length_penalty", 1.0),
            generation.choice("early_stopping", choices, False),
        )

    def search(self, **search: Any) -> tuple[rf.Tensor, rf.Tensor]:
        """The best tokens and their score, from the arguments of `rf.search.greedy`."""
        tokens, score, _ = best_hypothesis(
            **search, beam=self.dim, length_exponent=self.length_penalty, early_stopping=self.early_stopping
        )
        return tokens, score


@dataclass(frozen=True)
class TokenRules:
    """Which tokens may come next. As in transformers, a length counts the token that starts the decoder."""

    first: list[int]
    last: list[int]
    end: list[int]
    min_length: int
    ngram: int  # No run of so many tokens occurs twice.

    @classmethod
    def of(cls, generation: Config) -> Self:
        first, last, end = map(generation.tokens, ["forced_bos_token_id", "forced_eos_token_id", "eos_token_id"])
        return cls(first, last, end, generation.get("min_length", 0), generation.get("no_repeat_ngram_size", 0))

    def step(
        self, step: Callable[..., Any], vocab: rf.Dim, limit: rf.Tensor, token: rf.Tensor, state: rf.State
    ) -> tuple[rf.Tensor, rf.State]:
        """Log-probabilities, which are not normalised again once tokens are barred. The state has the tokens so far."""
        logits, caches = step(token, state.caches)
        tokens, axis = rf.cum_concat_step(token, prev_accum=state.tokens, axis=state.axis)
        length = axis.get_size_tensor()
        with broadcasting():
            scores = rf.log_softmax(rf.cast(logits, "float32"), axis=vocab)
            if self.ngram > 0:
                scores = rf.where(self._repeats(tokens, axis, vocab), -math.inf, scores)
            scores = rf.where((length < self.min_length) & _is_among(self.end, vocab), -math.inf, scores)
            for forced, is_due in ((self.first, length == 1), (self.last, length == limit)):
                if forced:
                    scores = rf.where(is_due, rf.where(_is_among(forced, vocab), 0.0, -math.inf), scores)
        return scores, rf.State(caches=caches, tokens=tokens, axis=axis)

    def _repeats(self, tokens: rf.Tensor, axis: rf.Dim, vocab: rf.Dim) -> rf.Tensor:
        """Whether each token has already followed the latest ones."""
        place = rf.range_over_dim(axis)
        at = partial(rf.gather, tokens, axis=axis, clip_to_valid=True)
        follows = place >= self.ngram - 1
        for back in range(1, self.ngram):
            follows &= at(indices=rf.maximum(place - back, 0)) == at(
                indices=rf.maximum(axis.get_size_tensor() - back, 0)
            )
        marks = rf.where(follows & (tokens >= 0), 1.0, 0.0)
        return rf.scatter(marks, indices=tokens, indices_dim=axis, out_dim=vocab) > 0


def _is_among(tokens: list[int], vocab: rf.Dim) -> rf.Tensor:
    return rf.convert_to_tensor(np.isin(np.arange(vocab.size), tokens), dims=[vocab])


def searches(
    model: Any, generation: Config, start: int, longest: int | None = None, rules: TokenRules | None = None
) -> tuple[list[Export], dict[str, Any]]:
    """Its functions, and its settings for `dimc.Pipeline`. `longest` limits its prompts and its results."""
    beam = Beam.of(generation, _USUAL_BEAM)
    end = generation.tokens("eos_token_id")
    batch = rf.Dim(name="batch")
    time = rf.Dim(name="time", over=batch, max=longest)
    vocab = model.words.in_dim
    specs = {"prompt": Spec([batch, time], "int32", sparse_dim=vocab), "max_new_tokens": Spec([], "int32")}

    def search(prompt: rf.Tensor, max_new_tokens: rf.Tensor) -> dict[str, Any]:
        history = rf.Dim(0, name="history")
        limit = rf.minimum(max_new_tokens, longest) if longest else max_new_tokens
        step: Callable[..., Any] = partial(model.step, model.encode(prompt, time))
        state: Any = [layer.attention.empty_cache(batch, history) for layer in model.decoder]
        if rules:
            step = partial(rules.step, step, vocab, limit)
            state = rf.State(caches=state, tokens=rf.zeros([batch, history], sparse_dim=vocab), axis=history)
        first = rf.full(dims=[batch], fill_value=start, sparse_dim=vocab)
        return {"step": step, "first": first, "state": state, "end": end, "max_steps": limit, "keep_end": True}

    @export(specs, model=model)
    def generate(prompt: rf.Tensor, max_new_tokens: rf.Tensor) -> dict[str, rf.Tensor]:
        return {"tokens": rf.search.greedy(**search(prompt, max_new_tokens))[0]}

    @export(specs, model=model)
    def generate_beam(prompt: rf.Tensor, max_new_tokens: rf.Tensor) -> dict[str, rf.Tensor]:
        tokens, score = beam.search(**search(prompt, max_new_tokens), normalises=not rules)
        return {"tokens": tokens, "score": score}

    return [generate, generate_beam], {"beam": beam.is_default}
