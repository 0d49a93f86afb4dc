"""Speculative decoding: guesses at a request's next tokens, which a step checks beside the one that it must feed.

A guess counts only if it is the token that the request would have got anyway, so none changes a result. Nothing here
reads a clock, since the ranks of a mesh must plan alike.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from dimc.errors import DimcError
from dimc.runtime.caches.pages import BlockTable
from dimc.runtime.generation.requests import GenerationRequest
from dimc.runtime.generation.stepping import Row, StepFunction

Drafts = Mapping[GenerationRequest, Sequence[int]]

_LONGEST_DRAFT = 7
_LATEST_WEIGHT = 0.125  # The weight of the latest guess in the moving average of the acceptance rate.
_SHORT_MATCH = 2
_LONG_MATCH = 4
_DRAFT_STEP_COST = 0.2  # As a fraction of a step of the main model.
_MOST_PADDING = 0.01  # Checkpoints of one family pad their vocabulary to different sizes.
_RECOVERY = 0.01  # Added to the rate in each step without a draft, so that the draft model gets another try.


class Drafter(Protocol):
    def propose(self, requests: Sequence[GenerationRequest], break_even: float) -> Drafts:
        """Guess the next tokens of requests that decode. A guess pays if its chance to count exceeds `break_even`."""

    def forget(self, request: GenerationRequest) -> None: ...


def _updated(rate: float, is_right: bool) -> float:
    return rate + _LATEST_WEIGHT * (is_right - rate)


def _paying_length(first_rate: float, rate: float, break_even: float, request: GenerationRequest) -> int:
    """Return how many guesses are likely enough to be accepted that computing them pays.

    A guess counts only if all before it do. The last new token is never computed.
    """
    length = 0
    most = min(_LONGEST_DRAFT, request.tokens_left - 1)
    while length < most and first_rate * rate**length > break_even:
        length += 1
    return length


@dataclass
class _NGrams:
    """Where each n-gram of a request's tokens last ended, and how often the token after a short or long one recurs."""

    ends: dict[tuple[int, ...], int] = field(default_factory=dict)
    indexed: int = _LONG_MATCH
    rates: list[float] = field(default_factory=lambda: [0.2, 0.6])
    source: int | None = None  # Where the guess at the token after the indexed ones comes from.
    is_long: bool = False

    def catch_up(self, tokens: list[int], first_new: int) -> None:
        """Take in a request's new tokens.

        Guesses are scored whether or not they were computed, so backing off costs nothing and ends by itself.
        """
        ends = self.ends
        for end in range(self.indexed, len(tokens) + 1):
            if self.source and end > first_new:
                self.rates[self.is_long] = _updated(self.rates[self.is_long], tokens[self.source] == tokens[end - 1])
            long = tuple(tokens[end - _LONG_MATCH : end])
            short = long[-_SHORT_MATCH:]
            self.is_long = long in ends
            self.source = ends.get(long if self.is_long else short)
            ends[long] = end
            ends[short] = end
        self.indexed = max(self.indexed, len(tokens) + 1)


class NGramDrafter:
    """Guesses that a request's last tokens go on as they did the last time, in its prompt or its own text."""

    def __init__(self) -> None:
        self._indexes: dict[GenerationRequest, _NGrams] = {}

    def propose(self, requests: Sequence[GenerationRequest], break_even: float) -> Drafts:
        drafts = {}
        for request in requests:
            tokens = request.tokens
            index = self._indexes.get(request) or self._indexes.setdefault(request, _NGrams())
            index.catch_up(tokens, len(tokens) - request.sampler.count)
            if index.source and (
                length := _paying_length(index.rates[index.is_long], index.rates[1], break_even, request)
            ):
                # A match near the end goes on into its own copy.
                drafts[request] = (tokens[index.source : index.source + length] * length)[:length]
        return drafts

    def forget(self, request: GenerationRequest) -> None:
        self._indexes.pop(request, None)


@dataclass
class _DraftStream:
    """A request's stream in the draft model.

    It has got a request's first `known` tokens, and then all but the last of the `draft`.
    """

    block_table: BlockTable
    known: int = 0
    draft: list[int] = field(default_factory=list)
    rate: float = 0.7


class ModelDrafter:
    """Guesses what a smaller model generates. It draws the same random numbers, and so mostly samples alike too."""

    def __init__(self, step: StepFunction, vocab: int, chunk_tokens: int) -> None:
        if not step.is_rewindable:
            raise DimcError("a draft model keeps only paged caches, and has no mutable parameter")
        if abs(step.vocab - vocab) > _MOST_PADDING * vocab:
            raise DimcError(f"the draft model has {step.vocab} tokens and the model {vocab}; they need one vocabulary")
        self._step = step
        self._vocab = vocab
        self._chunk_tokens = int(min(chunk_tokens, step.longest_row))
        self._streams: dict[GenerationRequest, _DraftStream] = {}

    def propose(self, requests: Sequence[GenerationRequest], break_even: float) -> Drafts:
        lengths: dict[GenerationRequest, int] = {}
        for request in requests:
            stream = self._rewound(request)
            length = _paying_length(stream.rate, stream.rate, break_even + _DRAFT_STEP_COST, request)
            if not length:
                stream.rate += _RECOVERY
            elif len(request.tokens) + length <= self._step.longest_stream and len(lengths) < self._step.most_rows:
                lengths[request] = length
        with suppress(DimcError, MemoryError):  # The model does without guesses.
            self._generate(lengths)
        return {request: draft for request in lengths if (draft := self._streams[request].draft)}

    def forget(self, request: GenerationRequest) -> None:
        if stream := self._streams.pop(request, None):
            self._step.allocator.release(stream.block_table)

    def _rewound(self, request: GenerationRequest) -> _DraftStream:
        """Return the request's stream, without the timesteps of wrong guesses."""
        if request not in self._streams:
            self._streams[request] = _DraftStream(self._step.allocator.new_table())
        stream = self._streams[request]
        for guess, token in zip(stream.draft, request.tokens[stream.known :], strict=False):
            stream.rate = _updated(stream.rate, guess == token)
            if guess != token:
                break
            stream.known += 1
        stream.known = min(stream.known, stream.block_table.position, len(request.tokens) - 1)
        stream.block_table.position = stream.known
        stream.draft = []
        self._step.allocator.trim(stream.block_table)
        return stream

    def _generate(self, lengths: Mapping[GenerationRequest, int]) -> None:
        """Run the draft model for the requests' next tokens.

        A stream that lags far behind, as after a prompt, only catches up by a chunk.
        """
        rows: dict[GenerationRequest, Row] = {}
        budget = self._chunk_tokens
        for request, length in lengths.items():
            stream = self._streams[request]
            tokens = request.tokens[stream.known : stream.known + max(budget, min(2, self._chunk_tokens))]
            if self._step.allocator.reserve(stream.block_table, len(tokens) + length - 1):
                rows[request] = stream.block_table, tokens, request.sampler
                budget -= len(tokens)
        while rows and self._step.is_rewindable:
            chosen = self._step.run([*rows.values()]).tokens()
            for (request, (block_table, _, sampler)), token in zip([*rows.items()], chosen, strict=True):
                stream = self._streams[request]
                stream.known = min(block_table.position, len(request.tokens))
                del rows[request]
                if stream.known == len(request.tokens) and 0 <= token < self._vocab:
                    stream.draft.append(token)
                    if len(stream.draft) < lengths[request]:
                        rows[request] = block_table, [token], sampler.after(token)
