"""`dimc.Scheduler`: continuous batching."""

import atexit
import math
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Self

import numpy as np

from dimc.errors import DeviceError, DimcError, QueueFullError
from dimc.format.caches import PAGE_FRAMES
from dimc.format.dtypes import INTEGERS, Array
from dimc.format.manifest import Signature
from dimc.runtime.calls.result import Result
from dimc.runtime.generation.planning import Plan, Planner
from dimc.runtime.generation.requests import GenerationRequest
from dimc.runtime.generation.results import Generation, NewToken
from dimc.runtime.generation.sampling import OptionError, Sampling, require_within
from dimc.runtime.generation.streams import pools_of
from dimc.runtime.generation.text import Decode
from dimc.runtime.model import Function
from dimc.support.cancellation import CancelledError
from dimc.support.forks import OwningProcess
from dimc.support.host import own_cores

MAX_ROWS = 64
LARGE_CHUNK = 256
_CHUNK_PER_CORE = 8  # Such a step takes two or three times as long as one that only decodes.


def is_step_function(signature: Signature) -> bool:
    """Whether it has caches, and takes only ragged rows of tokens."""
    match signature.inputs:
        case [tokens] if signature.caches and tokens.dtype in INTEGERS:
            return [list(signature.dims[index].over) for index in tokens.dims] == [[], tokens.dims[:1]]
    return False


class Scheduler:
    """Generates tokens for any number of threads or tasks. Requests join and leave between the steps.

    `step` is a function with caches, which takes each row's next tokens and gives the `logits` after the last of them.
    `decode` turns a list of tokens into text. `cache_tokens` is as for `dimc.Streams`. At most `max_rows` requests run,
    and `max_queue` wait. A long prompt is read `chunk_tokens` at a time: by default 8 for each core, or on a GPU 256.
    """

    def __init__(
        self,
        step: Function,
        *,
        decode: Decode | None = None,
        cache_tokens: int | None = None,
        max_rows: int = MAX_ROWS,
        max_queue: int = 1024,
        chunk_tokens: int | None = None,
    ) -> None:
        self._pools = pools_of(step, cache_tokens)
        if not is_step_function(step._signature):
            raise DimcError(f"a step function's one input is integers over [batch, a ragged dim], unlike {step!r}")
        if chunk_tokens is None:
            is_on_gpu = getattr(step._dimc_state, "is_on_gpu", False)
            chunk_tokens = LARGE_CHUNK if is_on_gpu else min(_CHUNK_PER_CORE * len(own_cores()), LARGE_CHUNK)
        for name, number in {"max_rows": max_rows, "max_queue": max_queue, "chunk_tokens": chunk_tokens}.items():
            require_within(name, number, 1, kind=Integral)
        signature = step._signature
        (self._input,) = signature.inputs
        batch, chunk = (signature.dims[index] for index in self._input.dims)
        sparse = None if self._input.sparse_dim is None else signature.dims[self._input.sparse_dim].size
        self._vocab = sparse or 2**31
        self._step = step
        self._decode = decode
        self._max_queue = max_queue
        self._is_admitting = False
        self._planner = Planner(
            self._pools.table,
            self._pools.is_paged,
            min(max_rows, batch.max or max_rows),
            chunk_tokens,
            chunk.max or math.inf,
        )
        self._lock = threading.RLock()
        self._worker: threading.Thread | None = None
        self._process = OwningProcess()
        self._step_start: float | None = None

    @property
    def context(self) -> float:
        """The most tokens that a request's stream can hold: its caches' `max`, or else their budget."""
        limits = [each.max for each in self._step._signature.caches if each.max is not None]
        return min([*limits, self.cache_tokens]) if self._pools.is_paged else math.inf

    @property
    def _is_short_of_cache(self) -> bool:
        """Whether the budget is what limits the context."""
        return all(each.max is None or each.max > self.context for each in self._step._signature.caches)

    @property
    def waiting(self) -> int:
        """How many requests have not begun, or were preempted."""
        return len(self._planner.waiting)

    @property
    def running(self) -> int:
        """How many requests have a stream."""
        return len(self._planner.running)

    @property
    def steps(self) -> int:
        """How many steps have begun."""
        return self._planner.steps

    @property
    def cached_tokens(self) -> int:
        """The frames of all pages that are in use."""
        return self._pools.table.pages.in_use * PAGE_FRAMES

    @property
    def cache_tokens(self) -> int:
        """The budget, rounded up to whole pages."""
        return int(self._pools.table.most_pages) * PAGE_FRAMES

    @property
    def preemptions(self) -> int:
        """How often a request has given up its pages to an older one."""
        return self._planner.preemptions

    @property
    def _busy_seconds(self) -> float:
        start = self._step_start
        return 0 if start is None else time.monotonic() - start

    def submit(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int | None = 256,
        end: int | Iterable[int] = (),
        stop: str | Iterable[str] = (),
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        repetition_penalty: float = 1,
        frequency_penalty: float = 0,
        presence_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Generation:
        """Go on from `prompt`, up to an `end` token, a `stop` string, `max_new_tokens`, or the end of the context.

        At a `temperature` of 0, each token is the likeliest. Else it is drawn from the `top_k` likeliest, and of those
        from the fewest that make up `top_p`. With a `seed`, the result depends on no other request.
        """
        sampling = Sampling(
            temperature, top_k, top_p, seed, repetition_penalty, frequency_penalty, presence_penalty, logit_bias or {}
        )
        request = self._request(prompt, max_new_tokens, end, stop, sampling)
        self._enqueue(request)
        return request.generation

    def close(self) -> None:
        """Give up all requests, and wait for the present step to end."""
        if not self._process.is_current:
            return
        with self._lock:
            worker = self._worker
            for request in (*self._planner.waiting, *self._planner.running):
                request.generation.cancel()
        if worker:
            worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, prompt: Any, max_new_tokens: Any, end: Any, stop: Any, sampling: Sampling) -> GenerationRequest:
        tokens = self._tokens("prompt", prompt)
        if not 0 < len(tokens) <= self.context:
            limit = "" if self.context == math.inf else f" and at most {self.context}"
            limit += ", the budget of the cache" if limit and self._is_short_of_cache else ""
            raise OptionError("prompt", f"a prompt needs at least one token{limit}, and this one has {len(tokens)}")
        if max_new_tokens is not None:
            require_within("max_new_tokens", max_new_tokens, 1, kind=Integral)
        stops = [*stop] if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(each, str) and each for each in stops):
            raise OptionError("stop", "stop is a text or a list of texts, and none of them is empty")
        if stops and not self._decode:
            raise OptionError("stop", "stop strings need a tokenizer, which a Scheduler takes as decode=")
        self._tokens("logit_bias", sampling.logit_bias)
        ends = self._tokens("end", [end] if isinstance(end, Integral) else end, 2**31)
        most_new = min(max_new_tokens or math.inf, self.context - len(tokens) + 1)
        return GenerationRequest(tokens, most_new, frozenset(ends), stops, sampling, self._decode)

    def _tokens(self, option: str, given: Any, count: int | None = None) -> list[int]:
        if not isinstance(given, Iterable) or isinstance(given, str | bytes):
            raise OptionError(option, f"{option} takes the numbers of tokens, not a {type(given).__name__}")
        tokens = given.tolist() if isinstance(given, np.ndarray) and given.ndim else [*given]
        last = (count or self._vocab) - 1
        for token in tokens:
            if not isinstance(token, int | np.integer) or not 0 <= token <= last:
                raise OptionError(option, f"{option} holds {token!r:.60}, which is no token from 0 to {last}")
        return [*map(int, tokens)]

    def _submit_all(self, submissions: Iterable[tuple[Sequence[int], Mapping[str, Any]]]) -> list[Generation]:
        """Each prompt with its options, or none of them. No step comes between, so the ranks of a mesh plan alike.

        If the queue has room for the first, it takes them all. Else more than it holds could never be submitted.
        """
        self._process.require()
        generations = []
        with self._lock, ExitStack() as undo:
            try:
                for prompt, options in submissions:
                    generations.append(self.submit(prompt, **options))
                    undo.callback(generations[-1].cancel)
                    self._is_admitting = True
            finally:
                self._is_admitting = False
            undo.pop_all()
        return generations

    def _enqueue(self, request: GenerationRequest) -> None:
        self._process.require()
        with self._lock:
            if self.waiting >= self._max_queue and not self._is_admitting:
                self._drop_cancelled(self._planner.waiting)  # The next step may be far off.
                if self.waiting >= self._max_queue:
                    raise QueueFullError(f"{self.waiting} requests are waiting already; try again later")
            if not self._worker:
                worker = threading.Thread(target=self._work, name="dimc-scheduler", daemon=True)
                worker.start()
                self._worker = worker
                atexit.register(self.close)  # A thread that is inside a call would abort the process at its exit.
            self._planner.waiting.append(request)

    def _work(self) -> None:
        while plan := self._next_step():
            self._step_start = time.monotonic()
            self._run(plan)
            self._step_start = None

    def _next_step(self) -> Plan | None:
        """None once there are no requests. The thread then ends, so that nothing keeps an idle scheduler alive."""
        planner = self._planner
        with self._lock:
            self._drop_cancelled([*planner.waiting, *planner.running])
            while planner.waiting or planner.running:
                if plan := planner.next_step():
                    return plan
            self._worker = None
            atexit.unregister(self.close)
            return None

    def _drop_cancelled(self, requests: Iterable[GenerationRequest]) -> None:
        for request in [each for each in requests if each.generation._is_cancelled]:
            self._planner.remove(request)
            request.generation._fail(CancelledError("the request was given up"))

    def _run(self, plan: Plan) -> None:
        """A step that fails has changed no stream. It is tried again in halves, until the bad request stands alone."""
        try:
            logits = self._logits(plan)
        except Exception as error:
            rows = [*plan.items()]
            if len(rows) == 1 or isinstance(error, DeviceError):
                self._publish(dict.fromkeys(plan, error))
            else:
                self._run(dict(rows[: len(rows) // 2]))
                self._run(dict(rows[len(rows) // 2 :]))
            return
        outcomes: dict[GenerationRequest, NewToken | Exception] = {}
        for (request, count), own in zip(plan.items(), logits, strict=True):
            request.fed += count
            if not request.unfed:
                try:
                    outcomes[request] = request.advance(own)
                except Exception as error:
                    outcomes[request] = error
        self._publish(outcomes)

    def _logits(self, plan: Plan) -> Array:
        tokens = np.zeros((len(plan), max(plan.values())), self._input.dtype)
        for row, (request, count) in zip(tokens, plan.items(), strict=True):
            row[:count] = request.tokens[request.fed : request.fed + count]
        lengths = np.array([*plan.values()], np.int32)
        leases = [each.lease for each in plan if each.lease]
        return _logits_of(self._pools.call(leases, [tokens, lengths]))

    def _publish(self, outcomes: Mapping[GenerationRequest, NewToken | Exception]) -> None:
        """Last of all, since each wakes a caller. One that hears of its end finds its pages free."""
        with self._lock:
            for request, outcome in outcomes.items():
                if isinstance(outcome, Exception) or outcome.finish_reason:
                    self._planner.remove(request)
        for request, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                request.generation._fail(outcome)
            else:
                request.generation._add(outcome)


def _logits_of(result: Result) -> Array:
    """As [batch, vocab]."""
    name = "output" if "output" in result else "logits"
    logits = result[name]
    signature = result._signature
    (info,) = (each for each in signature.outputs if each.name == name)
    batch = signature.inputs[0].dims[0]
    if len(info.dims) != 2 or batch not in info.dims or signature.ragged_dims(info):
        raise DimcError(f"a step function's logits are over [batch, vocab], not {signature.describe(info)}")
    return logits if info.dims[0] == batch else logits.T
