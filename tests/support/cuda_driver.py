"""Just enough of the CUDA driver API to launch a kernel."""

import ctypes
from contextlib import contextmanager


class CudaError(Exception):
    pass


def call(name, *arguments):
    widened = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    if code := getattr(ctypes.CDLL("libcuda.so"), name)(*widened):
        raise CudaError(f"{name} returned {code}")


def create(name, *arguments):
    handle = ctypes.c_uint64()
    call(name, ctypes.byref(handle), *arguments)
    return handle.value


@contextmanager
def context():
    call("cuInit", 0)
    call("cuCtxPushCurrent", create("cuDevicePrimaryCtxRetain", 0))
    try:
        yield
    finally:
        create("cuCtxPopCurrent")


def launch(ptx, name, grid, block, *arguments, shared=0):
    """Arguments are integers, or buffers that are copied to the device and back. Returns the first."""
    with context():
        function = create("cuModuleGetFunction", create("cuModuleLoadDataEx", ptx.encode(), 0, 0, 0), name.encode())
        buffers = {}
        values = []
        for argument in arguments:
            if isinstance(argument, int):
                values.append(ctypes.c_int64(argument))
                continue
            size = memoryview(argument).nbytes
            pointer = create("cuMemAlloc", size)
            buffers[pointer] = (ctypes.c_char * size).from_buffer(argument)
            call("cuMemcpyHtoDAsync", pointer, buffers[pointer], size, 0)
            values.append(ctypes.c_int64(pointer))
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        grid = grid if isinstance(grid, tuple) else (grid, 1, 1)
        call("cuLaunchKernel", function, *grid, block, 1, 1, shared, 0, table, 0)
        for pointer, contents in buffers.items():
            call("cuMemHostRegister", contents, len(contents), 0)
            call("cuMemcpyAsync", contents, pointer, len(contents), 0)
            call("cuMemHostUnregister", contents)
            call("cuMemFree", pointer)
    return arguments[0]
