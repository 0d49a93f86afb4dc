"""The rows of a step that belong to one request, and what the request takes from their results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dimc.format.dtypes import Array
from dimc.format.sampling import limit_words
from dimc.runtime.generation.requests import GenerationRequest
from dimc.runtime.generation.stepping import Row, StepOutput


@dataclass(slots=True)
class Feed:
    """One request's part of a step: `count` of its tokens, and then its `draft`.

    Its rows are those from `first` to `end`.

    A token whose logits are wanted is a row of its own, so any step function gives them. Row `last` ends the request's
    own tokens.
    """

    request: GenerationRequest
    count: int
    draft: Sequence[int]
    first: int
    last: int
    end: int

    @property
    def chooses(self) -> bool:
        """Whether the request gets a new token from this step."""
        return self.request.uncomputed == self.count

    def settle(self, output: StepOutput, chosen: Sequence[int], is_rewindable: bool) -> bool:
        """Hand the request its results. Returns whether it has ended."""
        request = self.request
        earlier = request.computed
        chooses = self.chooses
        position = request.block_table.position + self.last - self.first
        request.computed += self.count
        try:
            if request.is_scoring:
                request.score_prompt(earlier, output.logits[self.first : self.last + 1])
            logits = output.logits[self.last : self.end] if chooses and request.logprobs is not None else None
            return chooses and request.advance(
                chosen[self.last : self.end], self.draft if is_rewindable else (), logits
            )
        finally:
            request.block_table.position = position + request.computed - earlier - self.count


def add_rows(rows: list[Row], request: GenerationRequest, count: int, draft: Sequence[int]) -> Feed:
    """Append the rows for `count` of a request's tokens and for its draft, and return where they lie."""
    first = len(rows)
    sampler = request.sampler
    tokens = request.tokens[request.computed : request.computed + count]
    if request.is_scoring:
        rows.append((request.block_table, tokens[:1], sampler))
        rows += [(request.block_table.ahead(ahead), [token], sampler) for ahead, token in enumerate(tokens[1:], 1)]
    else:
        rows.append((request.block_table, tokens, sampler))
    last = len(rows) - 1
    for ahead, token in enumerate(draft, 1):
        sampler = sampler.after(token)
        rows.append((request.block_table.ahead(ahead), [token], sampler))
    return Feed(request, count, draft, first, last, len(rows))


def limits_of(feeds: Sequence[Feed], rows: int, vocab: int) -> Array:
    """Build a step's table of `min_p` and token masks for `dimc.format.sampling`. Other rows allow every token."""
    limits = np.full((rows, limit_words(vocab)), -1, np.int32)
    limits[:, 0] = 0
    for feed in feeds:
        own = limits[feed.last : feed.end]
        own[:, 0] = np.float32(feed.request.sampler.min_p).view(np.int32)
        if feed.request.constraint:
            feed.request.constraint.fill_masks(own[:, 1:], feed.draft)
    return limits
