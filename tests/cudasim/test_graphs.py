"""Captures and graphs: what they replay, and what they refuse."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.cudasim.support import HOPPER, alone
from tests.support.cuda_driver import THREAD_LOCAL, CudaError, call, create, driver, open_stream
from tools import cudasim

MODES = driver.CUstreamCaptureMode
PAGEABLE = np.zeros(4, np.int32)


class Counter:
    """Work that adds 1 to a pinned word, by way of the device."""

    def __init__(self, stream):
        self.stream = stream
        self.increment = stream.load(HOPPER, "increment")
        self.cell = stream.upload(np.zeros(4, np.int32))
        self.word = stream.pinned(1, np.int32)
        self.word[0] = 0

    def __call__(self):
        call("cuMemcpyHtoDAsync", self.cell, self.word.ctypes.data, 4, self.stream.handle)
        self.stream.launch(self.increment, 1, 1, self.cell, self.cell, 0, is_dependent=True)
        call("cuMemcpyDtoHAsync", self.word.ctypes.data, self.cell, 4, self.stream.handle)


@pytest.fixture
def counter(stream):
    return Counter(stream)


def on_another_thread(function):
    def run():
        with open_stream() as own:
            return function(own)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def test_a_capture_runs_nothing_and_each_replay_reads_pinned_memory_anew(stream, counter):
    with cudasim.recording() as log:
        graph = stream.capture(counter)
    assert log.events == []
    for start in (5, 20):
        counter.word[0] = start
        with cudasim.recording() as log:
            stream.replay(graph)
        assert counter.word[0] == start + 1
        assert [each["event"] for each in log.events] == ["graph", "copy", "launch", "copy", "sync"]
        assert log.graphs == [{"event": "graph", "nodes": 3, "launches": 1}]


def test_fills_and_copies_on_the_device_are_captured(stream):
    words = np.zeros(6, np.uint32)
    base = stream.upload(words)

    def work():
        call("cuMemsetD8Async", base, 1, 4, stream.handle)
        call("cuMemsetD16Async", base + 4, 2, 2, stream.handle)
        call("cuMemsetD32Async", base + 8, 3, 1, stream.handle)
        call("cuMemcpyDtoDAsync", base + 12, base, 12, stream.handle)

    graph = stream.capture(work)
    assert not stream.download(base, words).any()
    stream.replay(graph)
    assert stream.download(base, words).tolist() == [0x01010101, 0x00020002, 3] * 2


def test_a_stub_runs_and_logs_nothing(stream, counter):
    graph = stream.capture(counter)
    with cudasim.recording() as log, cudasim.stubbed():
        stream.replay(graph)
        stream.launch(counter.increment, 1, 1, counter.cell, counter.cell, 0)
        stream.wait()
    assert (log.events, stream.download(counter.cell, np.ones(1, np.int32))[0]) == ([], 0)
    stream.replay(graph)
    assert counter.word[0] == 1


@pytest.mark.parametrize(("setting", "printed"), [("1", "[0]\n"), ("0", "[12]\n")])
def test_the_environment_can_ask_for_the_stub(simulator, setting, printed):
    assert alone("from tests.cudasim.scenes import *\nprint(handed(0))", CUDASIM_STUB=setting).stdout == printed


@pytest.mark.parametrize("use", ["kernel", "fill", "copy"])
@pytest.mark.parametrize(("allocate", "free"), [("cuMemAlloc", "cuMemFree"), ("cuMemAllocHost", "cuMemFreeHost")])
def test_a_graph_does_not_keep_its_memory(stream, counter, capfd, allocate, free, use):
    address = create(allocate, 16)
    uses = {
        "kernel": lambda: stream.launch(counter.increment, 1, 1, address, counter.cell, 0),
        "fill": lambda: call("cuMemsetD8Async", address, 0, 16, stream.handle),
        "copy": lambda: call("cuMemcpyAsync", counter.cell, address, 16, stream.handle),
    }
    graph = stream.capture(uses[use])
    stream.replay(graph)
    call(free, address)
    successor = create(allocate, 16)  # It may get the same address.
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        stream.replay(graph)
    call(free, successor)
    assert f"uses memory at {address:#x} that has been freed" in capfd.readouterr().err


def test_a_graph_does_not_keep_its_modules(stream, counter):
    module = call("cuModuleLoadData", HOPPER.encode() + b"\0")
    increment = call("cuModuleGetFunction", module, b"increment")
    graph = stream.capture(lambda: stream.launch(increment, 1, 1, counter.cell, counter.cell, 0))
    stream.replay(graph)
    call("cuModuleUnload", module)
    with pytest.raises(CudaError, match="INVALID_HANDLE"):
        stream.replay(graph)


FORBIDDEN = {
    "cuMemAlloc": lambda c: [4],
    "cuMemFree": lambda c: [c.cell],
    "cuMemHostAlloc": lambda c: [4, 0],
    "cuMemFreeHost": lambda c: [c.word.ctypes.data],
    "cuMemHostRegister": lambda c: [PAGEABLE.ctypes.data, 4, 0],
    "cuMemcpyHtoD": lambda c: [c.cell, c.word.ctypes.data, 4],
    "cuMemcpyDtoH": lambda c: [c.word.ctypes.data, c.cell, 4],
    "cuMemcpyDtoD": lambda c: [c.cell, c.cell + 4, 4],
    "cuMemcpyHtoDAsync": lambda c: [c.cell, PAGEABLE.ctypes.data, 4, c.stream.handle],
    "cuMemcpyDtoHAsync": lambda c: [PAGEABLE.ctypes.data, c.cell, 4, c.stream.handle],
    "cuStreamSynchronize": lambda c: [c.stream.handle],
    "cuStreamQuery": lambda c: [c.stream.handle],
    "cuCtxSynchronize": lambda c: [],
    "cuModuleLoadData": lambda c: [HOPPER.encode() + b"\0"],
    "cuGraphLaunch": lambda c: [c.graph, c.stream.handle],
    "cuGraphExecDestroy": lambda c: [c.graph],
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_forbidden_call_fails_and_spoils_the_capture(stream, counter, name):
    counter.graph = stream.capture(counter)
    call("cuStreamBeginCapture", stream.handle, THREAD_LOCAL)
    with pytest.raises(CudaError, match="CAPTURE_UNSUPPORTED"):
        call(name, *FORBIDDEN[name](counter))
    with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
        counter()
    with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
        call("cuStreamEndCapture", stream.handle)
    stream.replay(stream.capture(counter))
    assert counter.word[0] == 1


@pytest.mark.parametrize(
    ("mode", "is_own", "is_allowed"),
    [("THREAD_LOCAL", False, True), ("GLOBAL", False, False), ("GLOBAL", True, False), ("RELAXED", True, True)],
)
def test_the_mode_says_who_may_allocate(stream, mode, is_own, is_allowed):
    def allocate(_):
        status, address = driver.cuMemAlloc(4)
        return not status and not driver.cuMemFree(address)[0]

    call("cuStreamBeginCapture", stream.handle, getattr(MODES, f"CU_STREAM_CAPTURE_MODE_{mode}"))
    has_allocated = allocate(stream) if is_own else on_another_thread(allocate)
    status, _ = driver.cuStreamEndCapture(stream.handle)
    assert (has_allocated, not status) == (is_allowed, is_allowed)


def test_no_thread_may_wait_for_the_context_or_end_the_capture_of_another(stream):
    call("cuStreamBeginCapture", stream.handle, THREAD_LOCAL)
    with pytest.raises(CudaError, match="CAPTURE_UNSUPPORTED"):
        on_another_thread(lambda _: call("cuCtxSynchronize"))
    with pytest.raises(CudaError, match="WRONG_THREAD"):
        on_another_thread(lambda _: call("cuStreamEndCapture", stream.handle))


def test_the_legacy_stream_spoils_only_the_capture_of_a_blocking_stream(stream, counter):
    def fill(_):
        call("cuMemsetD8Async", counter.cell, 0, 4, 0)

    stream.capture(lambda: on_another_thread(fill))
    blocking = call("cuStreamCreate", 0)
    call("cuStreamBeginCapture", blocking, THREAD_LOCAL)
    with pytest.raises(CudaError, match="CAPTURE_IMPLICIT"):
        on_another_thread(fill)
    with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
        call("cuStreamEndCapture", blocking)
    call("cuStreamDestroy", blocking)


def test_threads_capture_while_others_allocate_and_launch(simulator):
    all_capturing = threading.Barrier(4, timeout=60)

    def count(_):
        with open_stream() as own:
            counter = Counter(own)
            own.replay(own.capture(lambda: (counter(), all_capturing.wait())))
            for _ in range(50):
                own.upload(PAGEABLE)
                counter()
                own.replay(own.capture(counter))
            return int(counter.word[0])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [101] * 4
