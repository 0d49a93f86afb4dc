"""Preparing a step while the last one runs changes no result."""

import itertools
import random
from unittest import mock

import pytest

import dimc
from dimc.runtime.generation.decode_loop import DecodeLoop
from tests.runtime.generation.test_scheduler import letters, step_on, submit_together
from tests.runtime.generation.test_shortcuts import PLAIN, STORY, llama
from tests.support.streaming import greedy_after
from tools import cudasim


def working_ahead(step, **options):
    """On the CPU, the work that a GPU would overlap comes right after each call."""
    scheduler = dimc.Scheduler(step, **options)
    scheduler._works_ahead = True
    return scheduler


@pytest.fixture
def steps_ahead():
    with mock.patch.object(DecodeLoop, "_prepare", autospec=True, side_effect=DecodeLoop._prepare) as prepare:
        yield lambda: sum(each.kwargs["ahead"] for each in prepare.call_args_list)


@pytest.mark.parametrize(
    "build", [{}, pytest.param({"window": 24, "precision": "bfloat16"}, marks=pytest.mark.thorough)], ids=str
)
@pytest.mark.parametrize("cache_tokens", [192, 1024])
def test_requests_that_end_leave_and_are_preempted_equal_their_result_alone(build, cache_tokens, steps_ahead):
    choices = random.Random(0)
    endings = [{}, {"end": 7}, {"stop": "c"}, {"logit_bias": {3: 2}}]
    requests = [
        (
            [each % 40 for each in STORY[: choices.randint(1, 40)]],
            {"max_new_tokens": choices.randint(1, 90), "temperature": 2, "seed": seed} | choices.choice(endings),
        )
        for seed in range(40)
    ]
    alone = dimc.Scheduler(llama(**build), decode=letters, **PLAIN)
    expected = [alone.submit(prompt, **own).wait().tokens for prompt, own in requests]
    scheduler = working_ahead(llama(**build), decode=letters, cache_tokens=cache_tokens, max_rows=4)
    for number, (generation, tokens) in enumerate(zip(scheduler._submit_all(requests), expected, strict=True)):
        if number % 7:
            assert generation.wait().tokens == tokens
        else:
            assert [each.token for each in itertools.islice(generation, 5)] == tokens[:5]
    scheduler.close()
    assert steps_ahead() > 20
    assert [store.in_use for store in scheduler._step.allocator.stores] == [0] * len(scheduler._step.allocator.stores)


def test_no_step_follows_the_last_token_and_its_pages_are_shared(steps_ahead):
    scheduler = working_ahead(step_on("cpu"), speculate=False)
    answer = scheduler.submit(STORY[:10], max_new_tokens=40).wait().tokens
    assert (answer, scheduler.steps, steps_ahead()) == (greedy_after(STORY[:10], 40), 40, 38)
    following = scheduler.submit([*STORY[:10], *answer, 3], max_new_tokens=2).wait()
    assert (following.tokens, following.cached_tokens) == (greedy_after([*STORY[:10], *answer, 3], 2), 48)


def test_a_request_that_makes_a_step_fail_fails_alone():
    scheduler = working_ahead(step_on("cpu"), speculate=False)
    call = scheduler._step.pools.call_at

    def refusing(places, *others):
        if 32 in places[0]:  # Only the longer stream gets to this position.
            raise dimc.DimcError("too far")
        return call(places, *others)

    scheduler._step.pools.call_at = refusing
    good, bad = scheduler._submit_all([([1], {"max_new_tokens": 30}), (STORY[:20], {})])
    with pytest.raises(dimc.DimcError, match="too far"):
        bad.wait()
    assert bad.tokens == greedy_after(STORY[:20], 13)
    assert (good.wait().tokens, scheduler.cached_tokens) == (greedy_after([1], 30), 0)


@pytest.mark.thorough
@pytest.mark.usefixtures("simulator")
def test_the_next_step_is_prepared_between_a_launch_and_its_wait():
    scheduler = dimc.Scheduler(llama(2, target="cuda", precision="bfloat16", arch="sm_80"), **PLAIN)
    repeats = scheduler._planner.repeats
    order = []
    queue = scheduler._step.pools._pools._runner._queue
    for name in ("_launch", "wait"):
        real = getattr(queue, name)
        setattr(queue, name, lambda *given, name=name, real=real: order.append(name) or real(*given))
    scheduler._planner.repeats = lambda plan: order.append("plan") or repeats(plan)
    try:
        with cudasim.recording() as log:
            submit_together(scheduler, [([1, 2], {"max_new_tokens": 5})] * 2)
    finally:
        del queue._launch, queue.wait
    assert order[-9:] == ["_launch", "plan", "wait"] * 3
    assert len(log.graphs) == 5
