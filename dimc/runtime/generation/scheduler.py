"""`dimc.Scheduler`: continuous batching."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Self

from dimc.errors import DeviceError, DimcError, QueueFullError
from dimc.format.caches import PAGE_SIZE
from dimc.runtime.function import Function
from dimc.runtime.generation.constraints import Constraint
from dimc.runtime.generation.decode_loop import DecodeLoop, Ended
from dimc.runtime.generation.drafts import Drafter, Drafts, ModelDrafter, NGramDrafter
from dimc.runtime.generation.feeds import add_rows, limits_of
from dimc.runtime.generation.logprobs import MOST_ALTERNATIVES
from dimc.runtime.generation.planning import Plan, Planner, most_prompt_tokens
from dimc.runtime.generation.requests import GenerationRequest
from dimc.runtime.generation.results import Generation
from dimc.runtime.generation.sampling import OptionError, Sampling, require_within
from dimc.runtime.generation.stepping import Row, StepFunction
from dimc.runtime.generation.submissions import SubmissionChecker
from dimc.runtime.generation.text import Decode
from dimc.support.cancellation import CancelledError
from dimc.support.forks import OwningProcess
from dimc.support.host import own_cores
from dimc.support.workers import WorkerThread, halves

MAX_ROWS = 64
_LARGE_CHUNK = 256
_LARGE_CHUNK_ON_GPU = 2048
_CHUNK_PER_CORE = 8  # Such a step takes two or three times as long as one that only decodes.
# This many more rows double the time of a step, which reads all weights whatever its size.
_FREE_ROWS = 4
_FREE_ROWS_ON_GPU = 64
_MOST_PADDING = 4


def large_chunk(step: Function) -> int:
    """Return the chunk of a prefill that makes full use of the device."""
    return _LARGE_CHUNK_ON_GPU if _is_on_gpu(step) else _LARGE_CHUNK


def small_chunk(step: Function) -> int:
    """Return the chunk of a prefill that does not keep other requests waiting long."""
    return _LARGE_CHUNK_ON_GPU if _is_on_gpu(step) else min(_CHUNK_PER_CORE * len(own_cores()), _LARGE_CHUNK)


def _is_on_gpu(step: Function) -> bool:
    return getattr(getattr(step, "_dimc_state", None), "is_on_gpu", False)


class Scheduler:
    """Generates tokens for any number of threads or tasks. Requests join and leave between the steps.

    `step` is a function with caches, which takes each row's next tokens and gives the `logits` after the last of them.
    `decode` turns a list of tokens into text. `cache_tokens` is as for `dimc.Streams`. At most `max_rows` requests run,
    and `max_queue` wait. A long prompt is prefilled `chunk_tokens` at a time. With `cache_prefixes`, a prompt skips
    the pages that earlier requests have filled alike. With `speculate`, a step also verifies draft tokens: those of
    `draft`, a smaller model's step function, or else those that an n-gram lookup finds in the request's own tokens.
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
        cache_prefixes: bool = True,
        speculate: bool = True,
        draft: Function | None = None,
    ) -> None:
        lone_chunk = large_chunk(step) if chunk_tokens is None else chunk_tokens
        chunk_tokens = small_chunk(step) if chunk_tokens is None else chunk_tokens
        for name, number in {"max_rows": max_rows, "max_queue": max_queue, "chunk_tokens": chunk_tokens}.items():
            require_within(name, number, 1, kind=Integral)
        limits = cache_tokens, max_rows, max(most_prompt_tokens(chunk_tokens), lone_chunk)
        self._step = StepFunction(step, *limits)
        drafter: Drafter | None = NGramDrafter() if speculate else None
        if draft is not None:
            if not speculate or not self._step.is_rewindable:
                raise DimcError(
                    "a draft needs speculation, and a model with only paged caches and no mutable parameter"
                )
            drafter = ModelDrafter(StepFunction(draft, *limits), self._step.vocab, lone_chunk)
        free_rows = _FREE_ROWS_ON_GPU if _is_on_gpu(step) else _FREE_ROWS
        self._planner = Planner(self._step, max_rows, chunk_tokens, lone_chunk, cache_prefixes, drafter, free_rows)
        # A draft model needs the device for itself between two steps.
        self._works_ahead = getattr(step._dimc_state, "overlaps_work", False) and draft is None
        self._computes_padding = getattr(step._dimc_state, "computes_padding", False)
        self._checker = SubmissionChecker(self._step, decode)
        self._max_queue = max_queue
        self._is_admitting = False
        self._lock = threading.RLock()
        self._worker: WorkerThread | None = None
        self._masking = ThreadPoolExecutor(1, "dimc-masks")  # It works while a step runs.
        self._process = OwningProcess()
        self._step_start: float | None = None

    @property
    def context(self) -> float:
        """The most tokens that a request's stream can hold: its caches' `max`, or else their budget."""
        return self._checker.context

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
        """The timesteps of all pages that are in use."""
        return self._step.allocator.pages.in_use * PAGE_SIZE

    @property
    def cache_tokens(self) -> int:
        """The budget, rounded up to whole pages."""
        return self._step.budget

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
        min_p: float = 0,
        seed: int | None = None,
        repetition_penalty: float = 1,
        frequency_penalty: float = 0,
        presence_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        cache_salt: str = "",
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        decoder_prompt: Sequence[int] = (),
    ) -> Generation:
        """Continue `prompt`, up to an `end` token, a `stop` string, `max_new_tokens`, or the end of the context.

        At a `temperature` of 0, each token is the likeliest. Else it is drawn from the `top_k` likeliest, and of those
        from the fewest that make up `top_p` and are at least `min_p` times as likely as the best. With a `seed`, the
        result depends on no other request. A request shares pages only with those that have the same `cache_salt`.

        A `constraint` says which tokens may come. `logprobs` and `prompt_logprobs` ask for the log probabilities of
        the new tokens and of the prompt's, each with those of that many likeliest tokens.

        If the model has an encoder, that reads the `prompt`, and the decoder goes on from any `decoder_prompt`.
        """
        penalties = repetition_penalty, frequency_penalty, presence_penalty
        sampling = Sampling(temperature, top_k, top_p, seed, *penalties, logit_bias or {}, min_p)
        for name, count in {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs}.items():
            require_within(name, 0 if count is None else count, 0, MOST_ALTERNATIVES, Integral)
        if constraint is not None and not isinstance(constraint, Constraint):
            raise OptionError(
                "constraint", f"a constraint has fill_masks, forced and accept, unlike {constraint!r:.60}"
            )
        if prompt_logprobs is not None and self._step.decoder_start is not None:
            raise OptionError("prompt_logprobs", "a prompt that an encoder reads has no log probabilities")
        request = self._checker.request(
            prompt, decoder_prompt, max_new_tokens, end, stop, sampling, cache_salt, constraint
        )
        if request.sampler.min_p or constraint:
            self._step.require_logits()
        request.logprobs = logprobs
        request.prompt_logprobs = prompt_logprobs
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

    def _submit_all(self, submissions: Iterable[tuple[Sequence[int], Mapping[str, Any]]]) -> list[Generation]:
        """Submit every prompt with its options, or none. No step comes between, so the ranks of a mesh plan alike.

        If the queue takes the first, it takes them all. Else more than it holds could never be submitted.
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
                self._worker = WorkerThread("dimc-scheduler", self._work, self.close)
            self._planner.waiting.append(request)

    def _work(self) -> None:
        has_failed = False  # Only `_run` can find the request that a failure is due to.
        while plan := self._next_step():
            self._step_start = time.monotonic()
            drafts = self._planner.drafts(plan)
            if self._works_ahead and not drafts and not has_failed and DecodeLoop.suits(self._step, plan):
                has_failed = not DecodeLoop(self._step, self._planner, plan, self._publish).run()
            else:
                has_failed = False
                for part in _similar_rows(plan) if self._computes_padding else [plan]:
                    self._run(part, drafts)
            self._step_start = None

    def _next_step(self) -> Plan | None:
        """Plan the next step, or return None once there are no requests.

        The thread then ends, so that nothing keeps an idle scheduler alive.
        """
        planner = self._planner
        with self._lock:
            self._drop_cancelled([*planner.waiting, *planner.running])
            while planner.waiting or planner.running:
                if plan := planner.next_step():
                    return plan
            self._worker = None
            return None

    def _drop_cancelled(self, requests: Iterable[GenerationRequest]) -> None:
        for request in [each for each in requests if each.generation._is_cancelled]:
            self._planner.remove(request)
            request.generation._end(CancelledError("the request was given up"))

    def _run(self, plan: Plan, drafts: Drafts) -> None:
        """Run a step and publish its tokens. A step that fails has changed no stream, and is retried in halves."""
        rows: list[Row] = []
        feeds = [add_rows(rows, request, count, drafts.get(request, ())) for request, count in plan.items()]
        limited = [each for each in feeds if each.request.has_limits and each.chooses]
        limits = self._masking.submit(limits_of, limited, len(rows), self._step.logit_count) if limited else None
        try:
            output = self._step.run(rows)
        except Exception as error:
            wait([limits] if limits else [])
            items = [*plan.items()]
            if isinstance(error, DeviceError) or (len(items) == 1 and not drafts):
                self._publish(plan, dict.fromkeys(plan, error))
            else:
                for part in [items] if drafts else halves(items):
                    self._run(dict(part), {})
            return
        try:
            chosen = output.tokens(limits.result() if limits else None)
        except Exception as error:  # The streams have moved on, so there is no second try.
            self._publish(plan, dict.fromkeys(plan, error))
            return
        ended: dict[GenerationRequest, Exception | None] = {}
        for feed in feeds:
            earlier = feed.request.computed
            try:
                if feed.settle(output, chosen, self._step.is_rewindable):
                    ended[feed.request] = None
            except Exception as error:
                ended[feed.request] = error
            self._planner.settle(feed.request, earlier)
        self._publish(plan, ended)

    def _publish(self, plan: Plan, ended: Ended) -> None:
        """Tell the callers what a step has brought.

        That comes last of all, since it wakes them. One that hears of its end finds its pages free.
        """
        self._step_start = time.monotonic()  # A decode loop runs many steps for one plan.
        with self._lock:
            for request in ended:
                self._planner.remove(request)
        for request, error in ended.items():
            request.generation._end(error)
        for request in plan:
            request.generation._notify()


def _similar_rows(plan: Plan) -> list[Plan]:
    """Split a step into parts in which no row is padded to many times its tokens."""
    parts: list[Plan] = []
    for request in sorted(plan, key=plan.__getitem__, reverse=True):
        if not parts or max(parts[-1].values()) > _MOST_PADDING * plan[request]:
            parts.append({})
        parts[-1][request] = plan[request]
    return parts
