"""What the runtime asks of Linux on behalf of IREE's threads and memory. None of it changes a result."""

import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dimc.runtime.devices.callbacks import Callbacks

_SLAB_BYTES = 2**26
_HUGE_PAGE = 2**21


def without_preempting(call: Callable[..., object], *arguments: object) -> None:
    """Make a call that waits for IREE's workers.

    The worker that wakes the caller has yet to set a flag, for which the caller then spins. If the caller took that
    worker's core, it would spin for a whole time slice. A thread under SCHED_BATCH never takes a core when it wakes.
    """
    is_switched = _switch_policy(os.SCHED_OTHER, os.SCHED_BATCH) if sys.platform == "linux" else False
    try:
        call(*arguments)
    finally:
        if is_switched:
            _switch_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _switch_policy(old: int, new: int) -> bool:
    try:
        if is_old := os.sched_getscheduler(0) == old:
            os.sched_setscheduler(0, new, os.sched_param(0))
    except OSError:
        return False
    return is_old


def use_huge_pages(device: Any) -> None:
    """Ask for huge pages for the first slab of a CPU device's pool, where most calls keep all of their work.

    The slab's start keeps small pages, so that a small model takes no more memory.
    """
    if sys.platform != "linux":
        return
    steps = device.create_semaphore(0)
    size = _SLAB_BYTES - _HUGE_PAGE
    slab = device.queue_alloca(size, [(steps, 0)], [(steps, 1)])
    steps.wait(1)
    _ask_for_huge_pages(slab)
    device.queue_dealloca(slab, [(steps, 1)], [(steps, 2)])
    steps.wait(2)


def _ask_for_huge_pages(buffer: Any) -> None:
    size = buffer.byte_length()
    address: int = buffer.map().asarray([size], np.dtype(np.uint8)).ctypes.data
    start = address + -address % _HUGE_PAGE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size - _HUGE_PAGE), mmap.MADV_HUGEPAGE)


def memory_module(callbacks: Callbacks) -> Any:
    """Make the module that a CPU artifact calls for each allocation beyond the pool, to ask for huge pages.

    Faulting small pages in can take as long as the matrix product that fills them.
    """

    def advise(buffer: Any) -> None:
        if sys.platform == "linux":
            _ask_for_huge_pages(buffer)

    return callbacks.memory_module(advise)


@contextmanager
def taming_spinners() -> Iterator[None]:
    """Lower the priority of the threads with which IREE waits for a device.

    On lavapipe they spin for as long as it is open.
    """
    tasks = Path("/proc/self/task")
    before = set(tasks.glob("*"))
    yield
    time.sleep(0.02)  # By then the other new threads sleep.
    for task in set(tasks.glob("*")) - before:
        with suppress(OSError):
            if "State:\tR" in (task / "status").read_text():
                os.setpriority(os.PRIO_PROCESS, int(task.name), 12)
