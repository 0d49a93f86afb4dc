"""Continuous batching of a user's own step function, against NumPy on each request alone."""

import asyncio
import functools
import gc
import itertools
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import streaming
from tests.support.streaming import POISON, chunk, greedy_after, vocab
from tests.support.suite import batch, ints, load

PROMPTS = [np.random.default_rng(size).integers(0, POISON, size).tolist() for size in (1, 40, 7, 19, 3, 25)]


@functools.cache
def step_on(backend):
    if backend == "numpy":
        return dimc.interpret(streaming.step)
    return load(dimc.compile(streaming.step, target=backend)).step


@pytest.fixture
def step():
    return step_on("cpu")


def letters(tokens):
    return "".join(chr(ord("a") + each) for each in tokens)


def submit_together(scheduler, submissions):
    return [each.wait() for each in scheduler._submit_all(submissions)]


def recording_steps(scheduler, steps):
    """Notes how many tokens each row of each step has."""
    pools = scheduler._step.pools
    call = pools.call_at
    return mock.patch.object(
        pools, "call_at", lambda places, given, tables: steps.append(given[1].tolist()) or call(places, given, tables)
    )


def test_requests_share_their_steps_and_their_cache(backend):
    """The budget holds few of them at once, so they wait and are preempted."""
    scheduler = dimc.Scheduler(step_on(backend), cache_tokens=112, chunk_tokens=8)
    generations = submit_together(scheduler, [(each, {"max_new_tokens": 36}) for each in PROMPTS])
    assert [each.tokens for each in generations] == [greedy_after(each, 36) for each in PROMPTS]
    assert {each.finish_reason for each in generations} == {"length"}
    assert scheduler.preemptions > 0
    assert scheduler.steps < 36 * len(PROMPTS) * 0.7
    assert (scheduler.cached_tokens, scheduler.running, scheduler.waiting) == (0, 0, 0)


def test_each_request_samples_as_it_does_alone(step):
    options = itertools.cycle([{"top_k": 3}, {"top_p": 0.8}, {"repetition_penalty": 1.3}, {"temperature": 5, "end": 4}])
    submissions = [
        (prompt, {"temperature": 2, "seed": seed, "max_new_tokens": 20 + seed} | next(options))
        for seed, prompt in enumerate(PROMPTS * 3)
    ]
    alone = [dimc.Scheduler(step).submit(prompt, **own).wait().tokens for prompt, own in submissions]
    crowded = dimc.Scheduler(step, cache_tokens=200, chunk_tokens=5, max_rows=7)
    assert [each.tokens for each in submit_together(crowded, submissions)] == alone
    assert len({tuple(each[:8]) for each in alone}) == len(alone)


def test_a_short_prompt_goes_between_the_chunks_of_a_long_one(step):
    scheduler = dimc.Scheduler(step, chunk_tokens=8)
    with recording_steps(scheduler, steps := []):
        submit_together(scheduler, [([1] * 46, {"max_new_tokens": 2}), ([2] * 5, {"max_new_tokens": 3})])
    assert steps == [[8], [5], [1, 8], [1, 30], [1]]


def test_how_a_request_ends(step):
    scheduler = dimc.Scheduler(step, decode=letters)
    tokens = greedy_after(PROMPTS[2], 30)
    text = letters(tokens)
    ended = scheduler.submit(PROMPTS[2], end=[tokens[5], 21]).wait()
    count = min(at for at, token in enumerate(tokens) if token in (tokens[5], 21))
    assert (ended.tokens, ended.text, ended.finish_reason) == (tokens[: count + 1], text[:count], "stop")
    stopped = scheduler.submit(PROMPTS[2], stop=["zz", text[8:11]]).wait()
    start = text.index(text[8:11])
    assert (stopped.tokens, stopped.text, stopped.finish_reason) == (tokens[: start + 3], text[:start], "stop")
    full = scheduler.submit([1] * 198, max_new_tokens=None).wait()
    assert (len(full.tokens), full.finish_reason) == (3, "length")
    assert len(dimc.Scheduler(step, cache_tokens=32).submit([1] * 30).wait().tokens) == 3


def test_pieces_come_to_threads_and_to_tasks(step):
    scheduler = dimc.Scheduler(step, decode=letters)
    expected = greedy_after(PROMPTS[3], 12)
    assert [(each.token, each.text) for each in scheduler.submit(PROMPTS[3], max_new_tokens=12)] == [
        *zip(expected, letters(expected), strict=True)
    ]

    async def streamed(prompt):
        return [each.token async for each in scheduler.submit(prompt, max_new_tokens=12)]

    async def all_streamed():
        return await asyncio.gather(*map(streamed, PROMPTS))

    assert asyncio.run(all_streamed()) == [greedy_after(each, 12) for each in PROMPTS]


def test_a_bad_request_fails_alone(step):
    def decode(tokens):
        if tokens[:2] == [20, 20]:
            raise KeyError("no such word")
        return letters(tokens)

    scheduler = dimc.Scheduler(step, decode=decode)
    *good, poisoned = scheduler._submit_all([(each, {"max_new_tokens": 9}) for each in (*PROMPTS, [3, POISON])])
    with pytest.raises(dimc.DimcError, match="a bad token"):
        poisoned.wait()
    with pytest.raises(KeyError):
        list(scheduler.submit([20, 20]))
    assert [each.wait().tokens for each in good] == [greedy_after(each, 9) for each in PROMPTS]
    assert scheduler.cached_tokens == 0


counter = rf.SlotCache([], "int32")


@dimc.export({"tokens": ints(batch, chunk)}, caches=counter)
def recurrent(tokens):
    """The sum of all tokens so far is the next."""
    counter.assign((counter.read() + rf.reduce_sum(tokens, axis=chunk)) % vocab.size)
    return rf.cast(rf.compare_bc(counter.read(), "==", rf.range_over_dim(vocab)), "float32")


@pytest.mark.fast
def test_a_recurrent_step_function_has_no_context():
    scheduler = dimc.Scheduler(dimc.interpret(recurrent), chunk_tokens=2)
    submissions = [([1] * 7, {"max_new_tokens": 4}), ([2], {"max_new_tokens": 5})]
    assert [each.tokens for each in submit_together(scheduler, submissions)] == [[7, 14, 5, 10], [2, 4, 8, 16, 9]]


@pytest.mark.fast
def test_giving_up():
    scheduler = dimc.Scheduler(dimc.interpret(recurrent), max_rows=1, max_queue=1)
    running = scheduler.submit([1], max_new_tokens=None)
    next(pieces := iter(running))
    waiting = scheduler.submit([1], max_new_tokens=None)
    with pytest.raises(dimc.QueueFullError):
        scheduler.submit([1])
    with pytest.raises(dimc.CancelledError, match="timeout"), dimc.Cancellation(0.05):
        waiting.wait()
    pieces.close()
    for each in (running, waiting):
        with pytest.raises(dimc.CancelledError, match="given up"):
            each.wait()
    assert waiting.tokens == []
    with scheduler:
        endless = scheduler.submit([1], max_new_tokens=None)
    assert (scheduler.running, scheduler.waiting, endless.finish_reason) == (0, 0, None)


@pytest.mark.fast
def test_a_request_that_was_given_up_leaves_the_queue_during_a_long_step():
    entered = threading.Event()
    release = threading.Event()
    scheduler = dimc.Scheduler(dimc.interpret(recurrent), max_rows=1, max_queue=1)
    real = scheduler._step.run
    scheduler._step.run = lambda rows: (entered.set(), release.wait(), real(rows))[-1]
    scheduler.submit([1], max_new_tokens=1)
    entered.wait()
    try:
        given_up = scheduler.submit([1])
        given_up.cancel()
        following = scheduler.submit([2], max_new_tokens=3)
    finally:
        release.set()
    assert following.wait().tokens == [2, 4, 8]
    with pytest.raises(dimc.CancelledError, match="given up"):
        given_up.wait()


@pytest.mark.fast
def test_an_idle_scheduler_has_no_thread():
    scheduler = dimc.Scheduler(dimc.interpret(recurrent))
    scheduler.submit([1], max_new_tokens=2).wait()
    for thread in [each for each in threading.enumerate() if each.name == "dimc-scheduler"]:
        thread.join()
    reference = weakref.ref(scheduler)
    del scheduler
    gc.collect()
    assert reference() is None


@pytest.mark.fast
@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "at least one token"),
        ([1] * 201, {}, "at most 200, and this one has 201"),
        ([23], {}, "no token from 0 to 22"),
        ([1.0], {}, "holds 1.0"),
        ("text", {}, "token ids"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens is an integer from 1 on"),
        ([1], {"temperature": float("nan")}, "temperature is a number"),
        ([1], {"top_p": 1.5}, "top_p is a number from 0 to 1"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"seed": 0.5}, "seed"),
        ([1], {"logit_bias": {23: 1}}, "logit_bias holds 23"),
        ([1], {"stop": "a"}, "need a tokenizer"),
        ([1], {"stop": [""]}, "none of them is empty"),
    ],
)
def test_bad_requests(prompt, options, message):
    with pytest.raises(dimc.DimcError, match=message):
        dimc.Scheduler(step_on("numpy")).submit(prompt, **options)


@pytest.mark.fast
def test_bad_step_functions():
    with pytest.raises(dimc.DimcError, match="one input is integers"):
        dimc.Scheduler(dimc.interpret(streaming.listen))
    by_token = dimc.export({"tokens": ints(batch, chunk)}, caches=counter)(lambda tokens: {"other": tokens})
    with pytest.raises(dimc.DimcError, match="no output 'logits'"):
        dimc.Scheduler(dimc.interpret(by_token)).submit([1]).wait()
