"""With a precision, the operands of contractions and attention are rounded, and nothing else is."""

import functools
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.format.dtypes import float_info, numpy_dtype
from dimc.runtime.artifact import open_artifact
from tests.support import reference
from tests.support.gpus import compile_for, every_build, require_device
from tests.support.programs import after, traced
from tests.support.ptx import spills
from tests.support.suite import Suite, assert_rows, batch, floats, ints, random_rows, time

vocab = rf.Dim(70, name="vocab")
feat = rf.Dim(32, name="feat")
inner = rf.Dim(48, name="inner")
points = rf.Dim(name="points")
two = rf.Dim(2, name="two")
model = rf.Module()
model.embedding = rf.Embedding(vocab, feat)
model.up = rf.Linear(feat, inner)
model.down = rf.Linear(inner, feat)
suite = Suite(model)
W = suite.weights
LENGTHS = [40, 0, 3]


@suite.export
def forward(x=floats(batch, time, feat), ids=ints(batch, sparse_dim=vocab), special=floats(points, two)):
    return {
        "logits": rf.matmul(x, model.embedding.weight, reduce=feat),
        "embedded": model.embedding(ids),
        "layers": model.down(rf.relu(model.up(x))),
        "gram": rf.matmul(x, rf.replace_dim(x, in_dim=feat)[0], reduce=time),
        "attended": rf.dot_attention(x, x, x, key_dim=feat, axis=time),
        "step": rf.dot_attention(model.embedding(ids), x, x, key_dim=feat, axis=time),
        "special": rf.matmul(special, rf.ones([two]), reduce=two),
    }


@functools.cache
def built(build, precision):
    """The function, and the types in which its weights are stored."""
    if build == "numpy":
        return dimc.interpret(forward, weights=W, precision=precision), None
    with tempfile.TemporaryDirectory() as folder:
        compile_for(build, forward, weights=W, precision=precision).save(path := Path(folder) / "model.vmfb")
        return dimc.load(path).forward, {each.name: each.dtype for each in open_artifact(path).manifest.parameters}


@pytest.fixture(params=["numpy", *every_build("cpu")])
def build(request):
    require_device(request, request.param)
    return request.param


@pytest.fixture(params=["float16", pytest.param("bfloat16", marks=pytest.mark.thorough)])
def precision(request):
    return request.param


def rounder(precision):
    return lambda array: np.asarray(array, "float32").astype(numpy_dtype(precision)).astype(float)


def test_operands_are_rounded_and_sums_are_not(build, precision):
    function, stored = built(build, precision)
    rounded = rounder(precision)
    x = random_rows(LENGTHS, 32)
    ids = [3, 69, 0]
    result = function(x=x, ids=ids, special=np.zeros((0, 2)))
    assert {array.dtype.name for array in result.values()} == {"float32"}
    assert_rows(result["embedded"], W["embedding.weight"][ids], 0)
    assert_rows(result.rows("logits"), [rounded(row) @ rounded(W["embedding.weight"]).T for row in x])
    assert_rows(result["gram"], [rounded(row).T @ rounded(row) for row in x])

    # From here on, a last bit can tip a second rounding. Most values must still be those of the rounded operands.
    step = float(float_info(precision).eps)
    hidden = [np.maximum(rounded(row) @ rounded(W["up.weight"]) + W["up.bias"], 0) for row in x]
    layers = [rounded(row) @ rounded(W["down.weight"]) + W["down.bias"] for row in hidden]
    assert_rows(result.rows("layers"), layers, step)
    assert np.median(abs(result.rows("layers")[0] - layers[0])) < 1e-6
    x = [rounded(row)[:, None] for row in x]
    assert_rows(result.rows("attended"), [reference.attention(row, row, row)[:, 0] for row in x], 2 * step)
    queries = rounded(W["embedding.weight"][ids])[:, None, None]
    assert_rows(
        result["step"], [reference.attention(q, row, row)[0, 0] for q, row in zip(queries, x, strict=True)], step
    )
    if stored:
        narrow = {name for name, dtype in stored.items() if dtype == precision}
        assert narrow == (set() if build == "vulkan" else {"up.weight", "down.weight"})


def test_rounding_at_the_edges(build, precision):
    info = float_info(precision)
    eps = float(info.eps)
    largest = float(info.max)
    ties = [1 + eps / 2, 1 + 3 * eps / 2, -1 - eps / 2, 1 + eps / 2 + 2**-23]
    values = np.float32(
        [*ties, largest, largest * (1 + eps / 8), 3.4e38, 2**-25, 3 * 2**-25, 1e-5, np.inf, -np.inf, np.nan]
    )
    result = built(build, precision)[0](x=np.zeros((0, 0, 32)), time=[], ids=[], special=np.c_[values, 0 * np.ones(13)])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result["special"], rounder(precision)(values))


@pytest.mark.thorough
def test_it_reaches_the_tensor_cores(precision):
    ptx = dimc.compile(forward, target="cuda", weights=W, precision=precision).text("ptx")
    name = precision.replace("float", "f")
    with_tensor_cores = [each for each in ptx.split(".entry") if f"m16n8k16.row.col.f32.{name}" in each]
    assert sorted(re.search(r"(flash|decode)_attention|matmul", each)[0] for each in with_tensor_cores) == [
        "decode_attention",
        "flash_attention",
        *["matmul"] * 4,
    ]
    assert "tf32" not in ptx
    assert spills(ptx) == {0}


def test_a_kernel_writes_16_bits_for_readers_that_round():
    def dtypes(target, arch=None):
        values = after(traced(forward, "bfloat16"), ["fuse"], target, arch).values()
        return [each.dtype for each in values if each.op.mnemonic == "fused_linear" and each.dims[-1].name == "inner"]

    assert dtypes("cuda") == dtypes("cpu", "x86-64-v4+avx512bf16") == ["bfloat16"]
    assert dtypes("vulkan") == dtypes("cpu", "x86-64-v3") == ["float32"]  # These multiply float32.


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_cpu_that_multiplies_float32_rounds_between_layers_in_their_kernels(precision):
    def layers(x):
        return model.down(rf.relu(model.up(rf.normalize(x, axis=feat))))

    export = dimc.export({"x": floats(batch, feat)}, model=model)(layers)
    text = dimc.compile(export, weights=W, precision=precision, arch="x86-64-v3").text("iree")
    assert len(re.findall(r"flow.dispatch @dimc", text)) == 3 and "linalg.generic" not in text


def test_gradients_are_contracted_in_the_same_precision():
    @dimc.export({"x": floats(points, feat)}, model=model)
    def gradient(x):
        return rf.gradients(model.up(x) * 0.1, [x])[0]

    result = dimc.interpret(gradient, weights=W, precision="bfloat16")(x=np.ones((1, 32)))["output"]
    rounded = rounder("bfloat16")
    assert_rows(result, [rounded(W["up.weight"]).sum(1) * rounded(0.1)], 1e-6)


def test_a_spectrum_keeps_its_precision():
    @dimc.export({"audio": floats(batch, time)})
    def features(audio):
        return rf.audio.log_mel_filterbank_from_raw(audio, in_spatial_dim=time, out_dim=feat)[0]

    audio = [row * 30000 for row in random_rows([800])]
    exact, half = (dimc.interpret(features, precision=each)(audio=audio)["output"] for each in ("float32", "float16"))
    np.testing.assert_array_equal(half, exact)


def test_what_is_refused():
    for function in (dimc.compile, dimc.interpret):
        with pytest.raises(dimc.DimcError, match="precision is one of float32, bfloat16, float16, not 'half'"):
            function(forward, weights=W, precision="half")
    with pytest.raises(dimc.DimcError, match=r"the weight up.weight holds 100000.0, which is too large for float16"):
        dimc.compile(forward, weights=W | {"up.weight": np.full((32, 48), 1e5, "float32")}, precision="float16")
