"""Tensors that another library holds on the GPU go in and come out without passing through the host."""

import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.errors import DimcError
from tests.support import cuda_driver
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, random_rows, time
from tools import cudasim

pytestmark = pytest.mark.thorough
feat = rf.Dim(1000, name="feat")
suite = Suite()
POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# As dlpack.h lays out a DLTensor.
HEADER = np.dtype([("data", "u8"), ("device", "i4", 2), ("rank", "i4"), ("type", "u1", 4), ("shape", "u8")])


@suite.export
def double(x=floats(batch, time, feat)):
    return x * 2


@suite.export
def choose(ids=ints(batch, time), keep=dimc.Spec([batch, time], "bool")):
    return {"ids": rf.where(keep, ids, -1), "odd": ids % 2 == 1, "half": rf.cast(ids, "bfloat16")}


def header_of(capsule):
    return np.frombuffer((ctypes.c_char * HEADER.itemsize).from_address(POINTER(capsule, b"dltensor")), HEADER)


class GpuTensor:
    """Stands for a tensor of PyTorch's: a view of a contiguous array that lies on the device."""

    def __init__(self, stream, array, view=lambda whole: whole):
        self.is_bfloat = array.dtype == ml_dtypes.bfloat16
        whole = np.ascontiguousarray(array.view("uint16") if self.is_bfloat else array)
        self.part = view(whole)
        self.address = stream.upload(whole) + self.part.ctypes.data - whole.ctypes.data if whole.size else 0
        self.streams = []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.streams.append(stream)
        capsule = self.part.__dlpack__()
        header = header_of(capsule)
        header["data"] = self.address
        header["device"] = 2, 0
        if self.is_bfloat:
            header["type"][0, 0] = 4
        return capsule


def contents(stream, capsule, dtype):
    (header,) = header_of(capsule)
    assert header["device"].tolist() == [2, 0]
    assert header["type"][1] == 8 * np.dtype(dtype).itemsize
    shape = (ctypes.c_int64 * header["rank"]).from_address(int(header["shape"]))
    return stream.download(int(header["data"]), np.empty([*shape], dtype))


@pytest.fixture
def stream(cuda):
    with cuda_driver.open_stream() as opened:
        yield opened


def bytes_across_the_bus(log):
    return sum(each["bytes"] for each in log.of("copy") if {each["from"], each["to"]} != {"device"})


def test_a_tensor_goes_in_and_comes_out_on_the_device(simulator, stream):
    model = load(dimc.compile(double, target="cuda"))
    (x,) = random_rows([3], 20, 1000)
    given = GpuTensor(stream, x)
    for _ in range(3):
        with cudasim.recording() as log:
            capsule = model.double(x=given, time=[20, 20, 20]).on_device("output").__dlpack__(stream=stream.handle)
        assert bytes_across_the_bus(log) < 4096
    assert given.streams == [1] * 3
    del model
    gc.collect()
    np.testing.assert_array_equal(contents(stream, capsule, "float32"), x * 2)
    before = cudasim.device_bytes()
    del capsule
    assert before - cudasim.device_bytes() >= x.nbytes


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16, "float64"])
def test_any_strides_and_types(stream, backend, dtype):
    def view(whole):
        return whole[::-1, 1::2].swapaxes(0, 1)

    x = random_rows([3], 5, 1000)[0].astype(dtype)
    lengths = GpuTensor(stream, np.int64([3, 1]))
    result = suite.on(backend).double(x=GpuTensor(stream, x, view), time=lengths)
    assert_rows(result.rows("output"), [view(x)[0].astype("float32") * 2, view(x)[1, :1].astype("float32") * 2], 0)


def test_a_list_of_rows(stream):
    rows = random_rows([3, 0, 17], 1000)
    result = suite.on("cuda").double(x=[GpuTensor(stream, row) for row in rows])
    assert_rows(result.rows("output"), [row * 2 for row in rows], 0)
    with pytest.raises(DimcError, match="row 1 of x has shape"):
        suite.on("cuda").double(x=[GpuTensor(stream, row) for row in (rows[0], rows[2][:, :9])])


def test_integers_are_narrowed_if_they_fit(stream):
    ids = GpuTensor(stream, np.int64([[1, -2, 3], [4, 5, 2**40]]))
    keep = GpuTensor(stream, np.bool([[1, 1, 0], [0, 1, 1]]))
    model = suite.on("cuda")
    for lengths, given in (([3, 2], ids), ([3, 2], GpuTensor(stream, np.int64([[1, -2, 3], [4, 5, 6]])))):
        result = model.choose(ids=given, keep=keep, time=lengths)
        assert result["ids"].tolist() == [[1, -2, -1], [-1, 5, 0]]
    with pytest.raises(DimcError, match=f"ids holds {2**40}"):
        model.choose(ids=ids, keep=keep, time=[3, 3])
    with pytest.raises(DimcError, match="x must be float32, not int64"):
        model.double(x=ids, time=[3, 3])


def test_results_of_every_type_before_and_after_a_later_call(stream):
    model = suite.on("cuda")
    results = [model.choose(ids=[[1, 2, 3], [5]], keep=[[True] * 3, [True]]) for _ in range(2)]
    for result in results:
        odd, half = (result.on_device(name).__dlpack__() for name in ("odd", "half"))
        assert contents(stream, odd, "bool").tolist() == [[True, False, True], [True, False, False]]
        assert contents(stream, half, ml_dtypes.bfloat16).tolist() == [[1, 2, 3], [5, 0, 0]]
        assert header_of(half)["type"][0, 0] == 4


def test_a_result_on_the_host_is_exported_there():
    result = suite.on("cpu").choose(ids=[[1, 2]], keep=[[True, False]])
    assert np.from_dlpack(result.on_device("ids")).tolist() == [[1, -1]]


def test_a_large_input_is_not_staged(simulator):
    (x,) = random_rows([3], 390, 1000)
    with cudasim.recording() as log:
        result = suite.on("cuda").double(x=x, time=[390] * 3)
    uploads = [(each["from"], each["bytes"]) for each in log.of("copy") if each["to"] == "device" != each["from"]]
    assert [each for each in uploads if each[1] > 4096] == [("host", x.nbytes)]
    np.testing.assert_array_equal(result["output"], x * 2)
