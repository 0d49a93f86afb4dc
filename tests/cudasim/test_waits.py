"""Kernels that do not wait for earlier kernels, for their own asynchronous work, or for other warps."""

import pytest

from tests.cudasim import scenes
from tests.cudasim.support import report_of

pytestmark = pytest.mark.usefixtures("simulator")
FAULTS = {
    "chain((1, 0, 0), (2, 1, 1))": "before its griddepcontrol.wait, what a kernel of the graph writes, at offset 16",
    "chain((1, 0, 0), (2, 0, 0), (3, 1, 1))": "before its griddepcontrol.wait, what a kernel of the graph writes",
    "chain((2, 1, 1), (1, 0, 0))": "before its griddepcontrol.wait, what a kernel of the graph writes",
    "chain((1, 0, 0), (2, 1, 1), is_captured=False)": "griddepcontrol.wait, what a kernel that it may overlap writes",
    "chain((1, 0, 0), (2, 1, 2))": "writes global memory before its griddepcontrol.wait",
    "boxed(0, is_dependent=True)": "writes global memory before its griddepcontrol.wait",
    "ones(1)": "uses a result of wgmma before the wait for it",
    "ones(2)": "uses a result of wgmma before the wait for it",
    "ones(3)": "uses a result of wgmma before the wait for it",
    "ones(4)": "overwrites what a wgmma or a bulk store reads, before the wait for it",
    "ones(5)": "overwrites what a wgmma or a bulk store reads, before the wait for it",
    "ones(6)": "not all 4 warps of the warpgroup take part",
    "boxed(1)": "in box: the thread reads what an asynchronous copy brings, before the wait for it",
    "boxed(2)": "deadlock: the arrivals or bytes that the barrier expects never come",
    "boxed(3)": "overwrites what a wgmma or a bulk store reads, before the wait for it",
    "boxed(4)": "in a device allocation: the thread reads what an asynchronous copy brings, before the wait for it",
    "boxed(5)": "gives up its shared memory, before the wait for this bulk store",
    "boxed(6)": "another warp initialised the mbarrier, with no barrier between",
    "handed(1)": "offset 0 in values: the thread reads what another warp wrote",
    "handed(2)": "offset 4 in values: the thread reads what another warp wrote",
    "handed(3)": "deadlock: the arrivals or bytes that the barrier expects never come",
}


@pytest.mark.parametrize("scene", FAULTS)
def test_a_missing_wait_is_reported(scene):
    assert FAULTS[scene] in report_of(f"from tests.cudasim.scenes import *\n{scene}")


def test_the_kernels_are_right_without_their_flaws():
    assert scenes.ones(0) == [16] * 128
    assert scenes.boxed(0) == [*range(1, 65)]
    assert scenes.handed(0) == [12]


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_dependent_kernel_may_read_early_what_no_kernel_writes(is_captured):
    assert scenes.chain((1, 0, 1), (2, 1, 0), is_captured=is_captured) == [10, 11, 12, 0]
    assert scenes.chain((1, 0, 0), (2, 3, 1), is_captured=is_captured) == [10, 11, 1, 0]


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_kernel_without_the_attribute_need_not_wait(is_captured):
    assert scenes.chain((1, 0, 2), (2, 1, 1), is_captured=is_captured, is_dependent=False) == [10, 11, 12, 0]
