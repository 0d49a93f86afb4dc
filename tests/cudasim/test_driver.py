"""The simulator as a driver: its names, devices, contexts, modules and tensor maps."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cudasim.support import HOPPER, alone
from tests.support.cuda_driver import CudaError, call, context, create, driver, tensor_map
from tools import cudasim

pytestmark = pytest.mark.usefixtures("simulator")


def test_bindings_and_iree_share_one_driver_under_run():
    code = """
import iree.runtime as rt
from cuda.bindings import driver
device = rt.get_driver("cuda").create_default_device()
before = driver.cuMemGetInfo()[1]
kept = device.allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, 4096)
print(before - driver.cuMemGetInfo()[1])
del kept
"""
    command = ["env", "-u", "LD_LIBRARY_PATH", Path(cudasim.__file__).with_name("run"), sys.executable, "-c", code]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "4096\n"


@pytest.mark.parametrize(
    ("arch", "figures"), [("", "9 0 132 232448"), ("sm_90", "9 0 132 232448"), ("sm_80", "8 0 108 166912")]
)
def test_an_arch_has_its_limits(arch, figures):
    code = """
with open_stream() as stream:
    *figures, most = [call("cuDeviceGetAttribute", driver.CUdevice_attribute(each), 0) for each in (75, 76, 16, 97)]
    kernel = stream.load(".version 8.0 .target sm_80 .entry k() { ret; }", "k")
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    print(*figures, most, *(int(driver.cuFuncSetAttribute(kernel, limit, size)[0]) for size in (most, most + 1)))
"""
    assert alone(code, CUDASIM_ARCH=arch).stdout == f"{figures} 0 1\n"


def test_an_unknown_arch_is_named():
    assert "CUDASIM_ARCH is sm_70" in alone("call('cuInit', 0)", CUDASIM_ARCH="sm_70").stderr


@pytest.mark.parametrize(
    ("variables", "images"),
    [
        ({}, {"\x7fELF": 209, ".version 9.0 .target sm_90a": 0, ".version 9.1 .target sm_80": 222}),
        ({}, {".version 8.7 .target sm_100": 218, ".version 7.8 .target sm_90a": 218, ".version 7.0 .target sm_80": 0}),
        ({}, {".version 8.0 .target sm_90 .entry k() { wgmma.fence.sync.aligned; }": 218}),
        ({}, {".version 8.0 .target sm_80 .entry k() { griddepcontrol.wait; }": 218}),
        ({"CUDASIM_ARCH": "sm_80"}, {".version 8.0 .target sm_90a": 218, ".version 8.0 .target sm_80": 0}),
        ({"CUDASIM_VERSION": "12060"}, {".version 8.5 .target sm_80": 0, ".version 8.6 .target sm_80": 222}),
    ],
)
def test_a_module_must_suit_the_device_and_the_driver(variables, images):
    code = f"with context(): print([int(driver.cuModuleLoadData(each.encode())[0]) for each in {[*images]!r}])"
    assert alone(code, **variables).stdout == f"{[*images.values()]}\n"


def test_the_unversioned_symbols_refuse_a_primary_context():
    library = ctypes.CDLL("libcuda.so")
    with context():
        own = ctypes.c_void_p(create("cuCtxGetCurrent"))
        assert library.cuCtxPushCurrent(own) == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT
        assert (library.cuCtxPushCurrent_v2(own), library.cuCtxPopCurrent_v2(None)) == (0, 0)


def test_a_primary_context_ends_with_its_last_reference():
    code = """
call("cuInit", 0)
call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", 0))
steps = [("cuMemAlloc", 4), ("cuDevicePrimaryCtxRelease", 0)] * 2
print([int(getattr(driver, name)(argument)[0]) for name, argument in steps])
"""
    assert alone(code).stdout == "[0, 0, 709, 201]\n"


def test_copies_without_a_stream(stream):
    words = np.arange(4, dtype=np.int32)
    base = stream.upload(np.zeros(8, np.int32))
    call("cuMemcpyHtoD", base, words.ctypes.data, 16)
    call("cuMemcpyDtoD", base + 16, base + 8, 8)
    call("cuMemcpyDtoH", words.ctypes.data, base + 8, 16)
    assert words.tolist() == [2, 3, 2, 3]


def test_dynamic_shared_memory_needs_the_attribute(stream):
    kernel = stream.load(HOPPER, "increment")
    cell = stream.upload(np.zeros(4, np.int32))
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        stream.launch(kernel, 1, 1, cell, cell, 0, shared=2**16)
    call("cuFuncSetAttribute", kernel, driver.CUfunction_attribute(8), 2**16)
    stream.launch(kernel, 1, 1, cell, cell, 0, shared=2**16)
    assert stream.download(cell, np.zeros(1, np.int32))[0] == 1


@pytest.mark.parametrize(
    ("offset", "shape", "box", "swizzle", "rule"),
    [
        (8, (8, 64), (8, 64), 0, "not aligned to 16 bytes"),
        (0, (8, 60), (8, 64), 0, "a stride is no multiple of 16"),
        (0, (0, 64), (8, 64), 0, "a size is not 1 to"),
        (0, (8, 64), (257, 64), 0, "a side of the box"),
        (0, (8, 64), (8, 4), 0, "a row of the box is no multiple of 16"),
        (0, (8, 64), (8, 64), 2, "longer than the swizzle's span"),
        (0, (8, 64), (8, 64), 4, "no such mode"),
    ],
)
def test_a_tensor_map_is_checked(stream, capfd, offset, shape, box, swizzle, rule):
    address = stream.upload(np.zeros((8, 64), np.float16))
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        tensor_map(address + offset, np.zeros(shape, np.float16), box, swizzle)
    assert rule in capfd.readouterr().err


@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_map_chooses_its_fill_beside_a_plain_copy_and_a_negated_product(stream, fill):
    vector = np.float32([1, 2, 3, 4])
    got = np.ones(13, np.float32)
    source, target = stream.upload(vector), stream.upload(got)
    described = tensor_map(source, vector[:3], [8], fills_with_nan=np.isnan(fill))
    stream.launch(stream.load(HOPPER, "gathered"), 1, 128, described, target, source)
    np.testing.assert_array_equal(stream.download(target, got), [*[fill] * 4, 1, 2, 3, fill, *vector, -16])
