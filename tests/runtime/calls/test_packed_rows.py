"""A skewed batch is never padded: neither on its way to the artifact and back, nor along its ragged dim inside."""

import pickle
import tracemalloc

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.ir import ops
from dimc.passes import PassContext, run_passes
from dimc.targets.cpu import cpu_target
from tests.support import reference
from tests.support.programs import traced
from tests.support.suite import Suite, assert_rows, batch, floats, ints, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_on_gpus

vocab = rf.Dim(10, name="vocab")
feat = rf.Dim(8, name="feat")
suite = Suite(rf.Sequential(rf.Embedding(vocab, feat), rf.Linear(feat, feat)))
embedding, layer = suite.model
SKEWED = [300, 0, *[1, 2, 17] * 12]


def along_time(hidden):
    scores = rf.reduce_sum(hidden, axis=feat)
    return {
        "mean": rf.reduce_mean(hidden, axis=time),
        "max": rf.reduce_max(hidden, axis=[time, feat]),
        "first": rf.gather(hidden, indices=0, axis=time),
        "last": rf.gather(hidden, indices=-1, axis=time),
        "softmax": rf.softmax(hidden.copy_transpose([batch, feat, time]), axis=time).copy_transpose(hidden.dims),
        "pooled": rf.matmul(rf.softmax(scores, axis=time), hidden, reduce=time),
        "cumsum": rf.cumsum(hidden, spatial_dim=time),
        "positive": rf.reduce_sum(hidden > 0, axis=time),
    }


def expected_along_time(hidden):
    some = hidden if len(hidden) else np.zeros((1, 8))
    return {
        "mean": some.mean(0),
        "max": hidden.max(initial=-np.inf),
        "first": some[0],
        "last": some[-1],
        "softmax": reference.softmax(hidden, 0),
        "pooled": reference.softmax(hidden.sum(1)) @ hidden,
        "cumsum": hidden.cumsum(0),
        "positive": (hidden > 0).sum(0),
    }


@suite.export
def encode(ids=ints(batch, time, sparse_dim=vocab), z=floats(batch, other, feat)):
    return {"hidden": suite.model(ids), "other": layer(z), **along_time(suite.model(ids))}


def inputs(lengths):
    generator = np.random.default_rng(0)
    return {
        "ids": [generator.integers(0, 10, length).tolist() for length in lengths],
        "z": random_rows(lengths[::-1], 8),
    }


def check(result, ids, z):
    hidden = [reference.linear(suite.weights["0.weight"][row], suite.weights, "1") for row in ids]
    expected = [
        {"hidden": own, "other": reference.linear(row, suite.weights, "1"), **expected_along_time(own)}
        for own, row in zip(hidden, z, strict=True)
    ]
    for name in result:
        assert_rows(result.rows(name), [row[name] for row in expected], 1e-4)


@pytest.mark.parametrize("lengths", [SKEWED, [3, 0, 40], [5], [0, 0], []])
def test_lists_of_rows(backend, lengths):
    given = inputs(lengths)
    check(suite.on(backend).encode(**given), **given)


def test_a_packed_result_reads_like_a_padded_one(backend):
    given = inputs(SKEWED)
    function = suite.on(backend).encode
    packed = function(**given)
    padded = function(**given | {"z": poisoned(given["z"]), "other": SKEWED[::-1]})
    assert repr(packed) == repr(padded)
    for result in (packed, pickle.loads(pickle.dumps(packed))):
        for name in padded:
            np.testing.assert_array_equal(result[name], padded[name], err_msg=name)
    again = function(**given | {"z": packed.on_device("other")})
    np.testing.assert_array_equal(again["other"], function(**given | {"z": padded.on_device("other")})["other"])


@pytest.mark.parametrize("convert", [list, np.int32])
def test_a_bad_index_among_packed_rows_is_named(convert):
    given = inputs(SKEWED)
    given["ids"][-1][-1] = 10
    with pytest.raises(dimc.DimcError, match="ids holds 10, which is outside vocab=10"):
        suite.on("cpu").encode(**given | {"ids": [*map(convert, given["ids"])]})


def test_the_padded_entry_point_refuses_packed_rows():
    function = suite.on("cpu").encode
    arguments = [np.zeros((1, 4), "int32"), np.zeros((1, 4, 8), "float32"), np.int32([2, 2]), np.int32([2, 2])]
    with pytest.raises(dimc.DimcError, match="disagree about the size of batch"):
        function._dimc_state.run(function._signature, arguments)
    with pytest.raises(dimc.DimcError, match="exceeds the width of z"):
        function._dimc_state.run(function._signature, [*arguments[:3], np.int32([2, 3])], packed=True)


def test_the_host_pads_nothing():
    given = inputs([20_000, *[1] * 1000])
    function = suite.on("cpu").encode
    tracemalloc.start()
    try:
        rows = function(**given).rows("hidden")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [len(row) for row in rows[:2]] == [20_000, 1]
    assert peak < 8e6  # The padded ids alone would take 80 MB.


def test_work_along_time_unpacks_no_features():
    def pooled(ids):
        return {name: rf.reduce_max(each, axis=each.dims) for name, each in along_time(suite.model(ids)).items()}

    program = traced([dimc.export({"ids": ints(batch, time, sparse_dim=vocab)}, model=suite.model)(pooled)])
    values = run_passes(program, ["fuse", "pack"], PassContext(cpu_target(None).kernels)).values()
    assert any(isinstance(value.op, ops.SegmentReduce) for value in values)
    assert not [value for value in values if {"time", "feat"} <= {dim.name for dim in value.dims}]
