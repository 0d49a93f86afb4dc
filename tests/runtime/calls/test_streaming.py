"""State that a function hands back, and takes again."""

import gc
import pickle

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.runtime.devices import staging
from dimc.runtime.devices.hal import Device
from dimc.runtime.plans.queue import CommandQueue
from dimc.runtime.vulkan.queue import VulkanQueue
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, other, random_rows, time
from tools import cudasim

feat = rf.Dim(3, name="feat")
model = rf.Module()
model.table = rf.Parameter([feat])
suite = Suite(model)


@suite.export
def feed(heard=floats(batch, time, feat), chunk=floats(batch, other, feat)):
    heard, dim = rf.concat((heard, time), (chunk, other))
    return {"heard": heard, "sum": rf.reduce_sum(heard, axis=dim), "table": model.table}


@suite.export
def dense(x=floats(batch, rf.Dim(name="steps"), feat)):
    return x


@suite.export
def count(n=ints(batch, feat)):
    return n


@pytest.mark.parametrize("backend", ["numpy", "cpu"], indirect=True)
def test_state_goes_round_without_the_host(backend, monkeypatch):
    function = suite.on(backend).feed
    chunks = [random_rows(each, 3) for each in ([0, 0], [2, 0], [1, 5], [3, 3])]
    result = function(heard=chunks[0], chunk=chunks[0])
    moved = []
    for name in ("upload", "download"):
        original = getattr(Device, name)
        monkeypatch.setattr(
            Device, name, lambda self, x, dtype, move=original: moved.append(dtype) or move(self, x, dtype)
        )
    states = []
    for chunk in chunks[1:]:
        states.append(result := function(heard=result.on_device("heard"), chunk=chunk))
    assert moved.count("float32") == (0 if backend == "numpy" else 3)  # The chunks.
    whole = [np.concatenate(pieces) for pieces in zip(*chunks, strict=True)]
    assert_rows(result.rows("heard"), whole)
    assert_rows(result["sum"], [row.sum(0) for row in whole])
    assert_rows(states[0].rows("heard"), chunks[1])  # A later call leaves it as it was.


def test_state_goes_round_without_the_host_on_vulkan(vulkan, monkeypatch):
    function = suite.on("vulkan").feed
    heard = random_rows([20_000, 3], 3)
    chunks = [random_rows([2, 1], 3, seed=seed) for seed in range(8)]
    states = [function(heard=heard, chunk=chunks[0])]
    batches = []
    monkeypatch.setattr(staging, "execute", None)
    monkeypatch.setattr(VulkanQueue, "replay", lambda *given: batches.append(given[1]) or CommandQueue.replay(*given))
    for chunk in chunks[1:]:
        states.append(function(heard=states[-1].on_device("heard"), chunk=chunk))
    monkeypatch.undo()
    assert batches[-1].inbox_size + batches[-1].outbox_size < heard[0].nbytes / 10
    for count in (1, 5, 8):
        whole = [np.concatenate(pieces) for pieces in zip(heard, *chunks[:count], strict=True)]
        assert_rows(states[count - 1].rows("heard"), whole)


def test_state_goes_round_without_the_host_on_cuda(simulator):
    function = suite.on("cuda").feed
    heard = random_rows([20_000, 3], 3)
    chunks = [random_rows([2, 1], 3, seed=seed) for seed in range(8)]
    states = [function(heard=heard, chunk=chunks[0])]
    for chunk in chunks[1:]:
        with cudasim.recording() as log:
            states.append(function(heard=states[-1].on_device("heard"), chunk=chunk))
    assert sum(each["bytes"] for each in log.of("copy") if each["from"] != each["to"]) < heard[0].nbytes / 10
    for count in (1, 5, 8):
        whole = [np.concatenate(pieces) for pieces in zip(heard, *chunks[:count], strict=True)]
        assert_rows(states[count - 1].rows("heard"), whole)


def test_state_is_checked_like_any_input(backend):
    loaded = suite.on(backend)
    result = loaded.feed(heard=random_rows([2, 1], 3), chunk=random_rows([0, 0], 3))
    for call, message in [
        (lambda: loaded.feed(heard=result.on_device("sum"), chunk=[]), r"heard has shape \(2, 3\)"),
        (lambda: loaded.feed(heard=result.on_device("heard"), chunk=[]), "batch is 0 in chunk, but 2"),
        (lambda: loaded.dense(x=result.on_device("heard")), "steps has one size"),
        (lambda: loaded.count(n=result.on_device("sum")), "n must be int32, not float32"),
        (lambda: result.on_device("herd"), "did you mean 'heard'"),
    ]:
        with pytest.raises(dimc.DimcError, match=message):
            call()


def test_a_result_outlives_its_model_and_moves_to_another():
    rows = random_rows([2, 1], 3)
    result = load(dimc.compile(feed, weights=suite.weights)).feed(heard=rows, chunk=rows)
    gc.collect()
    assert np.array_equal(pickle.loads(pickle.dumps(result))["table"], suite.weights["table"])
    again = suite.on("numpy").feed(heard=result.on_device("heard"), chunk=rows)
    assert_rows(again.rows("heard"), [np.tile(row, (3, 1)) for row in rows])
