"""Attention by distance, decoding over long rows, and the kernels for chains that gather."""

import functools
import math
from operator import itemgetter

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import trace_build
from dimc.targets import find_target
from tests.support import reference
from tests.support.gpus import GPU_BUILDS, compile_for, require_device
from tests.support.programs import op_counts
from tests.support.ptx import spills
from tests.support.suite import (
    Suite,
    assert_rows,
    batch,
    floats,
    ints,
    load,
    poisoned,
    random_rows,
    random_weights,
    time,
)
from tools import cudasim

heads = rf.Dim(2, name="heads")
head = rf.Dim(64, name="head")
beam = rf.Dim(3, name="beam")
entries = rf.Dim(name="entries")
buckets = rf.Dim(9, name="buckets")
feat = rf.Dim(70, name="feat")
LENGTHS = [75, 0, 1, 33]
suite = Suite()


@suite.export
def by_distance(x=floats(batch, time, heads, head), table=floats(entries, heads, head), bias=floats(buckets, heads)):
    """Both tables are too short for the farthest keys, which read their ends."""
    k, keys = rf.replace_dim(x, in_dim=time)
    distance = rf.combine_bc(rf.range_over_dim(keys), "sub", rf.range_over_dim(time))
    scores = rf.matmul(x, k, reduce=head)
    scores += rf.gather(rf.matmul(x + 1, table, reduce=head), indices=distance + 20, axis=entries)
    scores = scores / 16 + rf.gather(bias, indices=distance + 4, axis=buckets)
    return rf.matmul(rf.softmax(scores, axis=keys), k, reduce=keys).copy_transpose(x.dims)


@suite.export
def decode(q=floats(batch, beam, head), k=floats(batch, time, head)):
    return rf.dot_attention(q, k, k, key_dim=head, axis=time).copy_transpose(q.dims)


@suite.export
def pools(x=floats(batch, time, feat)):
    return {
        "max": rf.max_pool1d(x, pool_size=3, strides=2, padding=1, in_spatial_dim=time)[0],
        "avg": rf.pool1d(x, mode="avg", pool_size=19, strides=1, padding="same", in_spatial_dim=time)[0],
    }


@functools.cache
def artifact(build):
    return compile_for(build, suite.exports)


@functools.cache
def built(build):
    return load(artifact(build))


@pytest.fixture(params=[pytest.param(each, marks=pytest.mark.thorough) for each in ("cuda", "vulkan")])
def build(request):
    require_device(request, request.param)
    return request.param


on_cuda = pytest.mark.parametrize("build", ["cuda"], indirect=True)


def tables(count):
    return {"table": random_rows([count], 2, 64, seed=1)[0], "bias": random_rows([9], 2, seed=2)[0]}


@pytest.mark.fast
@pytest.mark.parametrize("target", sorted({*GPU_BUILDS.values()}))
def test_the_scores_by_distance_are_part_of_attention(target):
    counts = op_counts(by_distance, ["fuse"], target)
    assert [counts[each] for each in ("attention", "dot", "ragged_matmul")] == [1, 0, 0]


@pytest.mark.parametrize("count", [37, 0])
def test_attention_by_distance(build, count):
    rows = random_rows(LENGTHS, 2, 64)
    given = tables(count)
    result = built(build).by_distance(x=poisoned(rows), time=LENGTHS, **given).rows("output")
    table = given["table"] if count else np.zeros((1, 2, 64))
    expected = []
    for x in rows:
        distance = np.arange(len(x)) - np.arange(len(x))[:, None]
        relative = np.einsum("qhf,qkhf->hqk", x + 1.0, table.astype(float)[(distance + 20).clip(0, len(table) - 1)])
        bias = given["bias"][(distance + 4).clip(0, 8)].transpose(2, 0, 1)
        scores = (np.einsum("qhf,khf->hqk", x, x.astype(float)) + relative) / 16 + bias
        expected.append(np.einsum("hqk,khf->qhf", reference.softmax(scores), x))
    assert_rows(result, expected)
    np.testing.assert_array_equal(built(build).by_distance(x=rows[3:], **given)["output"][0], result[3])


@pytest.mark.thorough
@on_cuda
def test_attention_by_distance_takes_memory_linear_in_the_length(build, simulator):
    def stored(length):
        with cudasim.recording(sample=1) as log:
            built(build).by_distance(x=random_rows([length], 2, 64), **tables(37))["output"]
        return sum(each["store_sectors"] for each in log.launches)

    assert stored(1024) <= 8.5 * stored(128)


def test_a_long_row_has_the_same_bits_alone_and_among_many(build):
    keys = random_rows([700, 0, *[2] * 110], 64)
    queries = np.stack(random_rows([3] * len(keys), 64, seed=1))
    together = built(build).decode(q=queries, k=keys)["output"]
    assert_rows(
        together, [reference.softmax(q @ k.T.astype(float) / 8) @ k for q, k in zip(queries, keys, strict=True)]
    )
    np.testing.assert_array_equal(built(build).decode(q=queries[:2], k=keys[:2])["output"], together[:2])


@pytest.mark.thorough
@on_cuda
def test_a_beam_shares_each_span_of_a_long_row(build, simulator):
    with cudasim.recording() as log:
        built(build).decode(q=np.ones((1, 3, 64)), k=random_rows([1024], 64))["output"]
    assert [math.prod(each["grid"]) for each in log.launches if "decode_attention" in each["kernel"]] == [4]


def test_pooling(build):
    rows = random_rows(LENGTHS, 70)
    result = built(build).pools(x=poisoned(rows), time=LENGTHS)

    def pooled(x, reduce, reach, stride):
        windows = [reduce(x[max(at - reach, 0) : at + reach + 1], 0) for at in range(0, len(x), stride)]
        return np.reshape(windows, (-1, 70))

    assert_rows(result.rows("max"), [pooled(x, np.max, 1, 2) for x in rows])
    assert_rows(result.rows("avg"), [pooled(x, np.mean, 9, 1) for x in rows])


@pytest.mark.thorough
@on_cuda
def test_nothing_spills(build):
    assert spills(artifact(build).text("ptx"), "sm_80") == {0}
    assert spills(artifact(build).text("sm_90a"), "sm_90a") == {0}


def test_a_chain_of_stencils_is_not_computed_anew_for_each_place():
    @dimc.export({"x": floats(batch, feat)})
    def smoothed(x):
        x = rf.gather(x, indices=69 - rf.range_over_dim(feat), axis=feat)
        for _ in range(30):
            (last,) = x.remaining_dims(batch)
            shorter, one = rf.Dim(last.size - 1), rf.Dim(1)
            x = rf.split(x, axis=last, out_dims=[shorter, one])[0] + rf.split(x, axis=last, out_dims=[one, shorter])[1]
        return x

    text = trace_build(smoothed, find_target("vulkan", None), None, lambda _: None).lowered.text
    assert text.count("memref.load") < 1000


@pytest.mark.thorough
def test_no_thread_grows_with_the_whole_tensor(simulator):
    """On ten times the rows, a thread may only search more deeply, or take more of a few partial results."""
    vocab = rf.Dim(50, name="vocab")
    model = rf.Embedding(vocab, feat)

    @dimc.export({"x": floats(batch, time, feat), "ids": ints(batch, time)}, model=model)
    def across_rows(x, ids):
        packed, tokens = rf.pack_padded(x + model(rf.set_sparse_dim(ids, vocab)), dims=[batch, time])
        return {
            "total": rf.reduce_sum(x, axis=x.dims),
            "largest": rf.reduce_max(packed, axis=tokens),
            "running": rf.cumsum(packed, spatial_dim=tokens),
            "selected": rf.masked_select(x, mask=ids > 9, dims=[batch, time])[0],
            "gradient": rf.gradient(rf.reduce_sum(packed * packed, axis=packed.dims), model.weight),
        }

    function = load(compile_for("cuda", across_rows, weights=random_weights(model))).across_rows

    def longest_threads(rows):
        ids = np.random.default_rng(0).integers(0, 50, (rows, 100))
        with cudasim.recording(sample=2) as log:
            dict(function(x=np.ones((rows, 100, 70), "float32"), ids=ids, time=[100] * rows))
        return {each["kernel"]: each["longest_warp"] for each in sorted(log.launches, key=itemgetter("longest_warp"))}

    few, many = map(longest_threads, (40, 400))
    assert len(few.keys() & many.keys()) > 10
    assert {name: steps for name, steps in many.items() if steps > 3 * max(few.get(name, 0), 1000)} == {}
