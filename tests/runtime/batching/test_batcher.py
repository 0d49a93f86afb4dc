import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.signatures import trace_program
from dimc.driver.source import Source
from tests.support.random_programs import RandomProgram
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, random_rows, time

feat = rf.Dim(3, name="feat")
vocab = rf.Dim(5, name="vocab")
wide = rf.Dim(2 * feat.size, name="wide")
by_distance = rf.RelPosSelfAttention(wide, wide, key_dim_total=wide, value_dim_total=wide, num_heads=1)
counter = rf.Module()
counter.total = rf.Parameter([])
suite = Suite()


@suite.export
def scaled(x=floats(time, batch, feat), scale=floats()):
    rf.assert_(x < 100, "x is too large")
    positive, _ = rf.masked_select(x, mask=rf.reduce_sum(x, axis=feat) > 0, dims=[time])
    return {"sums": rf.cumsum(x, spatial_dim=time) * scale, "positive": positive, "twice": scale * 2}


@suite.export
def centred(x=floats(batch, feat)):
    return x - rf.reduce_mean(x, axis=batch)


def searched(x, ids):
    def step(token, state):
        return rf.combine_bc(rf.one_hot(token), "mul", state), state

    first = rf.gather(ids, indices=0, axis=time)
    state = rf.reduce_sum(x, axis=[time, feat])
    return rf.search.beam_search(step, first=first, state=state, end=0, max_steps=4, beam=rf.Dim(2))[0]


def counted(x, ids):
    counter.total.assign_add(1.0)
    return x


@pytest.mark.parametrize(
    ("function", "merges"),
    [
        (lambda x, ids: rf.dot_attention(x, x, x, key_dim=feat, axis=time), True),
        (
            lambda x, ids: rf.scan(spatial_dim=time, xs=x, initial=rf.zeros([feat]), body=lambda a, b: (None, a + b))[
                1
            ],
            True,
        ),
        (searched, True),
        (counted, False),
        (lambda x, ids: rf.reduce_sum(x, axis=[batch, time]), False),
        (lambda x, ids: rf.reduce_mean(x, axis=time, use_mask=False), False),
        (lambda x, ids: by_distance(rf.concat((x, feat), (x, feat), out_dim=wide)[0], axis=time), True),
        (lambda x, ids: ids + rf.range_over_dim(batch), False),
        (lambda x, ids: ids + batch.get_size_tensor(), False),
        (lambda x, ids: rf.dropout(x, 0.5, on_forward=True), False),
        (lambda x, ids: rf.pack_padded(x, dims=[batch, time])[0], False),
        (lambda x, ids: rf.cond(rf.reduce_any(ids > 1, axis=ids.dims), lambda: x, lambda: -x), False),
        (lambda x, ids: rf.while_loop(lambda y: rf.reduce_any(y < 9, axis=y.dims), lambda y: y + 1, x), False),
        (lambda x, ids: rf.assert_(rf.reduce_any(ids > 1, axis=ids.dims), "no token") or x, False),
    ],
)
def test_the_compiler_knows_which_functions_keep_rows_apart(function, merges):
    specs = {"x": floats(batch, time, feat), "ids": ints(batch, time, sparse_dim=vocab)}
    _, (signature,) = trace_program(Source([dimc.export(specs, model=[counter, by_distance])(function)]))
    assert (signature.rows is not None) == merges


def test_a_random_program_that_is_said_to_keep_rows_apart_does():
    def merges_along_batch(program):
        _, (signature,) = trace_program(Source([program.export]))
        return signature.rows is not None and signature.dims[signature.rows].name == "batch"

    mixing = [program for program in map(RandomProgram, range(80)) if program.may_mix_rows]
    kept = [*filter(merges_along_batch, mixing)]
    assert 0 < len(kept) < len(mixing)
    for program in kept:
        program.compares_rows = True
        program.check(program.interpreted, ([(5, 3), (0, 2), (9, 1)], 3))


def test_merged_requests_get_what_they_would_alone():
    function = suite.on("cpu").scaled
    requests = [
        {"x": random_rows(lengths, 3, seed=number), "scale": scale}
        for number, (lengths, scale) in enumerate([([4], 1), ([0, 9], 1), ([2], 3), ([], 1), ([1, 1, 30], 1), ([7], 3)])
    ]
    with dimc.Batcher(function, max_delay=60) as batcher:
        futures = [batcher.submit(**inputs) for inputs in requests]
    assert batcher.calls == 2
    for future, inputs in zip(futures, requests, strict=True):
        alone = function(**inputs)
        assert_rows([*future.result().values()], [*alone.values()])
        assert future.result().lengths("positive").tolist() == alone.lengths("positive").tolist()


def test_a_bad_request_fails_alone():
    good = {"x": [np.ones((9, 3))], "scale": 1}
    bad = [{"x": [np.full((2, 3), 200.0)]}, {"x": np.ones((2, 1, 3)), "time": [5]}, {"x": "text"}]
    with dimc.Batcher(suite.on("cpu").scaled, max_delay=60) as batcher:
        futures = [batcher.submit(**good | change) for change in [{}, *bad, {}, {}]]
        assert futures.pop().cancel()
    messages = ["x is too large", "x is only 2 wide", "must be float32"]
    assert all(message in str(future.exception()) for message, future in zip(messages, futures[1:], strict=False))
    assert [future.result()["sums"][-1].tolist() for future in futures[::4]] == [[[9, 9, 9]]] * 2


def test_a_function_that_mixes_rows_is_not_merged():
    with dimc.Batcher(suite.on("cpu").centred, max_delay=60) as batcher:
        futures = [batcher.submit(x=[[value] * 3]) for value in (1, 5)]
        assert [future.result(10)["output"].tolist() for future in futures] == [[[0, 0, 0]]] * 2
    assert not batcher.merges


def test_the_budget_the_deadline_and_asyncio():
    async def lengths(batcher, count):
        calls = [batcher.call_async(x=[np.ones((5, 3))], scale=1) for _ in range(count)]
        return [len(result["sums"]) for result in await asyncio.wait_for(asyncio.gather(*calls), 10)]

    for count, options, calls in [(4, {"max_tokens": 10, "max_delay": 60}, 2), (1, {"max_delay": 0.01}, 1)]:
        with dimc.Batcher(suite.on("cpu").scaled, **options) as batcher:
            assert asyncio.run(lengths(batcher, count)) == [5] * count
        assert batcher.calls == calls


def test_a_full_queue_and_a_closed_batcher_refuse():
    entered = threading.Event()
    release = threading.Event()
    with dimc.Batcher(suite.on("cpu").centred, max_queue=2) as batcher:
        real = batcher._run
        batcher._run = lambda requests: (entered.set(), release.wait(), real(requests))[-1]
        futures = [batcher.submit(x=[[1, 2, 3]])]
        entered.wait()
        futures += [batcher.submit(x=[[1, 2, 3]]) for _ in range(2)]
        with pytest.raises(dimc.QueueFullError):
            batcher.submit(x=[[1, 2, 3]])
        release.set()
    assert all(future.result(0) for future in futures)
    with pytest.raises(dimc.DimcError, match="closed"):
        batcher.submit(x=[[1, 2, 3]])


def test_many_threads():
    function = suite.on("cpu").scaled

    def client(seed):
        for length in np.random.default_rng(seed).integers(0, 30, 50):
            x = random_rows([length], 3, seed=seed)
            assert_rows((batcher if seed % 2 else function)(x=x, scale=1).rows("sums"), [x[0].cumsum(0)])

    with dimc.Batcher(function) as batcher, ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))


@dimc.export({"n": ints(batch)})
def steps(n):
    """Each row takes its own number of steps."""
    labels = rf.Dim(2)

    def step(token, state):
        return rf.combine_bc(rf.cast(rf.range_over_dim(labels), "float32"), "+", rf.cast(token, "float32")), state

    return rf.search.greedy(step, first=rf.zeros([batch], sparse_dim=labels), state=None, end=None, max_steps=n)[0]


def test_a_call_goes_on_without_the_request_that_was_given_up():
    with dimc.Batcher(load(dimc.compile(steps)).steps, max_tokens=2, max_delay=60) as batcher:
        assert batcher.merges
        kept = batcher.submit(n=[3])
        with dimc.Cancellation(timeout=0.3), pytest.raises(dimc.CancelledError):
            batcher(n=[2**31 - 1])
        assert kept.result(30)["output"].tolist() == [[1, 1, 1]]
        with dimc.Cancellation(timeout=0.1), pytest.raises(dimc.CancelledError):
            batcher(n=[1])  # It waits for a second one.
        assert batcher.waiting == 0
        assert batcher(n=[1, 2])["output"].tolist() == [[1, 0], [1, 1]]
