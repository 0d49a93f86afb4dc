"""Merges concurrent calls of a function."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakSet

import numpy as np

from dimc.errors import DimcError, QueueFullError
from dimc.runtime.batching.merging import Request, merged, taken_apart
from dimc.runtime.calls.inputs import prepare_arguments
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.validation import check_values
from dimc.runtime.function import Function
from dimc.support.cancellation import Cancellation, CancelledError, outcome_of, raise_if_cancelled
from dimc.support.forks import OwningProcess
from dimc.support.workers import WorkerThread, halves

MAX_TOKENS = 4096
MAX_DELAY = 0.002
MAX_QUEUE = 1024
# Inputs and outputs are padded, so many short rows beside a long one would take much memory.
_MOST_PADDING = 16


@dataclass(frozen=True)
class _Waiting:
    request: Request
    future: Future[Result]
    deadline: float


@dataclass(frozen=True)
class _Running:
    batch: Sequence[_Waiting]
    start: float
    cancellation: Cancellation


class Batcher:
    """Merges concurrent calls of one function into batches.

    It takes the same inputs as the function, from any number of threads or tasks.

    A call starts once the waiting requests have `max_tokens` tokens, or the oldest has waited `max_delay` seconds.
    A function that does not keep its rows apart gets its requests one by one, in order.

    A caller that is cancelled gives up its request. A running call stops once half of its requests are given up, and is
    made again for the others.
    """

    def __init__(
        self,
        function: Function,
        *,
        max_tokens: int = MAX_TOKENS,
        max_delay: float = MAX_DELAY,
        max_queue: int = MAX_QUEUE,
    ) -> None:
        if not isinstance(function, Function):
            raise DimcError(f"a Batcher takes one function of a model, such as model.encode, not {function!r}")
        for name, limit, least in [
            ("max_tokens", max_tokens, 1),
            ("max_delay", max_delay, 0),
            ("max_queue", max_queue, 1),
        ]:
            if not isinstance(limit, int | float) or not least <= limit < math.inf:
                raise DimcError(f"{name} must be a number from {least} on, not {limit!r}")
        self._signature = function._signature
        self._function = function
        self._max_tokens = max_tokens
        self._max_delay = max_delay
        self._max_queue = max_queue
        rows = None if self._signature.rows is None else self._signature.dims[self._signature.rows]
        self._max_rows = math.inf if rows is None or rows.max is None else rows.max
        self._queue: deque[_Waiting] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._process = OwningProcess()
        self._calls = 0
        self._begun_calls = 0
        self._stopped_calls = 0
        self._waiting_tokens = 0
        self._abandoned: WeakSet[Future[Result]] = WeakSet()
        self._running: _Running | None = None
        self._worker = WorkerThread("dimc-batcher", self._work, self.close)

    @property
    def merges(self) -> bool:
        """Whether the compiler found that the function keeps its rows apart."""
        return self._signature.rows is not None

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def calls(self) -> int:
        """How often the function has been called. A call that was stopped and then made again counts once."""
        return self._calls

    def submit(self, /, **inputs: Any) -> Future[Result]:
        """Queue a request, and return the future of its result.

        The inputs are copied. If they are bad, the future holds the error.
        """
        self._process.require("a Batcher", "load the model and make a new one")
        future: Future[Result] = Future()
        try:
            arguments = [*map(np.array, prepare_arguments(self._signature, inputs))]
            check_values(self._signature, arguments)  # In a wider batch, too great a length would pass.
        except DimcError as error:
            future.set_exception(error)
            return future
        request = Request(self._signature, arguments)
        with self._changed:
            if self._is_closed:
                raise DimcError("the batcher is closed")
            if len(self._queue) >= self._max_queue:
                raise QueueFullError(f"{len(self._queue)} requests are waiting already; try again later")
            self._queue.append(_Waiting(request, future, time.monotonic() + self._max_delay * self.merges))
            self._waiting_tokens += request.tokens
            if len(self._queue) == 1 or self._is_ready():
                self._changed.notify()
        return future

    def __call__(self, /, **inputs: Any) -> Result:
        raise_if_cancelled()
        with self._awaiting(self.submit(**inputs)) as future:
            return outcome_of(future)

    async def call_async(self, /, **inputs: Any) -> Result:
        """Submit a request, and await its result."""
        import asyncio  # It takes long to import, and whoever awaits this has done so.

        with self._awaiting(self.submit(**inputs)) as future:
            return await asyncio.wrap_future(future)

    @contextmanager
    def _awaiting(self, future: Future[Result]) -> Iterator[Future[Result]]:
        try:
            yield future
        except BaseException:
            self._abandon(future)
            raise

    def _abandon(self, future: Future[Result]) -> None:
        with self._changed:
            if future.cancel():
                self._remove([each for each in self._queue if each.future is future])
                return
            self._abandoned.add(future)
            if running := self._running:
                gone = sum(each.future in self._abandoned for each in running.batch)
                if 2 * gone >= len(running.batch):
                    running.cancellation.cancel()

    @property
    def _busy_seconds(self) -> float:
        """How long the present call has run."""
        running = self._running
        return time.monotonic() - running.start if running else 0

    def close(self) -> None:
        """Take no more requests, and finish those that wait."""
        if self._process.is_current:
            with self._changed:
                self._is_closed = True
                self._changed.notify()
            self._worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _work(self) -> None:
        while (batch := self._next_batch()) is not None:
            self._answer([each for each in batch if each.future.set_running_or_notify_cancel()])

    def _next_batch(self) -> list[_Waiting] | None:
        """Wait for the next batch, or return None once all is done.

        It is empty if its requests were given up while they waited for others.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            if not self._queue:
                return None
            self._changed.wait_for(self._is_ready, self._queue[0].deadline - time.monotonic())
            self._remove(batch := self._fitting())
            return batch

    def _remove(self, requests: Sequence[_Waiting]) -> None:
        taken = {*map(id, requests)}
        self._queue = deque(each for each in self._queue if id(each) not in taken)
        self._waiting_tokens -= sum(each.request.tokens for each in requests)

    def _is_ready(self) -> bool:
        is_full = len(self._queue) >= self._max_queue
        return self._is_closed or is_full or self._waiting_tokens >= self._max_tokens

    def _fitting(self) -> list[_Waiting]:
        """Choose the next batch: the oldest request, and those of its kind that fit beside it."""
        batch: list[_Waiting] = []
        rows = 0
        tokens = 0
        extent = 0.0
        for each in self._queue:
            request = each.request
            grown = (
                rows + request.rows,
                tokens + request.tokens,
                max(extent, request.padded_tokens / max(request.rows, 1)),
            )
            fits = grown[0] <= self._max_rows and max(grown[1], grown[0] * grown[2] / _MOST_PADDING) <= self._max_tokens
            if not batch or (fits and request.kind == batch[0].request.kind):
                batch.append(each)
                rows, tokens, extent = grown
        return batch

    def _answer(self, batch: Sequence[_Waiting]) -> None:
        """Run a batch and settle its futures. A call that fails is retried in halves."""
        with self._changed:
            gone = [each for each in batch if each.future in self._abandoned]
            batch = [each for each in batch if each.future not in self._abandoned]
            self._running = _Running(batch, time.monotonic(), cancellation := Cancellation())
        for each in gone:
            each.future.set_exception(CancelledError("the request was given up"))
        try:
            with cancellation:
                results = self._run([each.request for each in batch]) if batch else []
        except Exception as error:
            if cancellation.cancelled:
                self._answer(batch)
            elif len(batch) == 1:
                batch[0].future.set_exception(error)
            else:
                for half in halves(batch):
                    self._answer(half)
            return
        finally:
            self._running = None
        for each, result in zip(batch, results, strict=True):
            each.future.set_result(result)

    def _run(self, requests: Sequence[Request]) -> list[Result]:
        self._begun_calls += 1
        self._calls = self._begun_calls - self._stopped_calls
        try:
            if len(requests) == 1:
                return [self._function._run(requests[0].arguments)]
            return [*taken_apart(self._signature, self._function._run(merged(self._signature, requests)), requests)]
        except CancelledError:
            self._stopped_calls += 1
            raise
