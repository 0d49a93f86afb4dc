"""A request's options of sampling, and the tables that state them for `dimc.format.sampling`."""

from __future__ import annotations

import copy
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.sampling import EDITS, OPTIONS, TABLES

_COLDEST = 1e-30  # The lowest temperature. float32 still holds its inverse.
_SEEDS = 2**31
_SEED_STEP = 0x3C6EF372 | 1
_FEWEST_EDITS = 64
_OPTIONS, _EDIT = (
    struct.Struct("<" + "".join(each[name].char for name in each.names or ())) for each in (OPTIONS, EDITS)
)


class OptionError(DimcError):
    """A bad option. It has the option's name, which a server reports."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option

    def __reduce__(self) -> tuple[object, ...]:
        return OptionError, (self.option, self.message)


def require_within(option: str, value: object, least: float, most: float = math.inf, kind: type = Real) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not is_number or not least <= value <= min(most, 1e38):  # type: ignore[operator]
        what = "an integer" if kind is Integral else "a number"
        upper = "on" if most == math.inf else f"to {most}"
        raise OptionError(option, f"{option} is {what} from {least} {upper}, not {value!r:.60}")


@dataclass(frozen=True)
class Sampling:
    """A request's options of sampling, which `Scheduler.submit` describes."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    min_p: float = 0

    def __post_init__(self) -> None:
        require_within("temperature", self.temperature, 0)
        require_within("top_p", self.top_p, 0, 1)
        require_within("min_p", self.min_p, 0, 1)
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
    """How a request's next token is chosen. That depends on its options and its tokens so far, and on nothing else."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self.count = 0
        self.edits = bytearray()
        self.min_p = sampling.min_p if sampling.temperature else 0
        self._sampling = sampling
        self.has_penalty = bool(
            sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        )
        self._places: dict[int, int] = {}
        self._counts: Counter[int] = Counter()
        seed = None if sampling.seed is None else int(sampling.seed) % 2**64
        low, self._high_seed = (np.random.SeedSequence(seed).generate_state(2) % _SEEDS).tolist()
        inverse_temperature = 1 / min(max(sampling.temperature, _COLDEST), 1 / _COLDEST) if sampling.temperature else 0
        self._options = inverse_temperature, sampling.top_p, min(sampling.top_k or _SEEDS, _SEEDS - 1), low
        for token in sampling.logit_bias:
            self._edit(token, 1)
        for token in {*prompt} if sampling.repetition_penalty != 1 else ():
            self._edit(token, sampling.repetition_penalty)

    def note(self, token: int) -> None:
        """Count a token for the penalties.

        The repetition penalty counts the prompt too, as in transformers. The other two are OpenAI's.
        """
        self.count += 1
        if self.has_penalty:
            self._counts[token] += 1
            self._edit(token, self._sampling.repetition_penalty)

    def after(self, token: int) -> Sampler:
        """Return a copy of this sampler as it would be if this token were chosen."""
        later = copy.copy(self)
        if self.has_penalty:
            later.edits = self.edits.copy()
            later._places = self._places.copy()
            later._counts = self._counts.copy()
        later.note(token)
        return later

    def options(self, ahead: int, first_edit: int, end_edit: int) -> bytes:
        """Return the line of options for the token that is `ahead` further on than the next."""
        seed = (self._high_seed + (self.count + ahead) * _SEED_STEP) % _SEEDS
        return _OPTIONS.pack(*self._options, seed, first_edit, end_edit)

    def _edit(self, token: int, penalty: float) -> None:
        sampling = self._sampling
        offset = sampling.logit_bias.get(token, 0)
        if count := self._counts.get(token):
            offset -= count * sampling.frequency_penalty + sampling.presence_penalty
        place = self._places.setdefault(token, len(self.edits))
        self.edits[place : place + _EDIT.size] = _EDIT.pack(token, penalty, offset)


def sampling_tables(samplers: Sequence[Sampler], ahead: int = 0) -> list[Array]:
    """Build a step's tables of sampling options and of edits to the logits, which are biases and penalties.

    Without penalties, they may be those of a step that is `ahead` tokens further on.
    The edits are padded to few sizes, since each size may need a graph of its own.
    """
    options = bytearray()
    edits = bytearray()
    end = 0
    for sampler in samplers:
        first = end
        if sampler.edits:
            edits += sampler.edits
            end = len(edits) // _EDIT.size
        options += sampler.options(ahead, first, end)
    padded = edits.ljust(max(1 << end.bit_length(), _FEWEST_EDITS) * _EDIT.size, b"\0")
    tables = zip((options, padded), TABLES.values(), strict=True)
    return [np.frombuffer(lines, np.int32).reshape(-1, fields) for lines, fields in tables]
