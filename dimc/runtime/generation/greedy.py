"""Runs a language model's `generate`, which is a greedy search over its step function."""

import sys
from collections.abc import Mapping, Sequence

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import PAGE_SIZE
from dimc.format.dtypes import Array
from dimc.format.manifest import ParameterInfo, Signature
from dimc.runtime.caches.budgets import default_budget
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.packed import pad_rows
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.validation import check_values
from dimc.runtime.function import Function
from dimc.runtime.generation.scheduler import Scheduler, large_chunk
from dimc.support.cancellation import Turns


class GreedyRunner:
    """Runs the `greedy_signature` of a step function. Each row becomes a request to a private scheduler."""

    def __init__(self, step: Function) -> None:
        assert step._signature.greedy
        self._search = step._signature.greedy
        self._step = step
        self._runner = step._dimc_state
        self._scheduler: Scheduler | None = None
        self._lock = Turns()

    @property
    def parameters(self) -> Sequence[ParameterInfo]:
        return self._runner.parameters

    def read(self) -> dict[str, Array]:
        return self._runner.read()

    def write(self, values: Mapping[str, Array]) -> None:
        self._runner.write(values)

    def can_stop(self, signature: Signature) -> bool:
        return False  # Its loop is Python, and needs no flag.

    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result:
        check_values(signature, arguments)
        padded, limit, lengths = map(np.asarray, arguments)
        if not lengths.all():
            raise DimcError("a prompt needs at least one token")
        prompts = [row[:length].tolist() for row, length in zip(padded, lengths, strict=True)]
        rows = self._continuations(prompts, int(limit)) if prompts and limit > 0 else [[]] * len(prompts)
        counts = np.array([*map(len, rows)], np.int32)
        packed = np.array([[token for row in rows for token in row]], np.int32)
        return Result(signature, [pad_rows(packed, counts), counts])

    def _continuations(self, prompts: list[list[int]], limit: int) -> list[list[int]]:
        search = self._search
        options = {"max_new_tokens": limit, "end": search.end, "repetition_penalty": search.repetition_penalty}
        timesteps = [int(min(len(each) + limit, self._step._signature.longest_stream)) + PAGE_SIZE for each in prompts]
        with self._lock, self._scheduler_for(timesteps) as scheduler:
            return [each.wait().tokens for each in scheduler._submit_all((prompt, options) for prompt in prompts)]

    def _scheduler_for(self, timesteps: Sequence[int]) -> Scheduler:
        """Return a scheduler for rows of these lengths.

        Its cache holds the longest row, and all rows if that is within the default budget. A scheduler is kept while it
        is large enough, since new pools would need new graphs.
        """
        if not self._scheduler or self._scheduler.cache_tokens < sum(timesteps):
            wanted = 1 << sum(timesteps).bit_length()
            budget = max(min(wanted, default_budget(self._step._signature, self._runner, wanted)), *timesteps)
            if not self._scheduler or self._scheduler.cache_tokens < budget:
                self._scheduler = None  # Its memory goes first.
                self._scheduler = Scheduler(
                    self._step,
                    cache_tokens=budget,
                    max_rows=sys.maxsize,
                    chunk_tokens=large_chunk(self._step),
                    cache_prefixes=False,
                )
        return self._scheduler
