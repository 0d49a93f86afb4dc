"""Input as people have it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dimc
import dimc.frontend as rf
from dimc.runtime.devices.hal import Device, aligned_bytes
from tests.support.suite import Suite, batch, floats, ints, time

feat = rf.Dim(4, name="feat")
vocab = rf.Dim(5, name="vocab")
memory = rf.Module()
memory.kept = rf.Parameter([rf.Dim(2**15)])
suite = Suite(memory)


@suite.export
def forward(x=floats(batch, time, feat), ids=ints(batch, time, sparse_dim=vocab)):
    return rf.reduce_sum(x + rf.cast(ids, "float32"), axis=[time, feat])


@suite.export
def same(x=floats(*memory.kept.dims)):
    return {"same": x, "twice": x * 2, "kept": rf.copy(memory.kept)}


@suite.export
def keep(x=floats(*memory.kept.dims)):
    memory.kept.assign(x)
    return {}


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OnlyArray:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def placed(array, offset):
    copy = aligned_bytes(array.nbytes + offset)[offset:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    array = placed(array, 0)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "changed",
    [
        lambda array: array.astype(f"{array.dtype.kind}8"),
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: array.repeat(2, -1)[..., ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: placed(array, 0),
        lambda array: placed(array, 1),
        lambda array: [OnlyDlpack(row) for row in array] if array.ndim > 1 else array,
        *(np.asfortranarray, np.ndarray.tolist, read_only, OnlyDlpack, OnlyArray, memoryview),
    ],
)
def test_every_form_gives_the_same(changed):
    x = np.arange(80_000, dtype="float32").reshape(2, -1, 4) % 7
    ids = np.arange(20_000, dtype="int32").reshape(2, -1) % 5
    lengths = np.array([10_000, 3], "int32")
    result = suite.on("cpu").forward(x=changed(x), ids=changed(ids), time=changed(lengths))
    assert result["output"].tolist() == [x[0].sum() + 4 * ids[0].sum(), x[1, :3].sum() + 4 * ids[1, :3].sum()]


def test_a_value_that_does_not_fit_is_refused_unless_it_is_padding():
    x = np.array([[[1.0] * 4, [1e300] * 4]])
    ids = np.array([[1, 2**32 + 1]])
    assert suite.on("cpu").forward(x=x, ids=ids, time=[1])["output"] == [8]
    for inputs, message in [
        ({"x": x, "ids": [[1, 1]], "time": [2]}, "x holds 1e\\+300, which is too large for float32"),
        ({"x": [x[0, :1], x[0]], "ids": [[1], [1, 1]]}, "too large for float32"),
        ({"x": x * 0, "ids": ids, "time": [2]}, "ids holds 4294967297"),
    ]:
        with pytest.raises(dimc.DimcError, match=message):
            suite.on("cpu").forward(**inputs)


def test_an_aligned_array_is_not_copied_and_not_kept(monkeypatch):
    model = suite.on("cpu")
    x = placed(np.ones(2**15, "float32"), 0)
    model.keep(x=x)
    uploaded = []
    upload = Device.upload
    monkeypatch.setattr(
        Device, "upload", lambda self, array, dtype: uploaded.append(array) or upload(self, array, dtype)
    )
    result = model.same(x=x)
    x[:] = 5
    assert not any(np.shares_memory(array, x) for array in uploaded)
    assert [set(array) for array in result.values()] == [{1}, {2}, {1}]


scalars = st.none() | st.booleans() | st.integers() | st.integers(-1, 5) | st.floats() | st.text(max_size=2)
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
anything = st.recursive(scalars, st.lists, max_leaves=12) | arrays.arrays(arrays.scalar_dtypes(), shapes)


@given(st.dictionaries(st.sampled_from(["x", "ids", "time", "batch"]), anything, max_size=2))
def test_a_bad_call_is_a_clear_error(changes):
    inputs = {"x": np.ones((2, 3, 4)), "ids": np.ones((2, 3), int), "time": [3, 1]} | changes

    def outcome(backend):
        try:
            return suite.on(backend).forward(**inputs)["output"].shape
        except dimc.DimcError as error:
            return str(error)

    assert outcome("cpu") == outcome("numpy")
