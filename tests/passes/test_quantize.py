import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import trace_build
from dimc.driver.interpreter import evaluate
from dimc.format.dtypes import FLOAT8, numpy_dtype
from dimc.passes.quantize import quantize
from dimc.passes.quantize.levels import to_4_bits, to_float8
from dimc.runtime.artifact import open_artifact
from dimc.targets import find_target
from tests.support.narrow_layers import in_float8
from tests.support.programs import after, traced
from tests.support.suite import assert_rows, batch, floats, ints, load, random_weights, time

vocab = rf.Dim(70, name="vocab")
feat = rf.Dim(65, name="feat")
model = rf.Module()
model.embedding = rf.Embedding(vocab, feat)
model.mix = rf.Linear(feat, feat)
WEIGHTS = random_weights(model)
WEIGHTS["mix.weight"][:, 3] = 0


@dimc.export({"ids": ints(batch, time, sparse_dim=vocab)}, model=model)
def forward(ids):
    logits = rf.matmul(rf.tanh(model.mix(model.embedding(ids))), model.embedding.weight, reduce=feat)
    return {"logits": logits, "sums": rf.reduce_sum(model.mix.weight, axis=feat)}


def rounded(weight, axis):
    step = np.abs(weight).max(axis, keepdims=True) / 127
    return np.rint(weight / np.maximum(step, 1e-30)) * step


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("cpu", {}),
        ("cpu", {"mesh": "all:2", "layout": "vocab:all"}),
        pytest.param("vulkan", {}, marks=pytest.mark.thorough),
        pytest.param("cuda", {}, marks=pytest.mark.thorough),
    ],
    indirect=["backend"],
)
def test_it_computes_with_rounded_weights(backend, options, tmp_path):
    dimc.compile(forward, target=backend, weights=WEIGHTS, quantize="int8", **options).save(
        path := tmp_path / "model.vmfb"
    )
    table = rounded(WEIGHTS["embedding.weight"], 1)
    mix = rounded(WEIGHTS["mix.weight"], 0)
    ids = [[3, 69, 0], [], [7] * 40]
    result = dimc.load(path).forward(ids=ids)
    assert_rows(result.rows("logits"), [np.tanh(table[row] @ mix + WEIGHTS["mix.bias"]) @ table.T for row in ids])
    assert_rows(result["sums"], mix.sum(1))
    narrow = {each.name for each in open_artifact(path).manifest.parameters if each.dtype == "int8"}
    assert narrow == {"embedding.weight", "mix.weight"}


def test_the_kernels_read_int8_weights():
    program, _ = quantize(traced(forward), WEIGHTS)
    layers = [each for each in after(program, ["fuse"], "cuda").values() if each.op.mnemonic == "fused_linear"]
    assert [layer.operands[1].dtype for layer in layers] == ["int8", "int8"]


def in_4_bits(weight):
    levels, scale, group_scales, zero_points = to_4_bits(weight, [0])
    assert levels.min() >= -8 and levels.max() <= 7
    return (levels - zero_points.repeat(32, 0)) * group_scales.repeat(32, 0).astype(float) * scale


def in_q4_0(weight):
    """llama.cpp's rounding: each group's element of the largest magnitude becomes the level -8."""
    groups = weight.T.reshape(-1, 32)
    scale = np.take_along_axis(groups, abs(groups).argmax(1)[:, None], 1) / -8
    return (np.rint(groups / scale).clip(-8, 7) * scale).reshape(weight.T.shape).T


@pytest.mark.fast
@pytest.mark.parametrize("freedom", [3, 8, 1000])
@pytest.mark.parametrize("size", [1e-20, 1, 1e30])
def test_4_bits_are_closer_than_q4_0(freedom, size):
    weight = (np.random.default_rng(0).standard_t(freedom, (512, 300)) * size).astype("float32")
    assert np.linalg.norm(in_4_bits(weight) - weight) < 0.97 * np.linalg.norm(in_q4_0(weight.astype(float)) - weight)


@pytest.mark.fast
def test_4_bits_keep_zeros_and_groups_of_one_sign():
    weight = np.zeros((64, 3), "float32")
    weight[:, 1] = np.tile(np.arange(16), 4)
    weight[:32, 2] = -2
    np.testing.assert_allclose(in_4_bits(weight), weight, rtol=1e-6, atol=0)


@pytest.mark.fast
def test_float8_keeps_a_channel_that_it_can_hold():
    channel = [448, -16, 20, 1.125, 2**-9, 0]
    levels, scale = to_float8(np.float32([channel, np.multiply(channel, 2**-20), [0] * 6]), [1])
    assert levels.astype(float).tolist() == [channel, channel, [0] * 6]
    assert scale.tolist() == [1, 2**-20, 0]


@pytest.mark.fast
def test_float8_is_closer_than_at_the_scale_of_the_largest_and_goes_by_channel():
    weight = np.random.default_rng(0).standard_t(5, (512, 300)).astype("float32")
    levels, scale = to_float8(weight, [0])
    assert np.linalg.norm(levels.astype(float) * scale - weight) < 0.97 * np.linalg.norm(in_float8(weight.T).T - weight)
    assert to_float8(weight[:, 7:20], [0])[0].tobytes() == levels[:, 7:20].tobytes()


@pytest.mark.thorough_if_compiled
def test_every_float8_is_rounded_to_and_read_back(backend):
    """An identity layer shows its rounded input, and a row of zeros and a one shows a row of the weight."""
    values = np.arange(127, dtype="uint8").view(numpy_dtype(FLOAT8)).astype("float32")
    ties = (values[1:] + values[:-1]) / 2
    x = np.float32([np.append(row, 448) for row in (values, -values, np.append(ties, 0), np.append(ties, 0) * 1.01)])
    wanted = x.astype(numpy_dtype(FLOAT8)).astype("float32")
    wide = rf.Dim(128, name="wide")
    layers = rf.ModuleList(rf.Linear(wide, wide, with_bias=False) for _ in range(2))
    weights = {"0.weight": np.eye(128, dtype="float32"), "1.weight": np.tile(wanted.T, 32)}

    @dimc.export({"x": floats(batch, wide), "picks": floats(rf.Dim(name="picks"), wide)}, model=layers)
    def both(x, picks):
        return {"inputs": layers[0](x), "weights": layers[1](picks)}

    if backend == "numpy":
        build = trace_build(both, find_target("cpu", None), weights, lambda _: None).quantized("fp8")
        compiled = evaluate(build.program, build.signatures, build.weights)
    else:
        compiled = load(dimc.compile(both, target=backend, weights=weights, quantize="fp8"))
    result = compiled.both(x=x, picks=np.eye(128, dtype="float32"))
    np.testing.assert_allclose(result["inputs"], wanted, rtol=1e-6)
    np.testing.assert_allclose(result["weights"][:, :4].T, wanted, rtol=1e-6)


@pytest.mark.fast
def test_a_weight_that_is_not_finite_stays_as_it_is():
    weights = WEIGHTS | {"mix.weight": np.where(WEIGHTS["mix.weight"] > 0.3, np.inf, WEIGHTS["mix.weight"])}
    _, stored = quantize(traced(forward), weights, "w8a8")
    assert (stored["mix.weight"] is weights["mix.weight"], stored["embedding.weight"].dtype) == (True, np.int8)


def test_what_cannot_be_quantized():
    writing = dimc.export({"x": floats(feat)}, model=model)(lambda x: model.mix.bias.assign(x) or x)
    with pytest.raises(dimc.DimcError, match="compile its inference alone"):
        dimc.compile(writing, weights=WEIGHTS, quantize="int8")
    with pytest.raises(dimc.DimcError, match='takes "int8", "w8a8", "int4" or "fp8", not \'int2\''):
        dimc.compile(forward, weights=WEIGHTS, quantize="int2")
