"""What the routes that generate have in common: submitting a request's prompts, and following them together."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

from dimc.runtime.generation.results import Generation, NewToken
from dimc.serve.handling import Exchange, Rejection
from dimc.serve.json_fields import shown
from dimc.serve.metrics import Metrics
from dimc.serve.served import ServedFunction

# The fields that are options of `Scheduler.submit` under their own names.
SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)
_MOST_STOPS = 16
_LONGEST_STOP = 256


def stop_strings(given: object) -> list[str]:
    stops: list[Any] = given if isinstance(given, list) else [] if given is None else [given]
    if len(stops) > _MOST_STOPS or not all(isinstance(each, str) and len(each) <= _LONGEST_STOP for each in stops):
        limits = f"at most {_MOST_STOPS} texts of at most {_LONGEST_STOP} characters"
        raise Rejection(400, f"stop is a text, or {limits}, not {shown(given)}", "stop")
    return stops


class Generations:
    """The generations of one request. They count as a call of the `function`, if there is one."""

    def __init__(
        self, function: ServedFunction | None, generations: Sequence[Generation], exchange: Exchange, metrics: Metrics
    ) -> None:
        self.all = generations
        self._counting = function.counting if function else nullcontext
        self._exchange = exchange
        self._metrics = metrics

    @classmethod
    def submitted(
        cls,
        function: ServedFunction,
        submissions: Sequence[tuple[Sequence[int], Mapping[str, Any]]],
        exchange: Exchange,
        metrics: Metrics,
    ) -> Self:
        """Hand each prompt with its options to the function's scheduler."""
        assert function.scheduler
        generations = function.scheduler._submit_all(submissions)
        metrics.tokens.labels(exchange.model).inc(sum(len(prompt) for prompt, _ in submissions))
        return cls(function, generations, exchange, metrics)

    def cancel(self) -> None:
        for generation in self.all:
            generation.cancel()

    async def finish(self) -> None:
        async for _ in self.updates():
            pass

    async def updates(self) -> AsyncGenerator[tuple[int, NewToken], None]:
        """Yield the new tokens of all generations as they come, each with its generation's index."""
        queue: asyncio.Queue[tuple[int, NewToken] | Exception] = asyncio.Queue()
        followers = [asyncio.create_task(_follow(index, each, queue)) for index, each in enumerate(self.all)]
        generated = self._metrics.output_tokens.labels(self._exchange.model)
        unfinished = len(followers)
        is_first = True
        try:
            with self._counting():
                while unfinished:
                    if isinstance(update := await queue.get(), Exception):
                        raise update
                    if is_first:
                        seconds = time.perf_counter() - self._exchange.start
                        self._metrics.first_token_seconds.labels(self._exchange.model).observe(seconds)
                        is_first = False
                    generated.inc()
                    unfinished -= update[1].finish_reason is not None
                    yield update
        finally:
            self.cancel()
            for follower in followers:
                follower.cancel()


async def _follow(index: int, generation: Generation, queue: asyncio.Queue[tuple[int, NewToken] | Exception]) -> None:
    try:
        async for piece in generation:
            queue.put_nowait((index, piece))
    except Exception as error:
        queue.put_nowait(error)
