"""State that lasts from call to call."""

import functools
import gc

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import streaming
from tests.support.streaming import chunk, feat
from tests.support.suite import assert_rows, batch, floats, load, poisoned, random_rows
from tools import cudasim


@functools.cache
def built(backend):
    exports = streaming.EXPORTS
    return dimc.interpret(exports) if backend == "numpy" else load(dimc.compile(exports, target=backend))


@pytest.fixture
def model(backend):
    return built(backend)


def check_joining_and_leaving(model):
    generator = np.random.default_rng(0)
    streams = dimc.Streams(model.listen)
    fed = {}
    for number in range(14):
        fed |= {streams.open(): [] for _ in range(generator.integers(1, 3))}
        chosen = [each for each in fed if generator.random() < 0.7]
        rows = random_rows(generator.choice([0, 1, 5, 16, 70], len(chosen)), 32, seed=number)
        given = {"x": poisoned(rows), "chunk": [*map(len, rows)]} if rows else {"x": []}
        out = streams(chosen, **given)
        assert out["position"].tolist() == [sum(map(len, fed[each])) for each in chosen]
        for stream, row in zip(chosen, rows, strict=True):
            fed[stream].append(row)
        whole = [np.concatenate(fed[each]) for each in chosen]
        assert_rows(out.rows("frames"), whole, 0)
        assert_rows(out["level"], [1.5 + each.sum(0) for each in whole], 1e-4)
        assert out["calls"].tolist() == [len(fed[each]) for each in chosen]
        assert [each.position for each in chosen] == [*map(len, whole)]
        for stream in [each for each in fed if generator.random() < 0.15]:
            stream.close()
            del fed[stream]
        assert streams.cached_tokens == sum(-(-each.position // 16) * 16 for each in fed)
    assert streams.cached_tokens > 256  # So the pools have grown.


def test_rows_join_and_leave(model):
    check_joining_and_leaving(model)


def check_conformer(model):
    clips = random_rows([300, 84], 32)
    streams = dimc.Streams(model.conform, cache_tokens=96)
    with streams.open() as first, streams.open() as second:
        cuts = [np.split(clips[0], [2, 2, 40, 46, 100, 150, 200, 250]), np.split(clips[1], range(10, 90, 10))]
        results = [streams([first, second], x=[*rows]).rows("output") for rows in zip(*cuts, strict=True)]
        assert streams.cached_tokens <= 64
    assert_rows([*map(np.concatenate, zip(*results, strict=True))], [*map(streaming.conformed, clips)])
    assert streams.cached_tokens == 0


def test_a_conformer_streams_within_a_budget_far_below_its_length(model):
    check_conformer(model)


def test_a_frame_at_a_time(model):
    streams = dimc.Streams(model.last_marks, cache_tokens=32)
    stream = streams.open()
    for mark in range(40):
        assert streams([stream], mark=[mark]).rows("output")[0].tolist() == [*range(max(mark - 2, 0), mark + 1)]


def test_a_plain_call_begins_and_ends_its_streams(model):
    for _ in range(2):
        out = model.listen(x=(rows := random_rows([3, 40], 32)))
        assert_rows(out.rows("frames"), rows, 0)
        assert (out["calls"].tolist(), [*out]) == ([1, 1], ["frames", "position", "level", "calls"])
    with dimc.Batcher(model.listen) as batcher:
        assert_rows(batcher(x=rows).rows("frames"), rows, 0)


def test_a_call_that_fails_changes_no_stream(model):
    streams = dimc.Streams(model.listen, cache_tokens=64)
    both = [streams.open(), streams.open()]
    rows = random_rows([20, 3], 32)
    streams(both, x=rows)
    with pytest.raises(dimc.DimcError, match="too loud"):
        streams(both, x=[np.ones((4, 32)), np.full((4, 32), 1e9)])
    with pytest.raises(dimc.CacheFullError, match="budget of 64 timesteps"):
        streams(both, x=random_rows([13, 14], 32))
    assert streams.cached_tokens == 48
    out = streams(both, x=(more := random_rows([12, 29], 32, seed=1)))  # They fill the budget to its last frame.
    whole = [*map(np.concatenate, zip(rows, more, strict=True))]
    assert_rows(out.rows("frames"), whole, 0)
    assert_rows(out["level"], [1.5 + each.sum(0) for each in whole], 1e-4)


def test_rows_without_frames_write_nothing(model):
    streams = dimc.Streams(model.listen)
    stream = streams.open()
    streams([stream], x=(rows := random_rows([5], 32)))
    streams([], x=[])
    assert_rows(streams([stream], x=random_rows([0], 32)).rows("frames"), rows, 0)


def test_the_max_of_a_cache(model):
    streams = dimc.Streams(model.step)
    stream = streams.open()
    streams([stream], tokens=[[1] * 199])
    with pytest.raises(dimc.DimcError, match="max of 200 timesteps"):
        streams([stream], tokens=[[1, 1]])


def test_a_pool_stays_where_it_is_on_the_cpu():
    streams = dimc.Streams(built("cpu").listen)
    stream = streams.open()

    def addresses():
        streams([stream], x=random_rows([3], 32))
        buffers = [each._contents.get_buffer() for each in streams._pools._pools.arrays]
        return buffers, [each.map().asarray([4], np.dtype("uint8")).ctypes.data for each in buffers]

    before = addresses()  # Its buffers stay alive, so no copy could get their addresses.
    assert addresses()[1] == before[1]


def test_a_step_does_no_more_with_a_larger_pool_on_cuda(simulator):
    def instructions(others):
        streams = dimc.Streams(built("cuda").conform)
        rows = [streams.open() for _ in range(1 + others)]
        streams(rows, x=random_rows([60] * len(rows), 32))
        with cudasim.recording() as log:
            streams(rows[:1], x=random_rows([2], 32))
        return sum(each["warp_instructions"] for each in log.launches), sum(each["bytes"] for each in log.transfers)

    assert instructions(0) == instructions(12)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["batch:all", "feat:all", "chunk:all"])
def test_on_a_mesh(layout):
    model = load(dimc.compile([streaming.listen, streaming.conform], mesh="all:2", layout=layout))
    check_joining_and_leaving(model)
    check_conformer(model)


@pytest.mark.fast
def test_a_dropped_stream_frees_its_pages():
    streams = dimc.Streams(built("numpy").listen)
    streams([streams.open()], x=random_rows([40], 32))
    gc.collect()
    assert streams.cached_tokens == 0


@pytest.mark.fast
def test_bad_streams():
    model = built("numpy")
    streams = dimc.Streams(model.last_marks)
    stream = streams.open()
    with streams.open() as closed:
        pass
    for given, message in [
        (stream, "a list of streams"),
        ([stream], "has 2 rows, but there are 1 streams"),
        ([stream, stream], "in two"),
        ([stream, closed], "closed"),
        ([stream, dimc.Streams(model.last_marks).open()], "another dimc.Streams"),
    ]:
        with pytest.raises(dimc.DimcError, match=message):
            streams(given, mark=[1, 2])
    with pytest.raises(dimc.DimcError, match="cache_tokens is an integer"):
        dimc.Streams(model.listen, cache_tokens=0)
    with pytest.raises(dimc.DimcError, match="export it with caches="):
        dimc.Streams(dimc.interpret(dimc.export({"x": floats(batch)})(lambda x: x)))


first, second = (rf.PagedCache([feat]) for _ in range(2))
slot = rf.SlotCache([feat])


def extend_both(x, other=None):
    first.extend(x, axis=chunk)
    other, axis = other or (x, chunk)
    return second.extend(other, axis=axis)[0]


def in_a_branch(x):
    return rf.cond(rf.reduce_sum(x, axis=x.dims) > 0, lambda: slot.assign(1.0), lambda: None)


def differentiated(x):
    return rf.gradient(extend_both(x), x)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: rf.SlotCache([feat]).read(), "function that lists it"),
        (lambda x: first.extend(x, axis=chunk)[0], "does not extend it"),
        (lambda x: extend_both(x) + extend_both(x), "extends a cache once"),
        (lambda x: extend_both(x, rf.slice(x, axis=chunk, end=-1)), "must have the same lengths"),
        (lambda x: first.extend(x, axis=batch)[0], "one length for each entry of batch"),
        (lambda x: slot.assign(x), "chunk"),
        (in_a_branch, "outside of loops and branches"),
        (differentiated, "has no gradient"),
    ],
)
def test_bad_functions(function, message):
    export = dimc.export({"x": floats(batch, chunk, feat)}, caches=[first, second, slot])(function)
    with pytest.raises(dimc.DimcError, match=message):
        dimc.interpret(export)(x=random_rows([2], 32))


@pytest.mark.fast
@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: rf.SlotCache([batch, feat]), "leave out the batch"),
        (lambda: rf.PagedCache([feat], keep=-1), "keep is a number of timesteps"),
        (lambda: dimc.export({"x": floats(feat)}, caches=slot), "first dim counts the streams"),
        (lambda: dimc.export({"x": floats(batch)}, caches={"a": [slot, 3]}), r"caches\['a'\]\[1\] must be"),
    ],
)
def test_bad_declarations(declare, message):
    with pytest.raises(dimc.DimcError, match=message):
        declare()
