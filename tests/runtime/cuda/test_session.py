"""A loaded CUDA artifact: contexts, memory, results and errors."""

import gc

import numpy as np
import pytest

import dimc
from dimc.format.launch_plan import LaunchPlan
from tests.runtime.device_programs import check_mixed, check_same, compiled, inputs, on_a_new_thread, run_script
from tests.support.cuda_driver import context, create
from tests.support.suite import load, random_rows
from tools import cudasim
from tools.cudasim.build import library

pytestmark = pytest.mark.thorough
simulated = pytest.mark.usefixtures("simulator")
MIB = 2**20


@pytest.fixture
def model():
    return load(compiled("cuda"))


@pytest.fixture
def path(tmp_path):
    compiled("cuda").save(tmp_path / "model.vmfb")
    return tmp_path / "model.vmfb"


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


@simulated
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


@simulated
def test_a_call_has_one_copy_in_and_one_wait_for_each_graph(model):
    check_mixed(model.mixed(**inputs()), **inputs())
    with cudasim.recording() as log:
        check_mixed(model.mixed(**inputs(1)), **inputs(1))
    assert [each["from"] for each in log.of("copy") if each["to"] == "device" != each["from"]] == ["pinned"]
    assert (log.waits, log.of("allocate", "free")) == (len(log.graphs), [])


@simulated
def test_a_call_of_nearly_the_same_size_allocates_nothing(model):
    check_same(model, MIB)
    with cudasim.recording() as log:
        check_same(model, MIB - 50_000)
    assert log.transfers
    assert log.allocations == []


@simulated
def test_a_large_output_that_nobody_reads_stays_on_the_device_and_stays_valid(model):
    calls = [{"x": random_rows([5000], 4, seed=seed), "y": random_rows([3])} for seed in range(8)]
    results = []
    for call in calls:
        with cudasim.recording() as log:
            results.append(model.mixed(**call))
            results[-1]["sums"]
    assert 0 < sum(each["bytes"] for each in log.of("copy") if each["to"] != "device") < 5000
    check_same(model, 4 * MIB)  # The arena grows.
    for result, call in zip(results, calls, strict=True):
        np.testing.assert_array_equal(result.rows("twice")[0], call["x"][0] * 2)


@simulated
@pytest.mark.parametrize("sizes", [range(2**16, 2**15, -64), range(MIB, 32 * MIB, MIB)], ids=["small", "growing"])
def test_memory_stays_bounded_while_sizes_change(sizes):
    def bytes_after(sizes):
        model = load(compiled("cuda"))
        gc.collect()  # The models of earlier tests give their memory back now, not in the middle.
        before = cudasim.device_bytes()
        for size in sizes:
            check_same(model, size)
        return cudasim.device_bytes() - before

    assert bytes_after(sizes) <= 2 * bytes_after([max(sizes)])


@simulated
def test_unloading_gives_the_memory_back(path):
    model = dimc.load(path)
    check_same(model, 4 * MIB)
    used = cudasim.device_bytes()
    del model
    gc.collect()
    assert cudasim.device_bytes() <= used - 4 * MIB


@simulated
def test_a_full_device_takes_back_what_idle_models_hold_before_it_gives_up(model):
    with cudasim.limited_memory(0), pytest.raises(dimc.DimcError):  # So that earlier tests' models hold nothing.
        model.outer(x=np.ones(16384), y=np.ones(16384))
    idle = load(compiled("cuda"))
    check_same(idle, 4 * MIB)
    gc.collect()
    with cudasim.limited_memory(cudasim.device_bytes()):
        check_same(model, 3 * MIB)
        with pytest.raises(dimc.DimcError, match=r"same failed: .* is out of memory"):
            check_same(model, 256 * MIB)
        with pytest.raises(dimc.DimcError, match=r"outer failed: .* is out of memory"):
            model.outer(x=np.ones(16384), y=np.ones(16384))
        check_mixed(model.mixed(**inputs()), **inputs())
        check_same(idle, MIB)


def test_a_module_that_does_not_load_names_the_least_driver(path, monkeypatch):
    def with_unknown_instructions(contents, read=LaunchPlan.from_bytes):
        plan = read(contents)
        plan.images.update({name: image.replace(b"\tret;", b"\tnew;")[1:] for name, image in plan.images.items()})
        return plan

    monkeypatch.setattr(LaunchPlan, "from_bytes", with_unknown_instructions)
    with pytest.raises(dimc.DimcError, match=r"(?s)INVALID_PTX.*driver 525 \(CUDA 12.0\).*this one has CUDA \d"):
        dimc.load(path).mixed(**inputs())


@simulated
def test_a_driver_under_its_versioned_name_alone_loads(path, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(library())
    code = "import sys, dimc; print(dimc.load(sys.argv[1]).same(x=[1, 2])['output'])"
    assert run_script(code, path, LD_LIBRARY_PATH=str(tmp_path)).stdout == "[1. 2.]\n"
