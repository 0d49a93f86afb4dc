"""Triton's kernels for weights of 8 and 4 bits, and for the two layers of a gated block in one launch."""

import functools

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import Artifact, trace_build
from dimc.driver.interpreter import evaluate
from dimc.targets import find_target
from tests.support.narrow_layers import dequantized, in_bfloat16, in_float8
from tests.support.suite import batch, floats, load, random_rows, random_weights, time
from tools import cudasim

feat = rf.Dim(288, name="feat")  # Its last part is shorter than the others.
hidden = rf.Dim(1024, name="hidden")
model = rf.Module()
model.norm = rf.RMSNorm(feat)
model.gate, model.up = (rf.Linear(feat, hidden) for _ in range(2))
model.down = rf.Linear(hidden, feat, with_bias=False)
WEIGHTS = random_weights(model)


@dimc.export({"x": floats(batch, feat), "y": floats(batch, hidden)}, model=model)
def forward(x, y):
    normal = model.norm(x)
    return {"gated": rf.silu(model.gate(normal)) * model.up(normal), "down": model.down(y)}


def in_float16(array):
    return np.asarray(array, "float16").astype(float)


# The quantization, the precision, how an input is rounded, and the bytes of a weight.
MODES = {
    "fp8": ("fp8", "bfloat16", in_float8, 1),
    "int4": ("int4", "float32", in_bfloat16, 9 / 16),
    "int8": ("int8", "bfloat16", in_bfloat16, 1),
    "int4-float16": ("int4", "float16", in_float16, 9 / 16),
    "int8-float32": ("int8", "float32", np.asarray, 1),
    "bfloat16": (None, "bfloat16", in_bfloat16, 2),
    "float32": (None, "float32", np.asarray, 4),
}
pytestmark = pytest.mark.thorough
each_mode = pytest.mark.parametrize("mode", MODES)


@functools.cache
def built(mode):
    quantize, precision, *_ = MODES[mode]
    return load(dimc.compile(forward, weights=WEIGHTS, target="cuda", quantize=quantize, precision=precision)).forward


def inputs(rows):
    x, y = (np.float32(np.random.default_rng(dim.size).normal(size=(rows, dim.size))) for dim in (feat, hidden))
    y[1:2, 7] = 500
    y[2:3] = 0
    return {"x": x, "y": y}


@each_mode
def test_it_multiplies_the_rounded_factors(cuda, mode):
    quantize, _, rounded, _ = MODES[mode]
    if quantize:
        weights = dequantized(forward, WEIGHTS, quantize, rounded if quantize == "int4" else np.asarray)
    else:
        weights = {name: rounded(each) if each.ndim == 2 else each for name, each in WEIGHTS.items()}
    given = inputs(5)
    x = given["x"].astype(float)
    normal = rounded(x / np.sqrt(np.mean(x**2, 1, keepdims=True) + 1e-6) * weights["norm.scale"])
    gate, up = (normal @ weights[f"{name}.weight"] + weights[f"{name}.bias"] for name in ("gate", "up"))
    result = built(mode)(**given)
    np.testing.assert_allclose(result["down"], rounded(given["y"]) @ weights["down.weight"], rtol=1e-5, atol=1e-5)
    errors = abs(result["gated"] - gate / (1 + np.exp(-gate)) * up).max(1)
    assert np.median(errors) < 2e-5  # The norm's last bit can tip the rounding of a row.
    assert errors.max() < 0.1


@each_mode
def test_every_tile_gives_the_same_bits(cuda, mode):
    given = inputs(1500)
    given["y"][3, 5] = np.inf
    given["x"][4, 0] = np.nan
    together = built(mode)(**given)
    assert not np.isfinite(together["down"][3]).any()
    assert np.isnan(together["gated"][4]).all()
    for rows in (1, 7, 15, 60, 250):
        fewer = built(mode)(**{name: each[5 : 5 + rows] for name, each in given.items()})
        for name in ("gated", "down"):
            np.testing.assert_array_equal(fewer[name], together[name][5 : 5 + rows], f"{name} of {rows} rows")


@each_mode
def test_one_row_reads_each_weight_once_in_its_own_width(simulator, mode):
    with cudasim.recording() as log:
        built(mode)(**inputs(1))["gated"]
    gated, down = sorted((each["missed_sectors"] * 32 for each in log.launches if each["tensor_flops"]), reverse=True)
    size = feat.size * hidden.size * MODES[mode][3]
    assert sum("quantize_rows" in each["kernel"] for each in log.launches) == (
        mode == "fp8"
    )  # The norm rounds its own.
    assert 2 * size <= gated < 2.8 * size
    assert size <= down < 1.4 * size


shallow = rf.Dim(32, name="shallow")
uneven = rf.Dim(131, name="uneven")
odd = rf.Module()
odd.few = rf.Linear(hidden, rf.Dim(5, name="few"))
odd.gate = rf.Linear(shallow, uneven)
odd.up = rf.Linear(shallow, uneven)
odd.filters = rf.ModuleList(rf.Conv1d(shallow, uneven, 3, padding="same") for _ in range(2))
odd.by_head = rf.Parameter([rf.Dim(3, name="heads"), shallow, rf.Dim(48, name="head")])


@dimc.export({"x": floats(batch, time, shallow), "y": floats(hidden)}, model=odd)
def odd_shapes(x, y):
    gate, up = (each(x, in_spatial_dim=time)[0] for each in odd.filters)
    return {
        "few": odd.few(y),
        "gated": rf.tanh(odd.gate(x)) * odd.up(x),
        "filtered": rf.sigmoid(gate) * up,
        "by_head": rf.matmul(x, odd.by_head, reduce=shallow),
    }


@pytest.mark.parametrize("quantize", ["fp8", "int4", "int8"])
def test_odd_shapes_agree_with_numpy(cuda, quantize):
    build = trace_build(odd_shapes, find_target("cuda", None), random_weights(odd), lambda _: None).quantized(quantize)
    given = {"x": random_rows([40, 0, 3], shallow.size), "y": inputs(1)["y"][0]}
    result = load(Artifact(build)).odd_shapes(**given)
    wanted = evaluate(build.program, build.signatures, build.weights).odd_shapes(**given)
    for name in wanted:
        np.testing.assert_allclose(result[name], wanted[name], rtol=1e-5, atol=1e-5, err_msg=name)
