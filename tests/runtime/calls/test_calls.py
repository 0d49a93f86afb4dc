"""The forms that inputs may take, and one clear error for each that they may not."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.runtime.sessions.inlining import InlineHeuristic
from tests.support.suite import Suite, assert_rows, batch, floats, ints

time = rf.Dim(name="time", over=batch, max=6)
feat = rf.Dim(2, name="feat")
vocab = rf.Dim(10, name="vocab")
suite = Suite()


@suite.export
def forward(x=floats(time, batch, feat), ids=ints(batch, time, sparse_dim=vocab), scale=floats()):
    return {"frames": (x + ids) * scale, "count": time.get_size_tensor(), "scale": scale}


X = [[[1, 2], [3, 4]], [[5, 6]]]
IDS = [[1, 2], [3]]
PADDED_X = np.array([[[1, 2], [5, 6]], [[3, 4], [np.nan, np.nan]]], "float32")
PADDED_IDS = np.array([[1, 2, -1], [3, 10**9, 10**9]], "int32")
GOOD = {"x": X, "ids": IDS, "scale": 2}
PADDED = {"x": PADDED_X, "ids": PADDED_IDS, "time": [2, 1], "scale": 2.0}


@pytest.mark.parametrize(
    "inputs",
    [
        GOOD,
        PADDED,
        GOOD | {"time": [2, 1]},
        GOOD | {"ids": PADDED_IDS},
        GOOD | {"x": tuple(np.array(row, "float64") for row in X), "ids": [np.array(row, "uint8") for row in IDS]},
        PADDED | {"x": np.asfortranarray(PADDED_X.astype(">f4")), "time": np.array([2, 1], "uint64")},
        PADDED | {"ids": [[1, 2], [3, 2**40]], "x": PADDED_X.tolist(), "scale": np.float32(2)},
    ],
)
def test_forms_of_input(backend, inputs):
    result = suite.on(backend).forward(**inputs)
    assert result["frames"].tolist() == [[[4, 6], [16, 18]], [[10, 12], [0, 0]]]
    assert_rows(result.rows("frames"), [[[4, 6], [10, 12]], [[16, 18]]])
    assert (result.lengths("frames").tolist(), result.rows("count"), result["scale"].shape) == ([2, 1], [2, 1], ())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (GOOD | {"idz": IDS}, r"no input 'idz' \(did you mean 'ids'\?\)"),
        ({"x": X, "scale": 1}, r"needs the input ids: int32\[batch, time\] -> vocab=10"),
        ({"x": PADDED_X, "ids": PADDED_IDS, "scale": 1}, r"pass them as time=\[...\], or pass x as a list of rows"),
        (GOOD | {"x": [[[1, 2, 3]], [[5, 6]]]}, r"row 0 of x has shape \(1, 3\), but its dims are \[time, feat=2\]"),
        (PADDED | {"x": PADDED_X[0]}, r"x has shape \(2, 2\), but its dims are \[time, batch, feat=2\]"),
        (GOOD | {"scale": [1, 2]}, r"scale has shape \(2,\)"),
        (GOOD | {"ids": [[1, 2]]}, "batch is 1 in ids, but 2 in x"),
        (GOOD | {"ids": [[1], [3]]}, r"lengths of time are \[1 1\] in the rows of ids, but \[2 1\] in the rows of x"),
        (GOOD | {"ids": [[1.0, 2.0], [3.0]]}, "row 0 of ids must be int32, not float64"),
        (PADDED | {"x": np.zeros((2, 2, 2), "int16")}, "x must be float32, not int16"),
        (PADDED | {"x": PADDED_X.astype(complex)}, "x must be float32, not complex128"),
        (GOOD | {"scale": "2"}, "scale must be float32"),
        (GOOD | {"x": None}, "x must be float32"),
        (GOOD | {"x": [[[1, 2], [3]], [[5, 6]]]}, "row 0 of x is not an array of numbers"),
        (PADDED | {"time": [2, 1, 1]}, "batch is 3 in time"),
        (PADDED | {"time": [2.0, 1.0]}, "time must be int32"),
        (PADDED | {"time": np.array([2, -1], "int32")}, "a length of time is -1"),
        (PADDED | {"time": np.array([3, 1], "int32")}, "a length of time is 3, but x is only 2 wide"),
        (PADDED | {"time": [2**32 + 2, 1]}, "above its max of 6"),
        ({"x": [np.zeros((7, 2))], "ids": [[0] * 7], "scale": 1}, "a length of time is 7, above its max of 6"),
        (PADDED | {"time": np.array([2, 2], "int32")}, r"ids holds 1000000000, which is outside vocab=10 \(0 to 9\)"),
        (GOOD | {"ids": [[1, -1], [3]]}, "ids holds -1"),
        (GOOD | {"ids": [[1, 2**32], [3]]}, "ids holds 4294967296"),
    ],
)
def test_bad_input(backend, inputs, message):
    with pytest.raises(dimc.DimcError, match=message):
        suite.on(backend).forward(**inputs)
    assert suite.on(backend).forward(**GOOD)["count"].tolist() == [2, 1]


def test_wrong_names_and_positional_inputs(backend):
    model = suite.on(backend)
    result = model.forward(**GOOD)
    assert (list(model), hasattr(model, "backward"), "frame" in result) == (["forward"], False, False)
    for call, message in [
        (lambda: model.forwards, "did you mean 'forward'"),
        (lambda: model.forward(X), r"by name: forward\(x=..., ids=..., scale=...\)"),
        (lambda: result["frame"], "did you mean 'frames'"),
        (lambda: result.lengths("count"), "has no ragged dim"),
        (lambda: result.rows("scale"), "no one dim of rows"),
    ]:
        with pytest.raises(dimc.DimcError, match=message):
            call()


def test_calls_from_several_threads(backend):
    function = suite.on(backend).forward
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: function(**GOOD | {"scale": scale})["frames"][0, 0, 0], range(100)))
    assert results == list(range(0, 200, 2))


def test_only_calls_like_quick_ones_are_expected_to_be_quick():
    heuristic = InlineHeuristic()
    for _ in range(16):
        assert not heuristic.expects_quick(10)
        heuristic.note(10, 1e-5)
    heuristic.note(10**6, 1.0)
    assert heuristic.expects_quick(10)
    assert not heuristic.expects_quick(11)
    heuristic.note(5, 1.0)
    assert not heuristic.expects_quick(5)
