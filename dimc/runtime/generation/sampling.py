"""Chooses one request's next token from its logits. It needs no sort, and nothing of any other request."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array

_BLOCK = 256
_COLDEST = 1e-30  # Whose inverse float32 holds.


class OptionError(DimcError):
    """With the option's name, which a server reports."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


def require_within(option: str, value: object, least: float, most: float = math.inf, kind: type = Real) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not is_number or not least <= value <= min(most, 1e38):  # type: ignore[operator]
        what = "a whole number" if kind is Integral else "a number"
        upper = "on" if most == math.inf else f"to {most}"
        raise OptionError(option, f"{option} is {what} from {least} {upper}, not {value!r:.60}")


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]

    def __post_init__(self) -> None:
        require_within("temperature", self.temperature, 0)
        require_within("top_p", self.top_p, 0, 1)
        require_within("repetition_penalty", self.repetition_penalty, 0.01, 100)
        require_within("frequency_penalty", self.frequency_penalty, -100, 100)
        require_within("presence_penalty", self.presence_penalty, -100, 100)
        if self.top_k is not None:
            require_within("top_k", self.top_k, 1, kind=Integral)
        if self.seed is not None:
            require_within("seed", self.seed, -(2**63), kind=Integral)
        for bias in self.logit_bias.values():
            require_within("logit_bias", bias, -100, 100)


class Sampler:
    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        seed = None if sampling.seed is None else int(sampling.seed) % 2**64
        self._random = np.random.default_rng(seed).random
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()

    def choose(self, logits: Array) -> int:
        logits = self._penalized(np.asarray(logits, np.float32))
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise DimcError(f"the model's best logit is {logits[token]}, so no token can be chosen")
        if self._sampling.temperature:
            token = self._sample(logits, logits[token])
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _penalized(self, logits: Array) -> Array:
        """The repetition penalty counts the prompt too, as in transformers. The other two are OpenAI's."""
        sampling = self._sampling
        counts_tokens = sampling.frequency_penalty or sampling.presence_penalty
        if sampling.repetition_penalty == 1 and not counts_tokens and not sampling.logit_bias:
            return logits
        logits = logits.copy()
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if counts_tokens:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[[*self._counts]] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        logits[[*sampling.logit_bias]] += np.fromiter(sampling.logit_bias.values(), np.float32)
        return logits

    def _sample(self, logits: Array, largest: np.float32) -> int:
        """Rejection sampling. A token outside the nucleus rules out all that are no likelier, so few draws do."""
        sampling = self._sampling
        tokens = _best(logits, sampling.top_k) if sampling.top_k and sampling.top_k < len(logits) else None
        scores = logits if tokens is None else logits[tokens]
        weights = scores - largest
        with np.errstate(over="ignore"):
            weights *= np.float32(1 / max(sampling.temperature, _COLDEST))
        np.exp(weights, out=weights)
        nucleus = sampling.top_p * weights.sum()
        while True:
            place = self._draw(weights)
            token = place if tokens is None else int(tokens[place])
            if sampling.top_p == 1:
                return token
            ahead = _ahead_of(place, scores)
            weights = weights[ahead]
            if weights.sum() <= nucleus:
                return token
            scores = scores[ahead]
            tokens = ahead if tokens is None else tokens[ahead]

    def _draw(self, weights: Array) -> int:
        """A block, and then a token within it: a running sum over all would take several times as long."""
        start = self._place(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))) * _BLOCK
        return start + self._place(weights[start : start + _BLOCK])

    def _place(self, weights: Array) -> int:
        ends = np.cumsum(weights, dtype=np.float64)
        return int(ends.searchsorted(self._random() * ends[-1], "right"))


def _ahead_of(place: int, scores: Array) -> Array:
    """Of equals, the first counts as the likelier."""
    is_ahead = scores > scores[place]
    is_ahead[:place] = scores[:place] >= scores[place]
    return np.flatnonzero(is_ahead)


def _best(logits: Array, count: int) -> Array:
    """Their places, in order."""
    least = np.partition(logits, -count)[-count]
    is_kept = logits > least
    is_kept[np.flatnonzero(logits == least)[: count - np.count_nonzero(is_kept)]] = True
    return np.flatnonzero(is_kept)
