"""A windowed layer frees its pages, though another layer of the model keeps all of its own."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.runtime.caches import budgets
from tests.runtime.generation.test_shortcuts import PLAIN, check_mixed
from tests.support.gpus import require_device
from tests.support.suite import batch, ints, load, time
from tests.support.tiny_checkpoints import random_llama

vocab = rf.Dim(101, name="vocab")
KEEP = 20
recent = rf.PagedCache([], "int32", keep=KEEP)
whole = rf.PagedCache([], "int32")
STORY = np.random.default_rng(0).integers(0, vocab.size, 700).tolist()


@dimc.export({"tokens": ints(batch, time, sparse_dim=vocab)}, caches=[recent, whole])
def step(tokens):
    """The next token is the sum of all, and twice that of the last `KEEP` + 1."""
    last, window = recent.extend(tokens, axis=time)
    every, history = whole.extend(tokens, axis=time)
    is_seen = rf.combine_bc(window.get_size_tensor(), "sub", rf.range_over_dim(window)) <= KEEP + 1
    total = rf.reduce_sum(every, axis=history) + 2 * rf.reduce_sum(rf.where(is_seen, last, 0), axis=window)
    return {"logits": rf.one_hot(rf.set_sparse_dim(total % vocab.size, vocab))}


@functools.cache
def built(backend):
    return dimc.interpret(step) if backend == "numpy" else load(dimc.compile(step, target=backend)).step


def continued(prompt, count):
    tokens = [*prompt]
    for _ in range(count):
        tokens.append((sum(tokens) + 2 * sum(tokens[-KEEP - 1 :])) % vocab.size)
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    "backend",
    ["numpy", "cpu", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("vulkan", "cuda", "xla"))],
)
def test_a_stream_holds_only_its_window(request, backend):
    require_device(request, backend)
    streams = dimc.Streams(built(backend), cache_tokens=2048)
    both = [streams.open(), streams.open()]
    for end in range(70, 701, 70):
        logits = streams(both, tokens=[STORY[end - 70 : end], STORY[end // 10 - 7 : end // 10]])["logits"]
        assert logits.argmax(1).tolist() == [*continued(STORY[:end], 1), *continued(STORY[: end // 10], 1)]
    assert [store.in_use for store in streams._pools.allocator.stores] == [44 + 5, 2 + 2]
    if backend != "cuda":
        assert [each.shape[0] for each in streams._pools._pools.arrays] == [256, 1024]


def test_a_prefix_is_taken_over_only_as_far_as_its_window_is_there():
    scheduler = dimc.Scheduler(built("cpu"), max_rows=1, chunk_tokens=16, speculate=False)
    assert scheduler._step.allocator.stores[1].most == 2 + 3 + 8
    # Each prompt pushes the earlier pages of windows out, and none of the others.
    prompts = [STORY[:400], STORY[:410], STORY[:380], STORY[:100], STORY[:420], STORY[::-1], STORY[:430], STORY[:430]]
    generations = [scheduler.submit(each, max_new_tokens=3).wait() for each in prompts]
    assert [each.tokens for each in generations] == [continued(each, 3) for each in prompts]
    assert [each.cached_tokens for each in generations] == [0, 400, 368, 0, 400, 0, 0, 416]
    assert [store.in_use for store in scheduler._step.allocator.stores] == [0, 0]


@pytest.mark.parametrize("cache_tokens", [400, 4096])
def test_requests_that_share_guess_and_are_preempted(cache_tokens):
    generator = np.random.default_rng(0)
    prompts = [STORY[: generator.integers(250)] + STORY[seed : seed + 3] * (1 + seed % 9) for seed in range(40)]
    scheduler = dimc.Scheduler(built("cpu"), cache_tokens=cache_tokens, max_rows=4, chunk_tokens=8)
    generations = scheduler._submit_all((each, {"max_new_tokens": 60}) for each in prompts)
    assert [each.wait().tokens for each in generations] == [continued(each, 60) for each in prompts]
    assert (scheduler.preemptions > 0) == (cache_tokens == 400)
    assert sum(each.cached_tokens for each in generations) > 0
    assert [store.in_use for store in scheduler._step.allocator.stores] == [0, 0]


@pytest.mark.fast
def test_the_default_budget_spends_on_the_others_what_windows_save(monkeypatch):
    monkeypatch.setattr(budgets, "_DEFAULT_BYTES", 2**20)
    scheduler = dimc.Scheduler(dimc.interpret(step), max_rows=1, chunk_tokens=16)
    assert scheduler.cache_tokens == 2**20 // 4 - 13 * 16


@functools.cache
def alternating(**options):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = random_llama(Path(folder), 2, 24, layer_types=["sliding_attention", "full_attention"])
        return load(dimc.compile(checkpoint, **options)).step


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options", [{}, {"mesh": "all:2", "layout": "heads:all"}, {"target": "cuda", "precision": "float16"}], ids=str
)
def test_attention_reads_both_tables(request, options):
    require_device(request, options.get("target"))
    check_mixed(alternating(**options), 9 if "target" in options else 100)
    streams = dimc.Streams(alternating(**options), cache_tokens=256)
    stream = streams.open()
    story = [token % 40 for token in STORY[:200]]
    logits = [streams([stream], tokens=[story[start : start + 50]])["logits"] for start in range(0, 200, 50)]
    np.testing.assert_array_equal(logits[-1], alternating(**options)(tokens=[story])["logits"])


@pytest.mark.thorough
def test_on_cuda_a_scheduler_allocates_only_the_windows(cuda):
    function = alternating(target="cuda", precision="float16")
    scheduler = dimc.Scheduler(function, cache_tokens=4096, max_rows=2, chunk_tokens=16, **PLAIN)
    frames = sorted(each.shape[0] for each in scheduler._step.pools._pools.arrays)
    assert frames == [(2 * (2 + 3) + 8 + 1) * 16] * 2 + [4096 + 16] * 2
