"""Shared pages and guessed tokens save work, and change no result."""

import functools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.format.sampling import TOKENS
from tests.runtime.generation.test_scheduler import recording_steps, recurrent, step_on, submit_together
from tests.support.matrix import exhaustive
from tests.support.streaming import POISON, chunk, greedy_after, vocab
from tests.support.suite import batch, ints, load
from tests.support.tiny_checkpoints import random_llama
from tools import cudasim

PLAIN = {"cache_prefixes": False, "speculate": False}
STORY = np.random.default_rng(0).integers(0, POISON, 70).tolist()


@functools.cache
def llama(layers=2, window=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        return load(dimc.compile(random_llama(Path(folder), layers, window), **options)).step


def test_a_prompt_skips_the_full_pages_that_it_shares(backend):
    scheduler = dimc.Scheduler(step_on(backend), speculate=False)
    prompts = [STORY, STORY[:50] + [1] * 9, STORY[:64], [1, *STORY[1:]]]
    with recording_steps(scheduler, steps := []):
        generations = [scheduler.submit(each, max_new_tokens=3).wait() for each in prompts]
    assert [each.tokens for each in generations] == [greedy_after(each, 3) for each in prompts]
    assert [each.cached_tokens for each in generations] == [0, 48, 48, 0]
    assert sum(map(sum, steps)) == sum(map(len, prompts)) - 96 + 2 * len(prompts)
    assert scheduler.cached_tokens == 0


@pytest.mark.fast
def test_a_chat_goes_on_from_its_own_answer():
    scheduler = dimc.Scheduler(step_on("numpy"))
    answer = scheduler.submit(STORY[:10], max_new_tokens=40).wait().tokens
    assert scheduler.submit([*STORY[:10], *answer, 3], max_new_tokens=1).wait().cached_tokens == 48


@pytest.mark.fast
def test_a_salt_keeps_pages_apart():
    scheduler = dimc.Scheduler(step_on("numpy"))
    salts = ["a", "b", "", "a", ""]
    cached = [scheduler.submit(STORY, max_new_tokens=1, cache_salt=each).wait().cached_tokens for each in salts]
    assert cached == [0, 0, 0, 64, 64]


@pytest.mark.fast
def test_the_least_recently_used_pages_go_first_and_the_last_of_those():
    scheduler = dimc.Scheduler(step_on("numpy"), cache_tokens=6 * 16)
    prompts = [[token] * 33 for token in (1, 2, 1, 3, 1, 2)]
    cached = [scheduler.submit(each, max_new_tokens=1).wait().cached_tokens for each in prompts]
    assert cached == [0, 0, 32, 0, 32, 16]


@pytest.mark.fast
def test_prompts_that_come_together_are_read_once():
    scheduler = dimc.Scheduler(step_on("numpy"), chunk_tokens=16)
    with recording_steps(scheduler, steps := []):
        generations = submit_together(scheduler, [(STORY * 2, {"max_new_tokens": 1})] * 4)
    assert [each.tokens for each in generations] == [greedy_after(STORY * 2, 1)] * 4
    assert sum(map(sum, steps)) < 2 * len(STORY * 2)


@pytest.mark.fast
def test_chunks_are_large_while_requests_come_one_at_a_time(monkeypatch):
    monkeypatch.setattr("dimc.runtime.generation.scheduler.own_cores", lambda: {0})
    scheduler = dimc.Scheduler(step_on("numpy"), **PLAIN)
    first_chunks = []
    for count in (1, 2, *[1] * 16):
        with recording_steps(scheduler, steps := []):
            submit_together(scheduler, [(STORY, {"max_new_tokens": 1})] * count)
        first_chunks.append(steps[0][0])
    assert first_chunks == [70, *[8] * 16, 70]


@pytest.mark.fast
def test_a_function_with_a_slot_takes_no_shortcut():
    scheduler = dimc.Scheduler(dimc.interpret(recurrent))
    generations = [scheduler.submit([0] * 40 + [1], max_new_tokens=30).wait() for _ in range(2)]
    assert [(each.tokens, each.cached_tokens) for each in generations] == [([2**n % 23 for n in range(30)], 0)] * 2
    with pytest.raises(dimc.DimcError, match="only paged caches"):
        dimc.Scheduler(step_on("numpy"), draft=dimc.interpret(recurrent))


heard = rf.PagedCache([], "int32")


@dimc.export({"tokens": ints(batch, chunk, sparse_dim=vocab)}, caches=heard)
def echo(tokens):
    """The next token is the one of 20 before, and at each 50th position one more."""
    frames, history = heard.extend(tokens, axis=chunk)
    length = history.get_size_tensor()
    token = rf.gather(frames, indices=rf.maximum(length - 20, 0), axis=history) + rf.cast(length % 50 == 0, "int32")
    return rf.cast(rf.compare_bc(token % vocab.size, "==", rf.range_over_dim(vocab)), "float32")


def echoed(prompt, count):
    tokens = [*prompt]
    for _ in range(count):
        tokens.append((tokens[-20] + (len(tokens) % 50 == 0)) % vocab.size)
    return tokens[len(prompt) :]


@pytest.mark.fast
def test_a_copy_with_edits_takes_few_steps():
    scheduler = dimc.Scheduler(dimc.interpret(echo))
    assert scheduler.submit(STORY[:20], max_new_tokens=200).wait().tokens == echoed(STORY[:20], 200)
    assert scheduler.steps < 70
    ended = scheduler.submit([*range(20)] * 2, end=9).wait()
    assert (ended.tokens, ended.finish_reason, scheduler.cached_tokens) == ([*range(10)], "stop", 0)


@pytest.mark.fast
def test_guessing_stops_where_it_does_not_pay():
    scheduler = dimc.Scheduler(dimc.interpret(echo))
    with recording_steps(scheduler, steps := []):
        scheduler.submit(STORY, max_new_tokens=200, temperature=100, seed=0).wait()
    assert sum(map(len, steps)) < 1.1 * 200


@pytest.mark.fast
def test_a_guess_that_the_model_refuses_fails_nothing():
    scheduler = dimc.Scheduler(step_on("numpy"), draft=dimc.interpret(echo))
    scheduler._planner._drafter.propose = lambda requests, _: {each: [POISON] for each in requests}
    assert scheduler.submit(STORY, max_new_tokens=5).wait().tokens == greedy_after(STORY, 5)


def mixed_requests(count):
    choices = random.Random(0)
    openings = [choices.choices(range(40), k=length) for length in (0, 16, 40, 70)]
    samplings = [{}, {"temperature": 1, "top_p": 0.8}, {"temperature": 0.5, "top_k": 4, "frequency_penalty": 0.3}]
    return [
        (
            openings[seed // 3 % 4] + choices.choices(range(40), k=choices.randint(1, 5)) * choices.randint(1, 6),
            {"max_new_tokens": choices.randint(1, 40), "seed": seed, "cache_salt": choices.choice(["", "", "a"])}
            | choices.choice([*samplings, {"repetition_penalty": 1.2, "end": 7}]),
        )
        for seed in range(count)
    ]


def check_mixed(step, count, **options):
    """Every seventh caller leaves, while others share its pages."""
    requests = mixed_requests(count)
    alone = dimc.Scheduler(step, cache_tokens=256, **PLAIN)
    expected = [alone.submit(prompt, **own).wait().tokens for prompt, own in requests]
    scheduler = dimc.Scheduler(step, cache_tokens=192, max_queue=count, max_rows=8, chunk_tokens=16, **options)
    generations = scheduler._submit_all(requests)
    for number, (generation, tokens) in enumerate(zip(generations, expected, strict=True)):
        if number % 7:
            assert generation.wait().tokens == tokens
        else:
            assert next(iter(generation)).token == tokens[0]
    scheduler.close()
    pages = scheduler._step.allocator.pages
    assert (scheduler.cached_tokens, pages.numbers.taken, scheduler._step.allocator.pairs.taken) == (
        0,
        len(pages._unused),
        0,
    )
    assert sum(each.cached_tokens for each in generations) > 0
    return scheduler


@pytest.mark.parametrize("count", [100, pytest.param(500, marks=pytest.mark.thorough), exhaustive(2000)])
def test_mixed_requests_each_equal_their_result_alone(count):
    assert check_mixed(llama(), count).preemptions >= count / 100


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {"window": 24, "precision": "bfloat16"},
        {"quantize": "int4"},
        {"mesh": "all:2", "layout": "heads:all,hidden:all"},
        {"mesh": "all:2", "layout": "batch:all"},
    ],
    ids=json.dumps,
)
def test_mixed_requests_in_other_builds(options):
    check_mixed(llama(**options), 100)


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["vulkan", "cuda", "xla"])
def test_mixed_requests_on_other_targets(request, target):
    if target != "xla":
        request.getfixturevalue(target)
    check_mixed(llama(1, target=target, precision="float16"), 9)


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["cpu", "xla"])
def test_each_rank_keeps_its_own_heads(target):
    step = llama(target=target, mesh="all:2", layout="heads:all,hidden:all")
    assert {tuple(each.frame) for each in step._signature.caches} == {(1, 16)}
    streams = [dimc.Streams(each) for each in (step, llama())]
    opened = [each.open() for each in streams]
    for _ in range(3):  # The pools grow meanwhile.
        ours, whole = (each([own], tokens=[STORY * 2])["logits"] for each, own in zip(streams, opened, strict=True))
        np.testing.assert_allclose(ours, whole, atol=1e-4)


@pytest.mark.thorough
def test_a_draft_model():
    """One that is the model itself is always right, and any other changes no result either."""
    scheduler = dimc.Scheduler(llama(), draft=llama())
    assert len(scheduler.submit(STORY, max_new_tokens=100, temperature=1, seed=0).wait().tokens) == 100
    assert scheduler.steps < 30
    for draft in (llama(), llama(window=24, precision="bfloat16")):
        assert check_mixed(llama(), 100, draft=draft)._planner._drafter._step.allocator.pages.in_use == 0


class OnlyOdd:
    def fill_masks(self, masks, draft):
        masks[:] = np.uint32(0xAAAAAAAA).view(np.int32)

    def forced(self):
        return []

    def accept(self, token):
        assert token % 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [{"target": "xla"}, {"mesh": "all:2", "layout": "batch:all"}, {"mesh": "all:2", "layout": "vocab:all"}],
    ids=str,
)
def test_a_constraint_holds_on_xla_and_on_a_mesh(options):
    def tokens(step):
        asked = {"max_new_tokens": 9, "temperature": 1, "seed": 0, "min_p": 0.01, "constraint": OnlyOdd()}
        return [
            each.tokens
            for each in submit_together(dimc.Scheduler(step), [([1, 2], asked), ([3], {"max_new_tokens": 9})])
        ]

    assert tokens(llama(**options)) == tokens(llama())


@pytest.mark.thorough
@pytest.mark.usefixtures("simulator")
def test_a_constrained_step_leaves_its_logits_on_the_device():
    scheduler = dimc.Scheduler(llama(2, target="cuda", precision="bfloat16", arch="sm_80"), **PLAIN)
    for _ in range(2):
        with cudasim.recording() as log:
            scheduler.submit([1, 2], max_new_tokens=4, constraint=OnlyOdd()).wait()
    assert len(log.graphs) == 8
    assert max(each["bytes"] for each in log.of("copy") if each["from"] == "device" != each["to"]) < 4 * 40  # A row's.


@pytest.mark.thorough
@pytest.mark.usefixtures("simulator")
def test_a_decoding_step_is_one_graph_that_fetches_its_tokens():
    def logs(layers, rows):
        scheduler = dimc.Scheduler(llama(layers, target="cuda", precision="bfloat16", arch="sm_80"), **PLAIN)
        call = scheduler._step.pools.call_at
        found = []

        def recorded(*arguments):
            with cudasim.recording() as log:
                result = call(*arguments)
                assert len(result[TOKENS]) == rows
            found.append(log)
            return result

        scheduler._step.pools.call_at = recorded
        submit_together(scheduler, [([1, 2], {"max_new_tokens": 3, "temperature": 1, "top_p": 0.9})] * rows)
        return found

    for rows in (1, 64):
        prompt, _, step = logs(3, rows)
        assert (len(step.graphs), step.waits, step.allocations) == (1, 1, [])
        assert sum(each["bytes"] for each in step.of("copy") if each["from"] == "device") <= 16 * rows
        assert len(step.launches) - len(logs(2, rows)[-1].launches) <= 8
        attention = [each for each in prompt.launches if "paged_attention" in each["kernel"]]
        assert len(attention) == 3 and all(each["tensor_flops"] for each in attention)
