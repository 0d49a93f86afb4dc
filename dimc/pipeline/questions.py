"""Finds the answer to a question in a context of any length."""

import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.pipeline.processor import Processor

# The sizes with which models for SQuAD are trained.
_WINDOW = 384
_OVERLAP = 128


@dataclass(frozen=True)
class ContextWindow:
    """A question with a part of its context, which lies at `place` and begins with the context's token `first`."""

    ids: list[int]
    segments: Array
    place: slice
    first: int


class Question:
    """A question with its context, which is cut into windows that the model can take."""

    def __init__(self, processor: Processor, question: str, context: str) -> None:
        self._tokenizer = processor.tokenizer
        self._context = context
        self._ids = self._tokens(context)
        if not self._ids:
            raise DimcError("a question's context is empty")
        (pair,) = self._tokenizer.encode([(question, context)])
        ids = list(pair.ids)
        segments = np.minimum(pair.type_ids, processor.settings["segments"] - 1)
        end = len(ids) - len(processor.truncator.special_tokens[1])
        start = end - len(self._ids)
        limit = min(processor.settings["truncation"], _WINDOW)
        budget = limit - (len(ids) - len(self._ids))
        if budget < min(len(self._ids), limit // 4):
            raise DimcError(
                f"a question of {start} tokens leaves too few of {limit} for its context, which comes second"
            )
        overlap = min(_OVERLAP, budget // 2)
        self.windows = []
        for first in range(0, max(len(self._ids) - overlap, 1), budget - overlap):
            size = min(budget, len(self._ids) - first)
            kept = np.r_[:start, start + first : start + first + size, end : len(ids)]
            window = ContextWindow([ids[at] for at in kept], segments[kept], slice(start, start + size), first)
            self.windows.append(window)

    def answer(self, logits: Sequence[Array], longest: int) -> dict[str, Any]:
        """The likeliest span of at most `longest` tokens in any window, widened to whole words."""
        spans = (_best_span(window, own, longest) for window, own in zip(self.windows, logits, strict=True))
        score, first, last = max(spans, key=lambda span: span[0])
        start, end = self._characters(first, last)
        return {"answer": self._context[start:end], "start": start, "end": end, "score": score}

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode([text], adds_special_tokens=False)[0].ids)

    def _characters(self, first: int, last: int) -> tuple[int, int]:
        """Where the words of these tokens lie. Version 1 of `tokenizers` gives no offsets, so they are searched for."""
        words = [*_words(self._context)] or [(0, 0)]

        @cache
        def counts(end: int) -> tuple[int, int]:
            """How many tokens the context has if it ends there, and how many of them are as in all of it."""
            ids = self._tokens(self._context[:end])
            differing = (at for at, (own, whole) in enumerate(zip(ids, self._ids, strict=False)) if own != whole)
            return len(ids), next(differing, len(ids))

        def first_word(test: Callable[[int, int], bool]) -> tuple[int, int]:
            return words[bisect_left(words, True, hi=len(words) - 1, key=lambda word: test(*counts(word[1])))]

        start, _ = first_word(lambda count, same: count > first and same >= first)
        _, end = first_word(lambda _, same: same > last)
        return start, end


def _best_span(window: ContextWindow, logits: Array, longest: int) -> tuple[float, int, int]:
    """Find the best answer in a window.

    Return its probability, and its first and last token in the context. The window's first token stands for no answer.
    """
    own = logits[window.place]
    starts, ends = (own - np.logaddexp(logits[0], np.logaddexp.reduce(own))).T
    scores = np.where(np.triu(np.tri(len(own), k=longest - 1, dtype=bool)), starts[:, None] + ends, -np.inf)
    first, last = divmod(int(scores.argmax()), len(own))
    return float(np.exp(scores.max())), window.first + first, window.first + last


def _words(text: str) -> Iterator[tuple[int, int]]:
    """The spans of its runs of letters and digits, and of each ideograph and each sign."""

    def is_letter(at: int) -> bool:
        return unicodedata.category(text[at])[0] in "LMN" and not unicodedata.name(text[at], "").startswith("CJK")

    for is_word, group in groupby(range(len(text)), is_letter):
        run = [*group]
        yield from [(run[0], run[-1] + 1)] if is_word else ((at, at + 1) for at in run if not text[at].isspace())
