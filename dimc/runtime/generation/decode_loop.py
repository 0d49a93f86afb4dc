"""Keeps a GPU busy while the same requests go on decoding.

While step n runs, the host hands out the tokens of step n - 1, and prepares all of step n + 1 but its tokens. So a
request that stops at an end token has a row in one step too many. That row writes into the request's own last page,
and its token is dropped.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dimc.format.caches import ADDED
from dimc.format.dtypes import Array
from dimc.format.sampling import TOKENS
from dimc.runtime.caches.pools import advance
from dimc.runtime.generation.planning import Plan, Planner
from dimc.runtime.generation.requests import GenerationRequest
from dimc.runtime.generation.sampling import sampling_tables
from dimc.runtime.generation.stepping import StepFunction
from dimc.support.overlap import overlapping

# The requests that a step has ended, each with its error if it has failed.
Ended = Mapping[GenerationRequest, Exception | None]


class DecodeLoop:
    """Repeats one plan, which has a token of each request. `publish` tells their callers of a step."""

    def __init__(
        self, step: StepFunction, planner: Planner, plan: Plan, publish: Callable[[Plan, Ended], None]
    ) -> None:
        self._step = step
        self._planner = planner
        self._plan = plan
        self._publish = publish
        self._block_tables = [each.block_table for each in plan]
        self._samplers = [each.sampler for each in plan]
        self._lengths = np.ones(len(plan), np.int32)
        self._unsettled: Array | None = None  # The tokens that no request has been given yet.
        self._following: tuple[Sequence[Array], Sequence[Array]] | None = None

    @staticmethod
    def suits(step: StepFunction, plan: Plan) -> bool:
        return step.is_rewindable and step.samples and all(each.is_decoding and each.is_predictable for each in plan)

    def run(self) -> bool:
        """Run steps until the plan has to change. Returns False if one fails, which then has changed no stream."""
        tokens = np.array([each.tokens[-1] for each in self._plan])
        self._prepare(ahead=0)
        while self._following:
            try:
                tokens, added = self._call(tokens, *self._following)
            except Exception:
                return False
            advance(self._block_tables, added)
            self._unsettled = tokens
            self._step.is_rewindable &= added.count(1) == len(added)
            if self._planner.is_anyone_due or not self._step.is_rewindable:
                break
            self._planner.steps += bool(self._following)
        self._settle(in_flight=0)
        return True

    def _call(self, tokens: Array, places: Sequence[Array], tables: Sequence[Array]) -> tuple[Array, list[int]]:
        """Run a step. Its result ends here, or the next call would have to move the logits out of its way."""
        arguments = [tokens.astype(self._step.token_dtype)[:, None], self._lengths]
        with overlapping(self._work_ahead):
            result = self._step.pools.call_at(places, arguments, tables)
        return result[TOKENS], result[ADDED].tolist()

    def _work_ahead(self) -> None:
        self._following = None
        self._settle(in_flight=1)
        if self._planner.repeats(self._plan):
            self._prepare(ahead=1)

    def _prepare(self, ahead: int) -> None:
        self._following = self._step.pools.places(self._block_tables, ahead), sampling_tables(self._samplers, ahead)

    def _settle(self, in_flight: int) -> None:
        """Give the requests the tokens of the last step that has ended."""
        if self._unsettled is None:
            return
        tokens = self._unsettled.tolist()
        self._unsettled = None
        ended: dict[GenerationRequest, Exception | None] = {}
        for request, token in zip(self._plan, tokens, strict=True):
            if request.is_running:
                request.computed += 1
                try:
                    if request.take(token):
                        ended[request] = None
                except Exception as error:
                    ended[request] = error
                self._planner.settle(request, request.computed - 1, in_flight)
        self._publish(self._plan, ended)
