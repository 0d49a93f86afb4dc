"""What the simulator refuses, and what it counts."""

import ctypes
import functools
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.cudasim.support import alone, report_of
from tests.support.cuda_driver import CudaError, call, context, launch
from tools import cudasim

PTX = Path(__file__).with_name("faulty.ptx")
PRELUDE = f"""
run = functools.partial(launch, open({str(PTX)!r}).read())
def words(count=256): return np.zeros(count, np.int32)
"""
FAULTS = {
    "out-of-bounds read of 4 bytes at offset 256 in a device": "run('shifted', 2, 32, words(), words(64), 4)",
    "thread (31, 0, 0) of block (1, 0, 0)": "run('shifted', 2, 32, words(63), words(), 0)",
    "at offset -4 in a device allocation": "run('shifted', 1, 32, words(), words(), -4)",
    "misaligned read": "run('shifted', 1, 32, words(), words(), 2)",
    "near no live allocation": "with context(): call('cuMemFree', x := create('cuMemAlloc', 128))\n"
    "run('shifted', 1, 32, words(), x, 0)",
    "out-of-bounds write of 4 bytes at offset 256 in values": "run('reversed', 1, 64, words(), 1, 1)",
    "at offset 32 in depot": "run('indexed', 1, 1, words(), 32)",
    "overwrites what another warp read": "run('reversed', 1, 64, words(), 0, 0)",
    "reads what another warp wrote": "run('unguarded_sum', 2, 1, words())",
    "before the wait": "run('fetched', 1, 1, words(), 0)",
    "deadlock: other threads wait": "run('deadlock', 1, 64, words())",
    "dimension is 0": "run('deadlock', 0, 64, words())",
    "grid is too large": "run('deadlock', (1, 65536, 1), 64, words())",
    "block is too large": "run('deadlock', 1, 1025, words())",
    "shared memory exceeds": "run('deadlock', 1, 64, words(), shared=49153)",
    "differs from .reqntid": "run('wide', 1, 32, words())",
    "`wgmma.fence.sync.aligned;`": "launch('.version 8.0 .entry k() {\\nwgmma.fence.sync.aligned;\\n}', 'k', 1, 1)",
    "this thread has no context": "call('cuInit', 0); create('cuMemAlloc', 4)",
}


@pytest.fixture
def run(simulator):
    return functools.partial(launch, PTX.read_text())


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_reported(simulator, message):
    assert message in report_of(PRELUDE + FAULTS[message])


def test_the_host_cannot_follow_a_device_pointer(simulator):
    assert alone("with context(): ctypes.string_at(create('cuMemAlloc', 4), 4)").returncode == -signal.SIGSEGV


def test_the_faulty_kernels_can_be_right(run):
    assert run("reversed", 1, 64, np.zeros(64, np.int32), 1, 0).tolist() == [*range(63, -1, -1)]
    assert run("indexed", 1, 1, np.zeros(1, np.int32), 28).tolist() == [8]
    assert run("fetched", 1, 1, np.int32([1, 2, 3, 4]), 1).tolist() == [4, 2, 3, 4]


def test_a_recording_counts_the_work_of_its_block(run):
    x = np.arange(129, dtype=np.float32)
    run("shifted", 1, 32, np.zeros(32, np.float32), x, 0)
    with cudasim.recording() as log:
        y = run("shifted", 2, 64, np.zeros(128, np.float32), x, 4)
    np.testing.assert_array_equal(y, 2 * x[1:] + 1)
    (only,) = log.launches
    assert [only[key] for key in ("fp32_flops", "load_sectors", "store_sectors")] == [256, 20, 16]
    assert [each["bytes"] for each in log.allocations if each["place"] == "device"] == [512, 516]
    assert log.waits == 4  # For each copy.
    assert 0 < log.estimated_kernel_ms < log.estimated_ms
    assert "shifted" in log.report()


def test_a_sample_scales_the_counts_and_ends_with_its_block(run):
    x = np.ones(2**19, np.float32)
    with cudasim.recording(sample=4) as sampled:
        run("shifted", 2**11, 256, np.zeros_like(x), x, 0)
    assert [(each["blocks_run"], each["fp32_flops"]) for each in sampled.launches] == [(4, 2 * x.size)]
    assert (run("shifted", 2**11, 256, np.zeros_like(x), x, 0) == 3).all()


def test_a_host_range_is_registered_and_unregistered_once(simulator):
    buffer = ctypes.create_string_buffer(64)
    contents = ctypes.addressof(buffer)
    with context():
        call("cuMemHostRegister", contents, 64, 0)
        with pytest.raises(CudaError, match="712"):
            call("cuMemHostRegister", contents, 64, 0)
        call("cuMemHostUnregister", contents)
        with pytest.raises(CudaError, match="713"):
            call("cuMemHostUnregister", contents)
