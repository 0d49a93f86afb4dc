"""One request as the scheduler sees it: its tokens, how many of them its stream has, and when it ends."""

import hashlib
from array import array
from collections.abc import Collection, Sequence

from dimc.errors import DimcError
from dimc.format.caches import PAGE_SIZE
from dimc.format.dtypes import Array
from dimc.format.sampling import NO_TOKEN
from dimc.runtime.caches.pages import BlockTable
from dimc.runtime.generation.constraints import Constraint
from dimc.runtime.generation.logprobs import logprobs_of
from dimc.runtime.generation.results import Generation
from dimc.runtime.generation.sampling import Sampler, Sampling
from dimc.runtime.generation.text import Speller


class GenerationRequest:
    """A request in the scheduler.

    Its `block_table` counts only while it runs. `logprobs` and `prompt_logprobs` are each a number of alternatives.

    The first `source_length` of its tokens are an encoder's.
    """

    block_table: BlockTable
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __init__(
        self,
        prompt: list[int],
        most_new: float,
        end: Collection[int],
        sampling: Sampling,
        speller: Speller,
        salt: str,
        constraint: Constraint | None,
        source_length: int = 0,
    ) -> None:
        self.constraint = constraint
        self.generation = Generation(speller)
        self.tokens = [*prompt]
        self.sampler = Sampler(sampling, prompt[source_length:])
        self.source_length = source_length
        self.computed = 0
        self.last_step = 0
        self.is_running = False
        self.was_preempted = False
        self._most_tokens = len(prompt) + most_new
        self._end = end
        self._digests = [hashlib.sha256(b"salt" + salt.encode(errors="surrogatepass")).digest()]

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def feeds_one_token(self) -> bool:
        """Whether its next step takes one token, as every step but the first does if there is an encoder."""
        return self.uncomputed == 1 or bool(self.source_length and self.computed)

    @property
    def tokens_left(self) -> float:
        return self._most_tokens - len(self.tokens)

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs the logits within its prompt, which no cached page has."""
        return self.prompt_logprobs is not None and not self.sampler.count

    @property
    def has_limits(self) -> bool:
        return bool(self.constraint or self.sampler.min_p)

    @property
    def is_decoding(self) -> bool:
        """Whether its next step takes only the token that its last step has chosen."""
        return bool(self.sampler.count) and self.uncomputed == 1

    @property
    def is_predictable(self) -> bool:
        """Whether a step can be prepared before the last token is known, and gives it nothing but the next."""
        return not (self.has_limits or self.sampler.has_penalty or self.logprobs is not None)

    def score_prompt(self, first: int, logits: Array) -> None:
        """Record the prompt's log probabilities, given the logits after each token from `first` on.

        After a preemption, some of those come again.
        """
        known = self.generation.prompt_logprobs
        for place in range(len(known), min(first + len(logits), len(self.tokens) - 1)):
            known.append(logprobs_of(logits[place - first], self.tokens[place + 1], self.prompt_logprobs or 0))

    def digest(self, page: int) -> bytes:
        """Return the digest of its salt and its tokens up to the end of that page.

        It is a cryptographic hash, so that no request can get another's page by a collision.
        """
        while (count := len(self._digests) - 1) <= page:
            tokens = array("i", self.tokens[count * PAGE_SIZE : (count + 1) * PAGE_SIZE])
            self._digests.append(hashlib.sha256(b"page" + self._digests[-1] + tokens.tobytes()).digest())
        return self._digests[page + 1]

    def advance(self, chosen: Sequence[int], draft: Sequence[int], logits: Array | None) -> bool:
        """Take its next token, and one more for each right guess of the draft. Returns whether it has ended."""
        for number, token in enumerate(chosen):
            if self.take(token, None if logits is None else logits[number]):
                return True
            if number == len(draft) or token != draft[number]:
                break
            self.computed += 1
        return False

    def take(self, token: int, logits: Array | None = None) -> bool:
        """Take its next token, which was chosen from these logits. Returns whether it has ended."""
        if token == NO_TOKEN:
            raise DimcError("the model's best logit is not a finite number, so no token can be chosen")
        if self.constraint:
            self.constraint.accept(token)
        if self.logprobs is not None and logits is not None:
            self.generation.logprobs.append(logprobs_of(logits, token, self.logprobs))
        self.tokens.append(token)
        self.sampler.note(token)
        reason = "stop" if token in self._end else "length" if len(self.tokens) >= self._most_tokens else None
        return self.generation._add(token, reason)
