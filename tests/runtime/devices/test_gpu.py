"""The runtime on a GPU: threads, transfers, memory and errors. The simulator's log shows what CUDA is asked for."""

import functools
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.format.manifest import TargetInfo
from dimc.runtime import artifact as artifacts
from dimc.runtime.devices import discovery as devices
from dimc.runtime.devices import staging
from dimc.runtime.devices import vulkan as vulkan_runtime
from tests.support.cuda_driver import context, create
from tests.support.suite import Suite, assert_rows, batch, floats, load, other, random_rows, time
from tools import cudasim
from tools.cudasim.build import library

pytestmark = pytest.mark.thorough
MIB = 2**20
feat = rf.Dim(4, name="feat")
counter = rf.Module()
counter.total = rf.Parameter([feat])
suite = Suite(counter)
gpus = pytest.mark.parametrize("backend", ["vulkan", "cuda"], indirect=True)


@suite.export
def mixed(x=floats(batch, time, feat), y=floats(batch, other)):
    positive, _ = rf.masked_select(y, mask=y > 0, dims=[other])
    return {"twice": x * 2, "sums": rf.reduce_sum(x, axis=time), "positive": positive}


@suite.export
def same(x=floats(batch)):
    return x


@suite.export
def outer(x=floats(batch), y=floats(rf.Dim(name="columns"))):
    return rf.combine_bc(x, "mul", y)


@suite.export
def add(x=floats(feat)):
    counter.total.assign_add(x)
    return counter.total


@functools.cache
def compiled(target):
    return dimc.compile(suite.exports, target=target, weights=suite.weights)


@pytest.fixture
def model(cuda):
    """Loading empties the cache."""
    return load(compiled("cuda"))


@pytest.fixture
def path(cuda, tmp_path):
    compiled("cuda").save(tmp_path / "model.vmfb")
    return tmp_path / "model.vmfb"


def inputs(seed=0):
    return {"x": random_rows([3, 0, 5], 4, seed=seed), "y": random_rows([4, 2, 7], seed=seed)}


def check_mixed(result, x, y):
    assert_rows(result.rows("twice"), [row * 2 for row in x])
    assert_rows(result["sums"], [row.sum(0) for row in x])
    assert_rows(result.rows("positive"), [row[row > 0] for row in y])


def check_same(model, size):
    x = np.arange(size // 4, dtype=np.float32)
    assert np.array_equal(model.same(x=x)["output"], x)


def on_a_new_thread(function, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


def run_script(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)


@gpus
def test_each_step_may_run_on_another_thread(backend, tmp_path, capfd):
    model = on_a_new_thread(load, compiled(backend))
    result = on_a_new_thread(model.mixed, **inputs())
    on_a_new_thread(check_mixed, result, **inputs())
    on_a_new_thread(dimc.save_state, model, tmp_path / "state")
    on_a_new_thread(model.add, x=np.ones(4))
    on_a_new_thread(dimc.restore_state, model, tmp_path / "state")
    assert_rows(model.add(x=np.ones(4))["output"], suite.weights["total"] + 1)
    last = [model, result]
    del model, result
    on_a_new_thread(last.clear)
    assert "cudasim" not in capfd.readouterr().err


@gpus
def test_models_share_a_device_between_threads(backend):
    models = [load(compiled(backend)) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: models[seed % 2].mixed(**inputs(seed)), range(12)))
        # No buffer has been used again while its result lived.
        list(pool.map(lambda seed: check_mixed(results[seed], **inputs(seed)), range(12)))


def test_the_batcher_merges_requests(model):
    with dimc.Batcher(model.mixed, max_delay=60) as batcher:
        futures = [batcher.submit(**inputs(seed)) for seed in range(3)]
    for seed, future in enumerate(futures):
        check_mixed(future.result(), **inputs(seed))
    assert batcher.calls == 1


def test_a_thread_keeps_its_own_context(path):
    def use():
        check_mixed(dimc.load(path).mixed(**inputs()), **inputs())
        gc.collect()
        return create("cuCtxGetCurrent")

    assert on_a_new_thread(use) == 0
    with context():
        own = create("cuCtxGetCurrent")
        assert use() == own


def test_each_model_allocates_on_its_own_gpu(path):
    code = """
import sys, dimc
from tools import cudasim
models = [dimc.load(sys.argv[1], device=f"cuda:{number}") for number in range(2)]
x = [1.0, 2.0]
for model in models:
    with cudasim.recording() as log:
        x = model.same(x=x).on_device("output")
    print({each["device"] for each in log.allocations if each["place"] == "device"})
print(x.__array__())
"""
    finished = run_script(code, path, CUDASIM_DEVICES="2")
    assert (finished.stdout, finished.stderr) == ("{0}\n{1}\n[1. 2.]\n", "")


def test_a_repeated_call_allocates_nothing(model):
    check_mixed(model.mixed(**inputs()), **inputs())
    with cudasim.recording() as log:
        for _ in range(5):
            check_mixed(model.mixed(**inputs()), **inputs())
    assert log.launches
    assert log.of("allocate", "free") == []


def test_a_call_of_nearly_the_same_size_allocates_nothing(model):
    check_same(model, MIB)
    with cudasim.recording() as log:
        check_same(model, MIB - 50_000)
    assert log.transfers
    assert log.allocations == []


def test_all_arguments_cost_one_wait_and_all_results_another(model):
    with cudasim.recording() as call:
        result = model.mixed(**inputs())
    with cudasim.recording() as reading:
        check_mixed(result, **inputs())
    first = [each.get("from", each["event"]) for each in call.of("copy", "launch", "sync")][:5]
    assert first == [*["pinned"] * 4, "sync"]
    assert [each["to"] for each in reading.transfers] == ["pinned"] * 5
    assert reading.waits == 1
    assert "write-combined" not in {each.get("to") for each in call.transfers}


def test_a_large_output_stays_on_the_device_until_it_is_read(model):
    result = model.mixed(x=random_rows([5000], 4), y=random_rows([3]))
    with cudasim.recording() as log:
        result["sums"]
    assert 0 < sum(each["bytes"] for each in log.transfers) < 100


@gpus
def test_transfers_larger_than_the_staging_buffer(backend, monkeypatch):
    model = load(compiled(backend))
    monkeypatch.setattr(staging, "_MOST_BYTES", 128)
    check_mixed(model.mixed(**inputs()), **inputs())
    check_same(model, 1004)


@pytest.mark.parametrize("sizes", [range(2**16, 2**15, -64), range(MIB, 32 * MIB, MIB)], ids=["small", "growing"])
def test_memory_stays_bounded_while_sizes_change(cuda, capfd, sizes):
    # Under this name the device has a cache of its own, whose bound the models of other test files do not raise.
    model = load(compiled("cuda"), device="cuda://0")
    gc.collect()  # The models of earlier tests give their memory back now, not in the middle.
    before = cudasim.device_bytes()
    check_same(model, max(sizes))
    one_call = cudasim.device_bytes() - before
    with cudasim.recording() as log:
        for size in sizes:
            check_same(model, size)
    assert sum(each["bytes"] for each in log.allocations) > 3 * one_call + 17 * MIB
    assert cudasim.device_bytes() - before < 3 * one_call + 17 * MIB
    assert "cudasim" not in capfd.readouterr().err


def test_unloading_gives_the_memory_back(path):
    model = dimc.load(path)
    check_same(model, 4 * MIB)
    used = cudasim.device_bytes()
    del model
    gc.collect()
    assert cudasim.device_bytes() <= used - 4 * MIB


def test_a_full_device_empties_the_cache_before_it_gives_up(model):
    check_same(model, 4 * MIB)
    with cudasim.limited_memory(cudasim.device_bytes()):
        check_same(model, 3 * MIB)
        with pytest.raises(dimc.DimcError, match=r"same failed: .* is out of memory"):
            check_same(model, 32 * MIB)
        with pytest.raises(dimc.DimcError, match=r"outer failed: .* is out of memory"):
            model.outer(x=np.ones(4096), y=np.ones(4096))
        check_mixed(model.mixed(**inputs()), **inputs())


def test_irees_own_cache_frees_a_buffer_twice(cuda):
    code = """
import iree.runtime as rt
allocator = rt.get_driver("cuda").create_default_device(allocators=["caching"]).allocator
allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, 64)
allocator.trim()
"""
    assert "cuMemFree: no live allocation" in run_script(code).stderr


def test_a_module_that_does_not_load_names_the_least_driver(path, monkeypatch):
    def with_unknown_instructions(contents, redirect=artifacts.redirect_import):
        contents.data[:] = contents.tobytes().replace(b"\tret;", b"\tnew;")
        redirect(contents)

    monkeypatch.setattr(artifacts, "redirect_import", with_unknown_instructions)
    with pytest.raises(dimc.DimcError, match=r"(?s)INVALID_PTX.*driver 525 \(CUDA 12.0\).*this one has CUDA 13.0"):
        dimc.load(path)


def test_a_driver_under_its_versioned_name_loads_or_is_named(path, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(library())
    code = """
import sys, dimc
try:
    print(dimc.load(sys.argv[1]))
except dimc.DimcError as error:
    print(error)
"""
    printed = run_script(code, path, LD_LIBRARY_PATH=str(tmp_path)).stdout
    assert printed.startswith("<model") or "only libcuda.so.1; make a link named libcuda.so" in printed


@pytest.mark.parametrize(("backend", "least"), [("vulkan", "Vulkan 1.3"), ("cuda", "driver 525")], indirect=["backend"])
def test_a_missing_device_names_the_least_driver(backend, least):
    with pytest.raises(devices.NoDeviceError, match=f"no usable {backend} device: .* finds none\n.*{least}"):
        devices.open_device(TargetInfo(backend, "any", []), f"{backend}:99", None)


def test_vulkan_refuses_a_tensor_that_a_shader_cannot_address(vulkan, monkeypatch):
    model = load(compiled("vulkan"))
    name = devices.open_device(TargetInfo("vulkan", "portable", []), None, None).name
    assert any(name.startswith(own) and limit >= 2**27 for own, limit in vulkan_runtime._storage_ranges())
    monkeypatch.setattr(vulkan_runtime, "_GUARANTEED_RANGE", 0)
    monkeypatch.setattr(vulkan_runtime, "_storage_range", lambda name: 12)
    check_same(model, 12)
    for call, what in [
        (lambda: check_same(model, 16), "the input x"),
        (lambda: model.outer(x=[1, 2], y=[3, 4]), "the output output"),
        (lambda: load(compiled("vulkan")), "the parameter total"),
    ]:
        with pytest.raises(dimc.DimcError, match=f"{what} has 16 bytes, but .* only 12 .maxStorageBufferRange"):
            call()


@gpus
def test_a_buffer_may_outlive_every_object_of_its_device(backend):
    """As may happen at a process's exit."""
    code = f"""
import gc
import iree.runtime as rt
from dimc.runtime.devices import discovery as device
from dimc.targets import find_target
instance = rt.VmInstance()  # It registers the types of buffers, as loading does.
opened = device.open_device(find_target({backend!r}, None).info, None, None)
with opened.current():
    buffer = opened.allocate(64)
del opened
device._create.cache_clear()
gc.collect()
del buffer
"""
    assert run_script(code).stderr == ""
