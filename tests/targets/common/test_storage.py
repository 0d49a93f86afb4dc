"""The parameter table."""

import zlib

import ml_dtypes
import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.runtime.artifact import open_artifact
from tests.support import reference
from tests.support.suite import Suite, assert_rows, batch, floats, ints, random_rows, time

pytestmark = pytest.mark.thorough

feat = rf.Dim(64, name="feat")
vocab = rf.Dim(192, name="vocab")
model = rf.Module()
model.embedding = rf.Embedding(vocab, feat)
model.trained = rf.Linear(feat, feat, with_bias=False)
model.q, model.k, model.v = (rf.Linear(feat, feat, with_bias=False) for _ in range(3))
model.a_b = rf.Parameter([feat])
model.a = {"b": rf.Parameter([feat])}
suite = Suite(model)


@suite.export
def language_model(ids=ints(batch, time, sparse_dim=vocab)):
    x = model.embedding(ids)
    attended = rf.dot_attention(model.q(x), model.k(x), model.v(x), key_dim=feat, axis=time)
    return rf.matmul(attended, model.embedding.weight, reduce=feat).copy_transpose([batch, time, vocab])


@suite.export
def other_uses(x=floats(batch, feat), p=floats(batch, vocab)):
    model.trained.weight.assign(model.trained.weight * 2)
    return {
        "key_alone": model.k(x),
        "soft_embedding": rf.matmul(p, model.embedding.weight, reduce=vocab),
        "weight": model.v.weight,
        "trained": model.trained(x),
        "similar_names": model.a_b - model.a["b"],
    }


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("storage") / "model.vmfb"
    dimc.compile(suite.exports, weights=suite.weights).save(path)
    return path


def test_every_weight_is_stored_once(path):
    manifest = open_artifact(path).manifest
    table = {each.name: each for each in manifest.parameters}
    assert manifest.weight_bytes == sum(array.nbytes for array in suite.weights.values())
    assert [table[f"{name}.weight"].panels.first_column for name in "qkv"] == [0, 64, 128]
    assert len({table[f"{name}.weight"].buffer for name in "qkv"}) == 1
    assert table["embedding.weight"].panels.depth_axes == [1]
    assert (table["trained.weight"].mutable, table["trained.weight"].panels) == (True, None)
    assert {name: each.crc32 for name, each in table.items()} == {
        name: zlib.crc32(array.tobytes()) for name, array in suite.weights.items()
    }


def test_packed_weights_serve_every_use(path):
    loaded = dimc.load(path)
    weights = suite.weights
    table = weights["embedding.weight"]
    (x,) = random_rows([3], 64)
    (p,) = random_rows([3], 192)
    qkv = [(table[[5, 191, 0]] @ weights[f"{name}.weight"])[:, None] for name in "qkv"]
    assert_rows(loaded.language_model(ids=[[5, 191, 0]])["output"], [reference.attention(*qkv)[:, 0] @ table.T])
    result = loaded.other_uses(x=x, p=p)
    assert_rows(result["key_alone"], x @ weights["k.weight"])
    assert_rows(result["soft_embedding"], p @ table)
    assert_rows(result["trained"], 2 * x @ weights["trained.weight"])
    assert np.array_equal(result["weight"], weights["v.weight"])
    assert np.array_equal(result["similar_names"], weights["a_b"] - weights["a.b"])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_stay_so_and_compute_in_float32(tmp_path, dtype):
    narrow = {name: array.astype(dtype) for name, array in suite.weights.items()}
    dimc.compile(language_model, weights=narrow).save(tmp_path / "model.vmfb")
    manifest = open_artifact(tmp_path / "model.vmfb").manifest
    assert manifest.weight_bytes == 2 * 64 * (192 + 3 * 64)
    wide = dimc.interpret(language_model, weights={name: array.astype("float32") for name, array in narrow.items()})
    for ids in ([[5]], [list(range(5))], [list(range(100)), [7]]):
        result = dimc.load(tmp_path / "model.vmfb").language_model(ids=ids)
        assert_rows(result.rows("output"), wide(ids=ids).rows("output"))
