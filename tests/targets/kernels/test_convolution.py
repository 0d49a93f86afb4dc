"""Convolution, pooling and norms over time, which read their windows and their rows' vectors in place."""

import functools
from pathlib import Path

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.gpus import require_device
from tests.support.kernel_builds import compile_kernels, kernel_builds
from tests.support.programs import op_counts
from tests.support.suite import Suite, assert_rows, batch, floats, load, poisoned, random_rows, time
from tools.benchmarks.timing import process_kibibytes

feat = rf.Dim(36, name="feat")
colours = rf.Dim(3, name="colours")
height, width, depth = (rf.Dim(name=name) for name in ("height", "width", "depth"))
# The taps, the result's channels, the groups, and the rest.
ALONG_TIME = {
    "deep": (131, 7, 1, {"padding": "same", "strides": [5]}),
    "whole panels": (3, 192, 3, {"padding": 2, "dilations": [2]}),
    "odd groups": (4, 36, 4, {"padding": "valid", "strides": [2]}),
    "multiplier": (2, 72, 36, {"padding": "same"}),
    "pointwise groups": (1, 18, 2, {"padding": "same"}),
}
model = rf.Module()
model.conv = {
    name: rf.Conv1d(
        feat,
        feat if out == feat.size else rf.Dim(out, name="out"),
        taps,
        groups=groups,
        padding=options["padding"],
        strides=options.get("strides"),
        dilation_rate=options.get("dilations"),
    )
    for name, (taps, out, groups, options) in ALONG_TIME.items()
}
model.stem = rf.Conv2d(colours, feat, (5, 3), padding=2, strides=2)
model.pointwise = rf.Conv2d(feat, feat, 1, padding="same")
model.shortcut = rf.Conv2d(feat, colours, 1, padding="valid", strides=2)
model.space = rf.Conv3d(feat, colours, (2, 1, 3), padding="same", groups=3, strides=(1, 2, 1))
model.norm = rf.GroupNorm(feat, num_groups=4)
suite = Suite(model)


@suite.export
def sequences(x=floats(batch, time, feat)):
    return {name: rf.relu(layer(x, in_spatial_dim=time)[0]) for name, layer in model.conv.items()}


@suite.export
def deep(x=floats(batch, time, feat)):
    return model.conv["deep"](x, in_spatial_dim=time)[0]


@suite.export
def images(x=floats(batch, colours, height, width)):
    y, axes = model.stem(x, in_spatial_dims=[height, width])
    y = y + model.pointwise(rf.relu(y), in_spatial_dims=axes)[0]
    pooled, places = rf.max_pool(y, pool_size=3, strides=2, padding=1, in_spatial_dims=axes)
    shortcut, others = model.shortcut(y, in_spatial_dims=axes)
    return {
        "pooled": pooled.copy_transpose([batch, *places, feat]),
        "shortcut": shortcut.copy_transpose([batch, *others, colours]),
    }


@suite.export
def volume(x=floats(depth, height, width, feat)):
    return model.space(x, in_spatial_dims=[depth, height, width])[0]


@suite.export
def normalized(x=floats(batch, time, feat)):
    y, frames = model.conv["odd groups"](x, in_spatial_dim=time)
    return {"norm": rf.gelu(model.norm(y, spatial_dims=frames)), "largest": rf.reduce_max(y * y, axis=frames)}


@functools.cache
def _built(name):
    return load(compile_kernels(name, suite))


@pytest.fixture(params=kernel_builds(covered=["NEON", "cuda-mlir"]))
def kernels(request):
    require_device(request, request.param)
    return _built(request.param)


@pytest.mark.fast
@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_each_layer_is_one_kernel_with_its_epilogue(target):
    counts = op_counts(sequences, ["fuse"], target)
    assert (counts["fused_linear"], counts["dot"], counts["merge"]) == (len(ALONG_TIME), 0, 0)


@pytest.mark.parametrize("lengths", [[1, 0, 170, 4], [0]])
def test_ragged_rows(kernels, lengths):
    x = random_rows(lengths, feat.size)
    result = kernels.sequences(x=poisoned(x), time=lengths)
    for name, (*_, options) in ALONG_TIME.items():
        expected = [reference.conv(row, suite.weights, f"conv.{name}", **options).clip(0) for row in x]
        assert_rows(result.rows(name), expected, 2e-4)


@pytest.mark.parametrize("shape", [(2, 21, 10), (1, 1, 1), (2, 0, 3)])
def test_images_of_any_size(kernels, shape):
    x = np.random.default_rng(0).normal(size=(*shape, 3)).astype("float32")
    result = kernels.images(x=x.transpose(0, 3, 1, 2))
    for image, pooled, shortcut in zip(x, result["pooled"], result["shortcut"], strict=True):
        y = reference.conv(image, suite.weights, "stem", 2, [2, 2])
        y = y + reference.conv(y.clip(0), suite.weights, "pointwise")
        assert_rows([pooled], [reference.windows(y, [3, 3], 1, [2, 2], [1, 1], -np.inf).max((2, 3))], 1e-4)
        assert_rows([shortcut], [reference.conv(y, suite.weights, "shortcut", "valid", [2, 2])], 1e-4)


def test_three_dims(kernels):
    (x,) = random_rows([4], 5, 6, feat.size)
    assert_rows([kernels.volume(x=x)["output"]], [reference.conv(x, suite.weights, "space", strides=[1, 2, 1])], 1e-4)


def test_a_gap_reads_as_zero_beside_what_is_not_finite(kernels):
    """A kernel that read the row's first frame for a gap and multiplied by 0 would spread it."""
    (x,) = random_rows([30], feat.size)
    x[0] = np.inf
    got = kernels.sequences(x=[x])["whole panels"][0]
    expected = reference.conv(x[1:], suite.weights, "conv.whole panels", 2, dilations=[2]).clip(0)
    assert_rows([got[3:]], [expected[2:]], 1e-4)


def test_a_norm_over_time(kernels):
    lengths = [300, 0, 6, 70]
    x = [row + 3 for row in random_rows(lengths, feat.size)]
    result = kernels.normalized(x=poisoned(x), time=lengths)
    for row, got, largest in zip(x, result.rows("norm"), result["largest"], strict=True):
        y = reference.conv(row, suite.weights, "conv.odd groups", "valid", [2])
        assert_rows([largest], [(y * y).max(0, initial=-np.inf)], 1e-4)
        if len(y):
            groups = y.reshape(len(y), 4, 9)
            normal = (groups - groups.mean((0, 2), keepdims=True)) / np.sqrt(groups.var((0, 2), keepdims=True) + 1e-6)
            expected = normal.reshape(y.shape) * suite.weights["norm.scale"] + suite.weights["norm.bias"]
            assert_rows([got], [reference.gelu(expected)], 1e-4)


def test_no_window_reaches_memory():
    """These would take 940 MB. The input takes 36, and the table 26."""
    kernels = _built("AVX2")
    x = np.ones((250_000, feat.size), "float32")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = process_kibibytes("VmHWM")
    kernels.deep(x=[x])
    assert process_kibibytes("VmHWM") - before < 300_000


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.thorough)], indirect=True)
def test_groups_in_reduced_precision(backend):
    (x,) = random_rows([40], feat.size)
    built = load(dimc.compile(normalized, target=backend, weights=suite.weights, precision="float16"))
    weights = suite.weights | {"conv.odd groups.filter": suite.weights["conv.odd groups.filter"].astype("float16")}
    y = reference.conv(x.astype("float16"), weights, "conv.odd groups", "valid", [2])
    assert_rows(built.normalized(x=[x])["largest"], [(y * y).max(0)], 1e-4)
