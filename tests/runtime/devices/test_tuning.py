"""What the runtime asks of Linux."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.runtime.devices.discovery import open_device
from dimc.runtime.devices.tuning import without_preempting
from dimc.targets import find_target
from tests.support.suite import floats, load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's calls")


@pytest.mark.parametrize(("own", "inside"), [("SCHED_OTHER", "SCHED_BATCH"), ("SCHED_IDLE", "SCHED_IDLE")])
def test_the_callers_policy_comes_back_even_after_an_error(own, inside):
    seen = []

    def failing():
        seen.append(os.sched_getscheduler(0))
        raise KeyError

    def caller():
        os.sched_setscheduler(0, getattr(os, own), os.sched_param(0))
        with pytest.raises(KeyError):
            without_preempting(failing)
        seen.append(os.sched_getscheduler(0))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(caller).result()
    assert seen == [getattr(os, inside), getattr(os, own)]


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this kernel has no huge pages")
def test_a_calls_work_may_lie_in_huge_pages():
    device = open_device(find_target("cpu", None).info, None, 5).handle
    size = 2**24
    steps = device.create_semaphore(0)
    buffer = device.queue_alloca(size, [(steps, 0)], [(steps, 1)])
    steps.wait(1)
    address = buffer.map().asarray([size], np.dtype("uint8"))[size // 2 :].ctypes.data
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, end, flags in regions if int(start, 16) <= address < int(end, 16))
    assert "hg" in flags.split()


def test_an_allocation_beyond_the_pool_is_offered_huge_pages():
    steps = rf.Dim(name="steps")

    def doubled(x):
        return x * 2

    built = load(dimc.compile(dimc.export({"x": floats(steps)})(doubled)))
    with mock.patch("dimc.runtime.devices.tuning._ask_for_huge_pages") as asking:
        assert built.doubled(x=np.ones(2**22, "float32"))["output"].min() == 2
        assert not asking.called
        assert built.doubled(x=np.ones(2**25, "float32"))["output"].min() == 2
        assert asking.call_args.args[0].byte_length() == 2**27
