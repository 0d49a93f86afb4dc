import copy

import numpy as np
import pytest

import dimc.frontend as rf
from dimc.frontend.core.parameter import initial_value
from tests.support import reference
from tests.support.suite import Suite, assert_rows, batch, floats, ints, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(8, name="feat")
hidden = rf.Dim(5, name="hidden")
vocab = rf.Dim(11, name="vocab")
HEADS = {"key_dim_total": rf.Dim(12, name="key"), "value_dim_total": rf.Dim(6, name="value"), "num_heads": 2}


class Layers(rf.Module):
    def __init__(self):
        self.stack = rf.Sequential(rf.Linear(feat, feat), rf.gelu, rf.Linear(feat, hidden, with_bias=False))
        self.embedding = rf.Embedding(vocab, feat)
        self.norm = rf.LayerNorm(feat)
        self.rms = rf.RMSNorm(feat)
        self.attention = rf.SelfAttention(feat, hidden, **HEADS)
        self.cross = rf.CrossAttention(hidden, feat, None, **HEADS)


model = Layers()
suite = Suite(model)
weights = suite.weights


@suite.export
def layers(x=floats(batch, time, feat), z=floats(batch, other, hidden)):
    return {
        "stack": model.stack(rf.dropout(x, 0.5)),
        "norm": model.norm(x + 100),
        "rms": model.rms(x),
        "attention": model.attention(x, axis=time),
        "cross": model.cross(x, model.cross.transform_encoder(z, axis=other)),
        "causal": rf.dot_attention(x, x, x, key_dim=feat, axis=time, causal_query_spatial_dim=time),
    }


@suite.export
def tied(ids=ints(batch, time, sparse_dim=vocab)):
    embedded = model.embedding(ids)
    return {"embedded": embedded, "logits": rf.matmul(embedded, model.embedding.weight, reduce=feat)}


def _self_attention(row):
    qkv = reference.linear(row, weights, "attention.qkv").reshape(len(row), 2, 15)
    heads = reference.attention(*np.split(qkv, [6, 12], -1))
    return reference.linear(heads.reshape(len(row), 6), weights, "attention.proj")


def _cross_attention(row, encoded):
    q = reference.linear(row, weights, "cross.q").reshape(len(row), 2, 6)
    k, v = np.split(reference.linear(encoded, weights, "cross.kv").reshape(len(encoded), 2, 9), [6], -1)
    return reference.attention(q, k, v).reshape(len(row), 6)


def _causal(row):
    steps = [reference.attention(row[[t], None], row[: t + 1, None], row[: t + 1, None])[0, 0] for t in range(len(row))]
    return np.reshape(steps, row.shape)


@pytest.mark.parametrize(("times", "others"), [([7, 0, 1, 20], [3, 2, 9, 0]), ([2], [1])], ids=str)
def test_layers(backend, times, others):
    rows = random_rows(times, 8)
    encoded = random_rows(others, 5, seed=1)
    result = suite.on(backend).layers(x=poisoned(rows), time=times, z=poisoned(encoded), other=others)
    expected = {
        "stack": lambda row: reference.gelu(reference.linear(row, weights, "stack.0")) @ weights["stack.2.weight"],
        "norm": lambda row: reference.layer_norm(row + 100, weights, "norm"),
        "rms": lambda row: row / np.sqrt((row**2).mean(-1, keepdims=True) + 1e-6) * weights["rms.scale"],
        "attention": _self_attention,
        "causal": _causal,
    }
    for name, function in expected.items():
        assert_rows(result.rows(name), [function(row) for row in rows], 2e-5)
    assert_rows(result.rows("cross"), list(map(_cross_attention, rows, encoded)))


def test_embedding_tied_to_the_output(backend):
    ids = [[3, 10, 0], [], [7]]
    table = weights["embedding.weight"]
    result = suite.on(backend).tied(ids=ids)
    assert_rows(result.rows("embedded"), [table[row] for row in ids])
    assert_rows(result.rows("logits"), [table[row] @ table.T for row in ids])


def test_parameters_are_named_by_attribute_path():
    outer = rf.Module()
    outer.layers = [rf.Linear(feat, feat), {"last": rf.RMSNorm(feat)}]
    outer.tied = outer.layers[0].weight
    outer.parent = outer
    outer.list = rf.ModuleList({"first": rf.Embedding(vocab, feat)})
    assert {name for name, _ in outer.named_parameters()} == {
        "tied",
        "layers.0.bias",
        "layers.1.last.scale",
        "list.first.weight",
    }


def test_a_deep_copy_has_its_own_parameters_and_the_same_dims():
    clone = copy.deepcopy(model.stack)
    assert not set(clone.parameters()) & set(model.stack.parameters())
    assert clone[0].weight.dims == model.stack[0].weight.dims


def test_sequential_passes_keywords_to_those_who_take_them():
    collected = {}
    steps = rf.Sequential(lambda x, by: x * by, abs, lambda x, **_: x + 1)
    assert steps(3, by=-2, collected_outputs=collected) == 7
    assert collected == {"0": -6, "1": 6, "2": 7}


@pytest.mark.parametrize(
    ("initial", "deviation"),
    [(rf.init.Glorot(), (2 / 400) ** 0.5), (rf.init.He(), (2 / 100) ** 0.5), (rf.init.Normal(3, truncated=False), 3)],
)
def test_initial_values(initial, deviation):
    parameter = rf.Parameter([rf.Dim(100), rf.Dim(300)], initial=initial)
    values = initial_value(parameter, "weight")
    assert values.std() == pytest.approx(deviation, rel=0.02)
    assert np.array_equal(values, initial_value(parameter, "weight"))
    assert not np.array_equal(values, initial_value(parameter, "another"))
