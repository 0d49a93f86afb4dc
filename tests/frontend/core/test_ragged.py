"""The rules for ragged dims, against plain NumPy on unpadded rows and values worked out by hand."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.suite import Suite, assert_rows, batch, floats, ints, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_on_gpus

feat = rf.Dim(64, name="feat")
slots = rf.Dim(name="slots")
nothing = rf.Dim(0, name="nothing")
letters = rf.Dim(name="letters", over=[batch, time])
suite = Suite()

REDUCTIONS = {
    "sum": lambda row: row.sum(0),
    "mean": lambda row: row.sum(0) / max(len(row), 1),
    "max": lambda row: row.max(0, initial=-np.inf),
    "min": lambda row: row.min(0, initial=np.inf),
    "logsumexp": lambda row: np.logaddexp.reduce(row, 0),
    "logmeanexp": lambda row: np.logaddexp.reduce(row, 0) - np.log(max(len(row), 1)),
    "argmax": lambda row: row.argmax(0) if len(row) else np.zeros(64),
    "argmin": lambda row: row.argmin(0) if len(row) else np.zeros(64),
}


@suite.export
def along_time(x=floats(batch, time, feat)):
    return {mode: rf.reduce(x, mode=mode, axis=time) for mode in REDUCTIONS} | {
        "any": rf.reduce_any(x > 1, axis=time),
        "all": rf.reduce_all(x > -1, axis=time),
        "softmax": rf.softmax(x, axis=time),
        "log_softmax": rf.log_softmax(x, axis=time),
        "centred": x - rf.reduce_sum(x, axis=time),
        "squares": rf.matmul(x, x, reduce=time),
        "variance": rf.moments(x, time)[1],
    }


@pytest.mark.parametrize("lengths", [[5, 0, 1, 19], [3], [0, 0]], ids=str)
def test_padding_never_reaches_a_row(backend, lengths):
    rows = random_rows(lengths, 64)
    result = suite.on(backend).along_time(x=poisoned(rows), time=lengths)
    expected = REDUCTIONS | {
        "any": lambda row: (row > 1).any(0),
        "all": lambda row: (row > -1).all(0),
        "softmax": lambda row: reference.softmax(row, 0),
        "log_softmax": lambda row: np.log(reference.softmax(row, 0)),
        "centred": lambda row: row - row.sum(0),
        "squares": lambda row: (row * row).sum(0),
        "variance": lambda row: row.var(0) if len(row) else np.zeros(64),
    }
    for name, function in expected.items():
        assert_rows(result.rows(name), [function(row) for row in rows])
    assert result["softmax"].shape == (len(lengths), max(lengths), 64)
    assert not any(result["softmax"][row, length:].any() for row, length in enumerate(lengths))


def test_empty_batch(backend):
    result = suite.on(backend).along_time(x=[])
    assert (result["sum"].shape, result["softmax"].shape, result.lengths("softmax").shape) == (
        (0, 64),
        (0, 0, 64),
        (0,),
    )


@suite.export
def across_rows(s=floats(batch, time)):
    return {
        "sum": rf.reduce_sum(s, axis=batch),
        "mean": rf.reduce_mean(s, axis=batch),
        "max": rf.reduce_max(-s, axis=batch),
        "overall": rf.reduce_mean(s, axis=[batch, time]),
        "count": rf.num_elements_of_shape([batch, time]),
        "dense_mean": rf.reduce_mean(s, axis=time, use_mask=False),
        "dense_max": rf.reduce_max(-s, axis=time, use_mask=False),
        "dense_softmax": rf.softmax(s * 0, axis=time, use_mask=False),
        "dense_squares": rf.matmul(s + 1, s + 1, reduce=time, use_mask=False),
        "last_row": rf.gather(s, indices=-1, axis=batch),
    }


def test_programs_that_mix_rows(backend):
    result = suite.on(backend).across_rows(s=poisoned([np.array([1, 2, 3, 6]), np.array([3])]), time=[4, 1])
    assert {name: array.tolist() for name, array in result.items()} == {
        "sum": [4, 2, 3, 6],
        "mean": [2, 2, 3, 6],
        "max": [-1, -2, -3, -6],
        "overall": 3,
        "count": 5,
        "dense_mean": [3, 0.75],
        "dense_max": [-1, 0],
        "dense_softmax": [[0.25] * 4, [0.25, 0, 0, 0]],
        "dense_squares": [78, 16],
        "last_row": [3],
    }
    assert suite.on(backend).across_rows(s=[])["overall"] == 0


@suite.export
def first_extremes(s=floats(batch, time)):
    return {"max": rf.reduce_argmax(s, axis=time), "min": rf.reduce_argmin(s, axis=time)}


def test_ties_go_to_the_first_index(backend):
    result = suite.on(backend).first_extremes(s=[[1, 3, 3, 1], [-np.inf, -np.inf], [2, np.nan, 5]])
    assert (result["max"].tolist(), result["min"].tolist()) == ([1, 0, 1], [0, 0, 1])


@suite.export
def lookups(s=floats(batch, time), at=ints(batch, other)):
    return {
        "at": rf.gather(s, indices=at, axis=time),
        "first": rf.gather(s, indices=0, axis=time),
        "last": rf.gather(s, indices=-1, axis=time),
        "reversed": rf.gather(
            s, indices=rf.combine_bc(time.get_size_tensor() - 1, "-", rf.range_over_dim(time)), axis=time
        ),
    }


def test_gather_clamps_to_each_row(backend):
    padded = poisoned([np.array([1, 2, 3]), np.array([4]), np.array([])])
    result = suite.on(backend).lookups(s=padded, time=[3, 1, 0], at=[[2, -5, 2**31 - 1, 1], [2], [0]])
    assert_rows(result.rows("at"), [[3, 1, 3, 2], [4], [0]])
    assert (result["first"].tolist(), result["last"].tolist()) == ([1, 4, 0], [3, 4, 0])
    assert_rows(result.rows("reversed"), [[3, 2, 1], [4], []])
    assert suite.on(backend).lookups(s=[[]], at=[[7]])["at"].tolist() == [[0]]


@suite.export
def new_dims(s=floats(batch, time), n=ints(batch)):
    dims = {"shorter": time - 2, "half": time.ceildiv_right(2), "given": rf.Dim(n, max=9), "both": time + rf.Dim(n)}
    return {name: rf.range_over_dim(dim) for name, dim in dims.items()} | {
        "position_sum": rf.reduce_sum(rf.range_over_dim(time), axis=time),
        "longest": time.get_dim_value_tensor(),
        "mask": rf.reduce_sum(time.get_mask(), axis=time),
    }


def test_computed_lengths_stop_at_zero(backend):
    result = suite.on(backend).new_dims(s=random_rows([5, 1]), n=[-3, 2])
    lengths = {name: result.lengths(name).tolist() for name in ("shorter", "half", "given", "both")}
    assert lengths == {"shorter": [3, 0], "half": [3, 1], "given": [0, 2], "both": [5, 3]}
    assert result["both"].tolist() == [0, 1, 2, 3, 4]
    assert_rows(result.rows("half"), [[0, 1, 2], [0]])
    assert (result["position_sum"].tolist(), result["longest"], result["mask"].tolist()) == ([10, 0], 5, [5, 1])
    with pytest.raises(dimc.DimcError, match="exceeds its max of 9"):
        suite.on(backend).new_dims(s=random_rows([1]), n=[10])


@suite.export
def renamed(s=floats(batch, time), z=floats(batch, other)):
    keys, _ = rf.replace_dim(s, in_dim=time, out_dim=rf.Dim(name="keys", over=batch))
    return {"outer": rf.combine_bc(s, "*", keys), "sum": s + rf.replace_dim(z, in_dim=other, out_dim=time)[0]}


def test_replace_dim_binds_or_checks(backend):
    result = suite.on(backend).renamed(s=[[1, 2], [3]], z=[[10, 20], [30]])
    assert_rows(result.rows("outer"), [[[1, 2], [2, 4]], [[9]]])
    assert_rows(result.rows("sum"), [[11, 22], [33]])
    assert result.lengths("outer", "keys").tolist() == [2, 1]
    with pytest.raises(dimc.DimcError, match="other and time must have the same lengths"):
        suite.on(backend).renamed(s=[np.ones(1000)], z=[[1]])


@suite.export
def nested(ids=ints(batch, time, letters, sparse_dim=rf.Dim(10, name="digits"))):
    return {"words": rf.reduce_sum(ids, axis=letters), "mean": rf.reduce_mean(ids, axis=[time, letters]), "same": ids}


def test_a_dim_that_is_ragged_over_a_ragged_dim(backend):
    ids = [[[1, 2, 99, 99], [6, 99, 99, 99]], [[4, 99, 99, 99], [99] * 4]]
    result = suite.on(backend).nested(ids=ids, time=[2, 1], letters=[[2, 1, 77], [1, -77, 77]])
    assert_rows(result.rows("words"), [[3, 6], [4]])
    assert result["mean"].tolist() == [3, 4]
    assert result["same"].tolist() == [[[1, 2], [6, 0]], [[4, 0], [0, 0]]]
    assert result.lengths("same", "letters").tolist() == [[2, 1], [1, 0]]
    with pytest.raises(dimc.DimcError, match="ids holds 99"):
        suite.on(backend).nested(ids=ids, time=[2, 1], letters=[[3, 1], [1, 0]])


@suite.export
def dense(d=floats(batch, slots), e=floats(batch, nothing)):
    return {
        "sum": rf.reduce_sum(d + 1, axis=slots),
        "max": rf.reduce_max(d, axis=slots),
        "squares": rf.matmul(d + 1, d + 1, reduce=slots),
        "first": rf.gather(d + 1, indices=0, axis=slots),
        "static_sum": rf.reduce_sum(e + 1, axis=nothing),
        "static": e + 1,
    }


def test_dense_dims_of_size_zero(backend):
    result = suite.on(backend).dense(d=np.zeros((2, 0)), e=np.zeros((2, 0)))
    assert {name: array.tolist() for name, array in result.items()} == {
        "sum": [0, 0],
        "max": [-np.inf, -np.inf],
        "squares": [0, 0],
        "first": [0, 0],
        "static_sum": [0, 0],
        "static": [[], []],
    }


@suite.export
def total(s=floats(batch, time)):
    return rf.reduce_sum(s, axis=time)


def test_very_long_rows(backend):
    assert suite.on(backend).total(s=[np.ones(200_001), np.ones(70_000)])["output"].tolist() == [200_001, 70_000]
