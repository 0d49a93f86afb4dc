"""Just enough of the CUDA driver API to launch kernels. cuda-bindings picks the current version of each entry point."""

import ctypes
import functools
from contextlib import ExitStack, contextmanager

import numpy as np
from cuda.bindings import driver

THREAD_LOCAL = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_ELEMENT_TYPES = {"uint8": 0, "int32": 3, "float16": 6, "float32": 7, "bfloat16": 9}


class CudaError(Exception):
    pass


def call(name, *arguments):
    """Returns the entry point's result, or a list if it has several."""
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{name} returned {status.name} ({int(status)})")
    return results[0] if len(results) == 1 else results


def create(name, *arguments):
    """Returns a handle or an address as an integer."""
    return int(call(name, *arguments))


@functools.cache
def _primary_context():
    """It is never released, since the last release would reset the device."""
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", 0)


@contextmanager
def context():
    call("cuCtxPushCurrent", _primary_context())
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def tensor_map(address, array, box, swizzle=0, fills_with_nan=False):
    """A kernel's argument that describes the array's copy at the address."""
    encoded = call(
        "cuTensorMapEncodeTiled",
        driver.CUtensorMapDataType(_ELEMENT_TYPES[array.dtype.name]),
        array.ndim,
        address,
        [*map(driver.cuuint64_t, reversed(array.shape))],
        [*map(driver.cuuint64_t, reversed(array.strides[:-1] or [0]))],
        [*map(driver.cuuint32_t, reversed(box))],
        [driver.cuuint32_t(1)] * array.ndim,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill(int(fills_with_nan)),
    )
    return (ctypes.c_char * 128).from_buffer_copy(ctypes.string_at(encoded.getPtr(), 128))


class Stream:
    """A stream of the current context, with memory and kernels that last until `close`."""

    def __init__(self):
        self.handle = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._cleanup = ExitStack()
        self._cleanup.callback(call, "cuStreamDestroy", self.handle)

    def close(self):
        self._cleanup.close()

    def wait(self):
        call("cuStreamSynchronize", self.handle)

    def upload(self, array):
        """Returns the address of a copy on the device."""
        array = np.ascontiguousarray(array)
        address = create("cuMemAlloc", array.nbytes)
        self._cleanup.callback(call, "cuMemFree", address)
        call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.handle)
        self.wait()
        return address

    def download(self, address, array):
        """Fills the array, and returns it."""
        call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.handle)
        self.wait()
        return array

    def pinned(self, count, dtype):
        size = count * np.dtype(dtype).itemsize
        address = create("cuMemHostAlloc", size, 0)
        self._cleanup.callback(call, "cuMemFreeHost", address)
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)

    def load(self, ptx, name):
        module = call("cuModuleLoadData", ptx.encode() + b"\0")
        self._cleanup.callback(call, "cuModuleUnload", module)
        return call("cuModuleGetFunction", module, name.encode())

    def launch(self, function, grid, block, *arguments, shared=0, is_dependent=False):
        """An argument is an integer, or a ctypes value."""
        values = [ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid if isinstance(grid, tuple) else (grid, 1, 1)
        config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
        config.sharedMemBytes = shared
        config.hStream = self.handle
        config.attrs = [overlap]
        config.numAttrs = int(is_dependent)
        call("cuLaunchKernelEx", config, function, ctypes.addressof(table), 0)

    def capture(self, work):
        """Returns a graph, ready to replay, of what `work` puts into the stream."""
        call("cuStreamBeginCapture", self.handle, THREAD_LOCAL)
        try:
            work()
        except BaseException:
            driver.cuStreamEndCapture(self.handle)
            raise
        graph = call("cuStreamEndCapture", self.handle)
        instance = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        self._cleanup.callback(call, "cuGraphExecDestroy", instance)
        return instance

    def replay(self, graph):
        call("cuGraphLaunch", graph, self.handle)
        self.wait()


@contextmanager
def open_stream():
    with context():
        stream = Stream()
        try:
            yield stream
        finally:
            stream.close()


def launch(ptx, name, grid, block, *arguments, shared=0):
    """Arguments are integers, or arrays that are copied to the device and back. Returns the first."""
    with open_stream() as stream:
        values = [each if isinstance(each, int) else stream.upload(each) for each in arguments]
        stream.launch(stream.load(ptx, name), grid, block, *values, shared=shared)
        for argument, value in zip(arguments, values, strict=True):
            if not isinstance(argument, int):
                stream.download(value, argument)
    return arguments[0]
