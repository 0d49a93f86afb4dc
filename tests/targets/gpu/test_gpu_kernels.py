"""What is particular to the GPUs' kernels. test_kernels.py runs them on awkward sizes."""

import functools
import math
import re

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import trace_build
from dimc.targets import cuda as cuda_target
from dimc.targets import find_target
from tests.support import reference
from tests.support.gpus import GPU_BUILDS, compile_for, require_device
from tests.support.ptx import spills
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, random_rows, time
from tools import cudasim

steps = rf.Dim(name="steps")
flat = rf.Dim(1 + 20 * 32, name="flat")
feat = rf.Dim(32, name="feat")
wide = rf.Dim(2048, name="wide")
tokens = rf.Dim(20, name="tokens")
model = rf.Module()
model.layer = rf.Linear(feat, feat)
model.large = rf.Linear(feat, wide, with_bias=False)
model.depthwise = rf.Conv1d(feat, feat, 3, padding="same", groups=32)
suite = Suite(model)


@suite.export
def unaligned(x=floats(flat)):
    """IREE reads the slice in place and would write the layer into the concat, both 4 bytes from the start."""
    one = rf.Dim(1)
    first, rest = rf.split(x * 2, axis=flat, out_dims=[one, tokens * feat])
    rows = rf.split_dims(rest, axis=tokens * feat, dims=[tokens, feat]) + 0
    merged, whole = rf.merge_dims(model.layer(rows), dims=[tokens, feat])
    return {
        "joined": rf.concat((first, one), (merged, whole))[0],
        "softmax": rf.softmax(rows, axis=feat),
        "attended": rf.dot_attention(rows, rows, rows, key_dim=feat, axis=tokens),
    }


@suite.export
def large(x=floats(steps, feat)):
    return model.large(x)


@suite.export
def contractions(x=floats(batch, time, feat), counts=ints(steps, feat)):
    return {
        "depthwise": model.depthwise(x, in_spatial_dim=time)[0],
        "pooled": rf.matmul(x, rf.gather(x, indices=0, axis=feat), reduce=time),
        "squares": rf.matmul(x, x, reduce=feat),
        "mean": rf.reduce_mean(x, axis=time),
        "integers": rf.matmul(counts, rf.replace_dim(counts, in_dim=feat)[0], reduce=steps),
    }


@suite.export
def halves(x=dimc.Spec([batch, time, feat], "float16"), w=dimc.Spec([feat, tokens], "bfloat16")):
    """The kernels on tensors of 16 bits, with truth values among an epilogue's operands."""
    hidden = rf.matmul(rf.cast(x, "bfloat16"), w, reduce=feat)
    gated = rf.where(rf.range_over_dim(tokens) % 2 == 0, hidden * 2, rf.cast(rf.range_over_dim(tokens), "bfloat16"))
    attended = rf.dot_attention(x, x, x, key_dim=feat, axis=time)
    return {"gated": gated, "softmax": rf.softmax(x, axis=feat), "attended": attended}


@functools.cache
def artifact(build):
    return compile_for(build, suite.exports[:-1] if build == "vulkan" else suite.exports, weights=suite.weights)


@functools.cache
def built(build):
    return load(artifact(build))


@pytest.fixture(params=[pytest.param(each, marks=pytest.mark.thorough) for each in GPU_BUILDS])
def build(request):
    require_device(request, request.param)
    return request.param


on_cuda = pytest.mark.parametrize("build", ["cuda", "cuda-mlir"], indirect=True)


def test_operands_at_any_offset(build):
    (x,) = random_rows([flat.size])
    result = built(build).unaligned(x=x)
    rows = x[1:].reshape(20, 32) * 2
    assert_rows([result["joined"]], [np.r_[x[0] * 2, reference.linear(rows, suite.weights, "layer").ravel()]])
    assert_rows(result["softmax"], reference.softmax(rows))
    assert_rows(result["attended"], reference.attention(*[rows[:, None]] * 3)[:, 0], 2e-5)


def test_each_tile_gives_the_same_bits(build):
    (x,) = random_rows([600], 32)
    whole = built(build).large(x=x)["output"]
    assert_rows(whole, reference.linear(x, suite.weights, "large"), 2e-6)
    for count in (0, 1, 17, 100):
        np.testing.assert_array_equal(built(build).large(x=x[:count])["output"], whole[:count])


@pytest.mark.thorough
@on_cuda
def test_one_tile_is_launched_for_each_number_of_rows(build, simulator):
    def kernel(count):
        with cudasim.recording() as log:
            built(build).large(x=np.ones((count, 32)))["output"]
        (name,) = (each["kernel"] for each in log.launches if "matmul" in each["kernel"])
        return name

    assert kernel(1) != kernel(600)


def test_contractions_that_are_no_float_matmul(build):
    x = random_rows([70, 0, 3], 32)
    counts = np.arange(5 * 32).reshape(5, 32)
    result = built(build).contractions(x=x, counts=counts)
    assert_rows(result.rows("depthwise"), [reference.conv(row, suite.weights, "depthwise") for row in x])
    assert_rows(result["pooled"], [row[:, 0] @ row for row in x], 2e-5)
    assert_rows(result.rows("squares"), [(row * row).sum(1) for row in x])
    assert_rows(result["mean"], [row.sum(0) / max(len(row), 1) for row in x])
    np.testing.assert_array_equal(result["integers"], counts.T @ counts)


@pytest.mark.thorough
@on_cuda
def test_no_contraction_has_a_block_for_each_element(build, simulator):
    with cudasim.recording() as log:
        dict(built(build).contractions(x=random_rows([60] * 8, 32), counts=np.ones((5, 32), int)))
    reductions = [each for each in log.launches if re.search("reduction|matmul|matvec", each["kernel"])]
    assert max(math.prod(each["grid"]) for each in reductions) <= 8 * 32 / 8


@pytest.mark.thorough
@on_cuda
def test_16_bit_tensors(build):
    inputs = {"x": random_rows([33, 0, 2], 32), "w": random_rows([32], 20)[0]}
    result = built(build).halves(**inputs)
    expected = dimc.interpret(halves, weights=suite.weights)(**inputs)
    for name, tolerance in {"gated": 2**-7, "softmax": 2**-10, "attended": 2**-9}.items():
        assert result[name].dtype == expected[name].dtype
        assert_rows(result[name].astype(float), expected[name].astype(float), tolerance)


@pytest.mark.thorough
@on_cuda
def test_nothing_spills(build):
    assert spills(artifact(build).text("ptx"), "sm_80") == {0}
    stage, arch = ("sm_90a", "sm_90a") if build == "cuda" else ("ptx", "sm_90")
    assert spills(artifact(build).text(stage), arch) == {0}


def test_the_kernels_keep_within_what_vulkan_guarantees():
    head = rf.Dim(128, name="head")
    attention = dimc.export({"x": floats(batch, time, head)}, model=model)(
        lambda x: rf.dot_attention(x, x, x, key_dim=head, axis=time)
    )
    exports = [attention, *suite.exports[:-1]]
    text = trace_build(exports, find_target("vulkan", None), suite.weights, lambda _: None).lowered.text
    kernels = text.split("stream.executable private")[1:]
    assert len(kernels) >= 6
    for kernel in kernels:
        shapes = re.findall(r"memref.alloc\(\) : memref<([\dx]+)xf32", kernel)
        assert sum(4 * math.prod(map(int, shape.split("x"))) for shape in shapes) <= 16384
        assert int(re.search(r"workgroup_size = \[(\d+), 1, 1\]", kernel)[1]) <= 128


def test_a_build_without_triton_says_once_what_it_would_add(monkeypatch):
    monkeypatch.setattr(cuda_target, "_has_triton", lambda: False)
    with pytest.warns(UserWarning, match=r"the extra dimc\[cuda\]") as notes:
        text = trace_build(suite.exports, find_target("cuda", None), suite.weights, lambda _: None).lowered.text
    assert len(notes) == 1
    assert "dimc.matmul" in text and "triton" not in text
