"""Calls that would never end are stopped, and leave the model as it was."""

import mmap
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, batch, ints, load

model = rf.Module()
model.total = rf.Parameter([], "int32")
suite = Suite(model)
suite.weights = {"total": 0}
ENDLESS = 1


def steps_to(n):
    return rf.while_loop(lambda i: rf.reduce_any(i != n, axis=n.dims), lambda i: i + 2, 0)


@suite.export
def count(n=ints()):
    model.total.assign_add(1)
    model.total.assign_add(steps_to(n))
    return model.total


def test_a_timeout_stops_a_loop_and_changes_no_state(backend):
    assert_stops_and_changes_no_state(suite.on(backend).count)


def test_a_timeout_stops_a_loop_on_xla():
    assert_stops_and_changes_no_state(suite.on("xla").count)


def assert_stops_and_changes_no_state(function):
    before = function(n=0)["output"]
    with pytest.raises(dimc.CancelledError, match=r"timeout of 0\.1 s"), dimc.Cancellation(timeout=0.1):
        function(n=ENDLESS)
    assert function(n=10)["output"] == before + 11


def test_another_thread_cancels_a_running_call_and_a_waiting_one():
    function = suite.on("cpu").count
    running = dimc.Cancellation()
    waiting = dimc.Cancellation(timeout=0.3)

    def call(cancellation):
        with cancellation:
            function(n=ENDLESS)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(call, running)
        try:
            with pytest.raises(dimc.CancelledError, match="timeout"):
                call(waiting)
            assert not first.done()
        finally:
            running.cancel()
        with pytest.raises(dimc.CancelledError, match="was cancelled"):
            first.result()


def test_a_cancelled_block_refuses_later_calls_and_no_others():
    function = suite.on("cpu").count
    before = function(n=0)["output"]
    with dimc.Cancellation() as outer:
        outer.cancel()
        with pytest.raises(dimc.CancelledError), dimc.Cancellation(timeout=100):
            function(n=2)
    assert outer.cancelled
    assert function(n=0)["output"] == before + 1


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_bad_timeout(timeout):
    with pytest.raises(dimc.DimcError, match="timeout is a number of seconds"):
        dimc.Cancellation(timeout)


@pytest.mark.parametrize("target", ["cpu", "xla"])
def test_all_ranks_of_a_mesh_stop(target):
    export = dimc.export({"n": ints(batch)})(lambda n: steps_to(n))
    function = load(dimc.compile(export, target=target, mesh="all:2", layout="batch:all")).forward
    assert function(n=[2, 2])["output"] == 2
    cancellation = dimc.Cancellation()
    threading.Timer(0.2, cancellation.cancel).start()
    with pytest.raises(dimc.CancelledError), cancellation:
        function(n=[ENDLESS] * 2)
    assert function(n=[4, 4])["output"] == 4


CTRL_C = """
import os, signal, sys, threading, dimc
model = dimc.load(sys.argv[1])
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    model.count(n=1)
except KeyboardInterrupt:
    print(model.count(n=4)["output"])
"""


@pytest.mark.parametrize("target", ["cpu", "xla"])
def test_ctrl_c(target, tmp_path):
    dimc.compile(suite.exports, target=target, weights=suite.weights).save(tmp_path / "model.vmfb")
    finished = subprocess.run(
        [sys.executable, "-c", CTRL_C, tmp_path / "model.vmfb"],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A test runner may ignore it.
    )
    assert finished.stdout == "5\n"


def test_a_long_loop_takes_no_memory():
    """A leak of one fence in each step would come to 8 MB."""
    counter = suite.on("cpu")
    counter.count(n=2000)
    before = resident_bytes()
    counter.count(n=100_000)
    assert resident_bytes() - before < 2**21


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
