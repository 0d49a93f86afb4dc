import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.passes.quantize import quantize
from dimc.runtime.artifact import open_artifact
from tests.support.programs import after, traced
from tests.support.suite import assert_rows, batch, floats, ints, random_weights, time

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
    assert narrow == (set() if backend == "vulkan" else {"embedding.weight", "mix.weight"})


def test_the_kernels_read_int8_weights():
    program, _ = quantize(traced(forward), WEIGHTS)
    layers = [each for each in after(program, ["fuse"], "cuda").values() if each.op.mnemonic == "fused_linear"]
    assert [layer.operands[1].dtype for layer in layers] == ["int8", "int8"]


def test_what_cannot_be_quantized():
    writing = dimc.export({"x": floats(feat)}, model=model)(lambda x: model.mix.bias.assign(x) or x)
    with pytest.raises(dimc.DimcError, match="compile its inference alone"):
        dimc.compile(writing, weights=WEIGHTS, quantize="int8")
    with pytest.raises(dimc.DimcError, match='takes "int8"'):
        dimc.compile(forward, weights=WEIGHTS, quantize="int4")
