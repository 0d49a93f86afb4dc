"""The runtime on either kind of GPU: threads, transfers and errors."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.format.manifest import TargetInfo
from dimc.runtime.devices import discovery as devices
from dimc.runtime.devices import staging
from dimc.runtime.devices import vulkan as vulkan_runtime
from dimc.runtime.plans import session
from dimc.runtime.vulkan.queue import VulkanQueue
from tests.runtime.device_programs import check_mixed, check_same, compiled, inputs, on_a_new_thread, run_script, suite
from tests.support.suite import assert_rows, batch, floats, load, load_without_plan

pytestmark = pytest.mark.thorough
gpus = pytest.mark.parametrize("backend", ["vulkan", "cuda"], indirect=True)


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


def test_transfers_larger_than_the_staging_buffer(vulkan, monkeypatch):
    monkeypatch.setattr(staging, "_MOST_BYTES", 128)
    monkeypatch.setattr(VulkanQueue, "largest_staged", 0)
    monkeypatch.setattr(session, "_SMALL_BYTES", 32)
    monkeypatch.setattr(session, "_LARGEST_FETCHED", 32)
    model = load(compiled("vulkan"))
    check_mixed(model.mixed(**inputs()), **inputs())
    check_same(model, 1004)


def test_a_call_on_vulkan_is_one_submission_of_a_recorded_command_buffer(vulkan, monkeypatch):
    model = load(compiled("vulkan"))
    model.outer(x=np.ones(20), y=np.ones(3))["output"]
    spies = [mock.create_autospec(each, side_effect=each) for each in (VulkanQueue._submit, VulkanQueue._recorded)]
    monkeypatch.setattr(VulkanQueue, "_submit", spies[0])
    monkeypatch.setattr(VulkanQueue, "_recorded", spies[1])
    monkeypatch.setattr(staging, "execute", None)
    for rows in (17, 32):
        x = np.arange(rows)
        np.testing.assert_array_equal(model.outer(x=x * 1.0, y=[1, 2, 3, 4])["output"], np.outer(x, [1, 2, 3, 4]))
    assert [each.call_count for each in spies] == [2, 0]


def test_a_vulkan_artifact_runs_without_its_launch_plan(vulkan):
    check_mixed(load_without_plan(compiled("vulkan")).mixed(**inputs()), **inputs())


def test_a_stored_vulkan_artifact(vulkan):
    """It computes `relu(x @ [[1, -1], [2, 0]] + [0.5, 0])` and the mean of that over time. Never rebuild it."""
    model = dimc.load(Path(__file__).parents[1] / "stored" / "format2-vulkan.vmfb")
    result = model.forward(x=[[[1, 1], [-3, 0]], [[0, 2]]])
    assert [row.tolist() for row in result.rows("frames")] == [[[3.5, 0], [0, 3]], [[4.5, 0]]]
    assert model.forward(x=result.on_device("frames"))["mean"].tolist() == [[5.25, 0], [5, 0]]


@pytest.mark.parametrize(("backend", "least"), [("vulkan", "Vulkan 1.3"), ("cuda", "driver 525")], indirect=["backend"])
def test_a_missing_device_names_the_least_driver(backend, least):
    with pytest.raises(devices.NoDeviceError, match=f"no usable {backend} device: .* finds none\n.*{least}"):
        load(compiled(backend), device=f"{backend}:99")


def test_vulkan_refuses_a_tensor_that_a_shader_cannot_address(vulkan, monkeypatch):
    model = load(compiled("vulkan"))
    device = devices.open_device(TargetInfo("vulkan", "portable", []), None, None)
    assert device._properties in vulkan_runtime._all_properties()
    assert device._properties.storage_range >= 2**27
    monkeypatch.setattr(device, "_properties", device._properties._replace(storage_range=12))
    check_same(model, 8)
    for call, what in [
        (lambda: check_same(model, 16), "the input x"),
        (lambda: model.outer(x=[1, 2], y=[3, 4]), "the working memory of this call"),
        (lambda: load(compiled("vulkan")), "the parameter total"),
    ]:
        with pytest.raises(dimc.DimcError, match=f"{what} has .* bytes, but .* only 12 .maxStorageBufferRange"):
            call()


def test_vulkan_refuses_a_call_whose_temporaries_a_shader_cannot_address(vulkan, monkeypatch):
    columns = rf.Dim(name="columns")

    @dimc.export({"x": floats(batch), "y": floats(columns)})
    def largest(x, y):
        return rf.reduce_max(rf.cumsum(rf.combine_bc(x, "mul", y), spatial_dim=columns), axis=columns)

    model = load(dimc.compile(largest, target="vulkan"))
    device = devices.open_device(TargetInfo("vulkan", "portable", []), None, None)
    monkeypatch.setattr(device, "_properties", device._properties._replace(storage_range=2**27))
    with pytest.raises(dimc.DimcError, match=r"the working memory of this call has \d+ bytes, but .* only 134217728"):
        model.largest(x=np.ones(6000), y=np.ones(6000))
    assert model.largest(x=[1, 2], y=[3, 4])["output"].tolist() == [7, 14]


def test_vulkan_refuses_a_device_that_would_lose_nan(vulkan, monkeypatch):
    found = [each._replace(keeps_nan=False) for each in vulkan_runtime._all_properties()]
    monkeypatch.setattr(vulkan_runtime, "_all_properties", lambda: found)
    with pytest.raises(devices.NoDeviceError, match=r"would lose NaN.*\n.*shaderSignedZeroInfNanPreserveFloat32"):
        load(compiled("vulkan"), device="vulkan://0")


def test_a_shader_keeps_nan_and_has_no_read_only_buffer(vulkan, tmp_path):
    """Lavapipe needs neither. The numbers are SPIR-V's."""
    compiled("vulkan").save(tmp_path / "model.vmfb")
    _, *shaders = (tmp_path / "model.vmfb").read_bytes().split(b"\x03\x02\x23\x07")
    assert shaders
    for shader in shaders:
        words = np.frombuffer(shader, np.uint32, len(shader) // 4)[4:].tolist()
        header = []
        while (opcode := words[0] & 0xFFFF) != 54:  # OpFunction
            header.append((opcode, *words[2 : words[0] >> 16]))
            del words[: words[0] >> 16]
        assert (16, 4461, 32) in header  # OpExecutionMode, SignedZeroInfNanPreserve
        assert (71, 24) not in header  # OpDecorate, NonWritable


def test_a_vulkan_device_is_closed_before_its_process_exits(vulkan, tmp_path):
    compiled("vulkan").save(tmp_path / "model.vmfb")
    code = """
import atexit, pathlib, sys

@atexit.register
def last():
    print(any(each.read_text().startswith("iree-") for each in pathlib.Path("/proc/self/task").glob("*/comm")))
    try:
        model.same(x=[1])
    except dimc.DimcError as error:
        print("was closed" in str(error))

import dimc
model = dimc.load(sys.argv[1])
result = model.same(x=[1, 2])
last()
"""
    finished = run_script(code, tmp_path / "model.vmfb")
    assert (finished.stdout.split(), finished.stderr) == (["True", "False", "True"], "")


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
