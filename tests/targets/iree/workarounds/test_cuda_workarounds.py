"""CUDA's workarounds, each with the fault that it avoids. Vulkan runs the same programs, and needs none of them."""

import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.targets.common.emit.tensors import TensorCode
from dimc.targets.iree.workarounds import CudaCode
from tests.support.random_programs import check_programs
from tests.support.suite import Suite, batch, floats, ints, load, random_rows, time
from tools import cudasim

pytestmark = pytest.mark.thorough

feat = rf.Dim(64, name="feat")
half = rf.Dim(32, name="half")
suite = Suite()
X = random_rows([7, 5, 1], 64)
GRID = np.random.default_rng(0).normal(size=(5, 64)).astype("float32")
IDS = [3, 0, 4, 1, 2]


def left_half(x):
    return rf.split(x, axis=feat, out_dims=[half, half])[0]


@suite.export
def of_slices(x=floats(batch, feat), ids=ints(batch)):
    left = left_half(x)
    ordered, _, ranks = rf.sort(left, axis=half)
    return {
        "gathered": rf.gather(left, indices=ids, axis=batch),
        "sorted": ordered.copy_transpose([batch, ranks]),
    }


@suite.export
def in_a_reduction(x=floats(batch, feat), ids=ints(batch)):
    picked = rf.gather(x, indices=rf.combine_bc(rf.range_over_dim(half), "add", ids), axis=feat)
    return rf.reduce_sum(rf.cast(picked * 100, "int32"), axis=batch)


@suite.export
def beside_reductions(x=floats(batch, feat), ids=ints(batch)):
    picked = rf.gather(x, indices=ids, axis=feat)
    return {
        "after": picked - rf.reduce_max(x, axis=[batch, feat]),
        "by": rf.gather(x, indices=rf.reduce_argmax(x, axis=feat), axis=feat),
    }


@pytest.mark.parametrize("name", ["of_slices", "in_a_reduction", "beside_reductions"])
@pytest.mark.parametrize("target", ["cuda", "vulkan"])
def test_gathers(request, target, name):
    request.getfixturevalue(target)
    result, expected = (suite.on(each)[name](x=GRID, ids=IDS) for each in (target, "numpy"))
    for output in expected:
        np.testing.assert_allclose(result[output], expected[output], rtol=1e-5, atol=1e-5, err_msg=output)


def without_cuts(monkeypatch, export):
    monkeypatch.setattr(CudaCode, "element", TensorCode.element)
    return dimc.compile(export, target="cuda")


def test_a_gather_ignores_the_strides_of_a_slice(cuda, by_iree, monkeypatch):
    result = load(without_cuts(monkeypatch, of_slices)).of_slices(x=GRID, ids=IDS)
    assert not np.array_equal(result["gathered"], GRID[IDS, :32])


def test_a_gather_in_a_reduction_reads_past_the_end(simulator, by_iree, monkeypatch, tmp_path):
    """Under stock IREE, whose buffers end where their tensors do."""
    without_cuts(monkeypatch, in_a_reduction).save(tmp_path / "model.vmfb")
    command = [Path(sysconfig.get_path("scripts")) / "iree-run-module", "--module=model.vmfb", "--device=cuda"]
    command += ["--function=in_a_reduction", "--input=1x64xf32=0", "--input=1xi32=0"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert finished.returncode
    assert "out-of-bounds read" in finished.stderr


def test_a_gather_shares_its_launch_with_elementwise_work(simulator):
    def launches(function):
        export = dimc.export({"x": floats(batch, feat)})(function)
        model = load(dimc.compile(export, target="cuda"))
        with cudasim.recording() as log:
            model.forward(x=GRID)
        return sum("sizes" not in each["kernel"] for each in log.launches)

    assert launches(lambda x: rf.exp(rf.reverse_sequence(x, axis=batch)) + x) == 1


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_wide_reduction_of_narrow_values(cuda, monkeypatch, dtype):
    def reductions(x):
        wide = rf.cast(x * 100, dtype)
        return {"argmax": rf.reduce_argmax(wide, axis=time), "sum": rf.reduce_sum(wide, axis=feat)}

    export = dimc.export({"x": floats(batch, time, feat)})(reductions)
    result = load(dimc.compile(export, target="cuda")).reductions(x=X)
    expected = dimc.interpret(export)(x=X)
    for output in expected:
        np.testing.assert_allclose(result[output], expected[output], rtol=1e-12)
    monkeypatch.setattr(CudaCode, "WIDE_DTYPES", ())
    with pytest.raises(dimc.DimcError, match="failed to distribute"):
        dimc.compile(export, target="cuda")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_sum_of_negated_terms(cuda, by_iree, monkeypatch, dtype):
    rows = rf.Dim(5, name="rows")

    @dimc.export({"x": dimc.Spec([rows, half, feat], dtype)})
    def sums(x):
        return {
            "negated": rf.reduce_sum(-x, axis=[half, feat]),
            "times": rf.reduce_sum((x + 1) * -1, axis=[half, feat]),
        }

    x = np.random.default_rng(0).integers(-9, 9, (5, 32, 64)).astype(dtype)
    result = load(dimc.compile(sums, target="cuda")).sums(x=x)
    np.testing.assert_array_equal([result["negated"], result["times"]], [-x.sum((1, 2)), -(x + 1).sum((1, 2))])
    monkeypatch.setattr(CudaCode, "reduce", TensorCode.reduce)
    with pytest.raises(dimc.DimcError, match=r"neutral element|failed to distribute"):
        dimc.compile(sums, target="cuda")


def test_a_reduction_whose_mask_is_a_result_too(cuda):
    """IREE cannot compile this random program as it first fuses it."""
    check_programs(range(335, 336), "cuda")
