"""The beam of a model with an encoder, and the rules for its tokens, as generation_config.json asks for them."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

import dimc.frontend as rf
from dimc.format.dtypes import Array
from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.search.beams import best_hypothesis
from dimc.models.config import Config
from dimc.models.keys import Keys

BEAM_KEYS = Keys(honoured="num_beams length_penalty early_stopping")
RULE_KEYS = Keys(
    honoured="""
        forced_bos_token_id forced_eos_token_id min_length min_new_tokens no_repeat_ngram_size bad_words_ids
        suppress_tokens renormalize_logits
    """
)


@dataclass(frozen=True)
class Beam:
    """The size and the options of a beam search. It `is_default` if the checkpoint asks for one."""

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
        """Run the beam search, and return the best tokens and their score. It takes `rf.search.greedy`'s arguments."""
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
    ngram: int  # No run of this many tokens occurs twice.
    bad_words: list[list[int]]  # Runs of tokens that never occur.
    renormalizes: bool  # Whether a beam's probabilities add up to 1 again once tokens are barred.

    @classmethod
    def of(cls, generation: Config, vocab: rf.Dim) -> Self:
        options = ["forced_bos_token_id", "forced_eos_token_id", "eos_token_id", "suppress_tokens"]
        first, last, end, suppressed = map(generation.tokens, options)
        words = generation.get("bad_words_ids", list[Any]())
        if not all(
            isinstance(word, list) and word and all(each in range(vocab.size) for each in word) for word in words
        ):
            raise generation.error("bad_words_ids", "expected lists of the model's tokens")
        words = [word for word in words if len(word) > 1 or word[0] not in end] + [[each] for each in suppressed]
        fewest = generation.get("min_new_tokens", generation.get("min_length", 0) - 1) + 1
        ngram = generation.get("no_repeat_ngram_size", 0)
        return cls(first, last, end, fewest, ngram, words, generation.get("renormalize_logits", False))

    @property
    def are_any(self) -> bool:
        return bool(self.first or self.last or self.min_length > 1 or self.ngram > 0 or self.bad_words)

    @broadcasting()
    def applied(
        self,
        scores: rf.Tensor,
        vocab: rf.Dim,
        tokens: rf.Tensor,
        axis: rf.Dim,
        limit: rf.Tensor | None = None,
        first: rf.Tensor | None = None,
    ) -> rf.Tensor:
        """Set the scores of what may not follow the `tokens` to -inf, and those of a forced token to 0.

        A text has at most `limit` new tokens. `first` is each row's own forced first token, if it has one.
        """
        length = axis.get_size_tensor()
        if self.ngram > 0:
            scores = rf.where(self._repeats(tokens, axis, vocab), -math.inf, scores)
        for size in sorted({*map(len, self.bad_words)}):
            words = np.array([word for word in self.bad_words if len(word) == size], np.int32)
            scores = rf.where(_would_complete(words, tokens, axis, vocab), -math.inf, scores)
        if self.min_length > 1:
            scores = rf.where((length < self.min_length) & _is_among(self.end, vocab), -math.inf, scores)
        if first is not None or self.first:
            is_first = _is_among(self.first, vocab) if first is None else rf.range_over_dim(vocab) == first
            scores = rf.where(length == 1, rf.where(is_first, 0.0, -math.inf), scores)
        if self.last and limit is not None:
            scores = rf.where(length == limit, rf.where(_is_among(self.last, vocab), 0.0, -math.inf), scores)
        return scores

    def _repeats(self, tokens: rf.Tensor, axis: rf.Dim, vocab: rf.Dim) -> rf.Tensor:
        """Return, for each token of the vocabulary, whether it would complete an n-gram that the text already has."""
        place = rf.range_over_dim(axis)
        at = partial(rf.gather, tokens, axis=axis, clip_to_valid=True)
        follows = place >= self.ngram - 1
        for back in range(1, self.ngram):
            follows &= at(indices=rf.maximum(place - back, 0)) == at(
                indices=rf.maximum(axis.get_size_tensor() - back, 0)
            )
        marks = rf.where(follows & (tokens >= 0), 1.0, 0.0)
        return rf.scatter(marks, indices=tokens, indices_dim=axis, out_dim=vocab) > 0


def _would_complete(words: Array, tokens: rf.Tensor, axis: rf.Dim, vocab: rf.Dim) -> rf.Tensor:
    """Whether each token would complete one of the `words`, which are the rows of an array."""
    if words.shape[1] == 1:
        return _is_among(words[:, 0].tolist(), vocab)
    listed = rf.Dim(len(words), name="bad_words")
    *earlier, last = (rf.convert_to_tensor(column, dims=[listed]) for column in words.T)
    length = axis.get_size_tensor()
    has_begun = length >= len(earlier)
    for back, column in enumerate(reversed(earlier), 1):
        has_begun &= column == rf.gather(tokens, indices=rf.maximum(length - back, 0), axis=axis, clip_to_valid=True)
    return rf.scatter(rf.where(has_begun, 1.0, 0.0), indices=last, indices_dim=listed, out_dim=vocab) > 0


def _is_among(tokens: list[int], vocab: rf.Dim) -> rf.Tensor:
    return rf.convert_to_tensor(np.isin(np.arange(vocab.size), tokens), dims=[vocab])
