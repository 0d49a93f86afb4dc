"""Kernels are chosen by pattern, however the model spells it."""

import math

import pytest

import dimc
import dimc.frontend as rf
from dimc.passes.explain import explain
from dimc.targets import find_target
from tests.support.programs import after, op_counts, traced
from tests.support.suite import batch, floats, other, time

pytestmark = pytest.mark.fast

feat = rf.Dim(12, name="feat")
heads = rf.Dim(3, name="heads")
head = rf.Dim(4, name="head")
model = rf.ModuleList(rf.Linear(feat, feat) for _ in range(3))


def exported(function, time=time):
    specs = {"x": floats(batch, time, feat), "z": floats(batch, other, feat)}
    return dimc.export(specs, model=model)(lambda x, z: function(x, z))


def work(function, time=time):
    """The ops that do arithmetic on floats, after fusion."""
    values = after(traced(exported(function, time)), ["fuse"]).values()
    idle = ("read_parameter", "constant", "slice", "split", "merge", "rename", "concat", "mask", "broadcast")
    return [each.op.mnemonic for each in values if each.dtype == "float32" and each.op.mnemonic not in idle]


def by_head(x):
    return [rf.split_dims(layer(x), axis=feat, dims=[heads, head]) for layer in model]


def by_hand(x, scores_of, softmax=rf.softmax):
    time = x.dims[1]
    q, k, v = by_head(x)
    k, keys = rf.replace_dim(k, in_dim=time)
    v, _ = rf.replace_dim(v, in_dim=time, out_dim=keys)
    return rf.matmul(softmax(scores_of(q, k), axis=keys), v, reduce=keys)


def spelled_out_softmax(x, axis):
    powers = rf.exp(x - rf.reduce_max(x, axis=axis))
    return powers / rf.reduce_sum(powers, axis=axis)


@pytest.mark.parametrize(
    "attention",
    [
        lambda x, z: rf.dot_attention(*by_head(x), key_dim=head, axis=x.dims[1]),
        lambda x, z: by_hand(x, lambda q, k: rf.matmul(q, k, reduce=head)),
        lambda x, z: by_hand(x, lambda q, k: rf.matmul(k, q, reduce=head) / math.sqrt(4)),
        lambda x, z: by_hand(x, lambda q, k: rf.matmul(0.5 * q, k, reduce=head)),
        lambda x, z: by_hand(x, lambda q, k: rf.matmul(q, k, reduce=head) * rf.rsqrt(rf.constant(4.0, dims=[]))),
        lambda x, z: by_hand(x, lambda q, k: rf.matmul(q, k, reduce=head), spelled_out_softmax),
    ],
)
@pytest.mark.parametrize("dim", [time, rf.Dim(name="dense"), rf.Dim(9, name="fixed")], ids=str)
def test_attention_with_merged_projections(attention, dim):
    assert work(attention, dim) == ["fused_linear", "attention"]


def test_cross_attention_merges_keys_and_values():
    def cross(x, z):
        return rf.dot_attention(by_head(x)[0], *by_head(z)[1:], key_dim=head, axis=other)

    assert work(cross) == ["fused_linear", "fused_linear", "attention"]


def test_attention_whose_weights_are_an_output_keeps_them():
    def inspected(x, z):
        weights = rf.softmax(rf.matmul(x, z, reduce=feat), axis=other)
        return {"weights": weights, "out": rf.matmul(weights, z, reduce=other)}

    assert "attention" not in work(inspected)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, z: x + rf.gelu(model[0](x)), ["fused_linear"]),
        (lambda x, z: rf.elu(model[0](x)) * 2, ["fused_linear"]),
        (lambda x, z: rf.silu(model[0](x)) * model[1](x), ["fused_linear", "fused_linear"]),
        (lambda x, z: {"a": (y := model[0](x)), "b": rf.relu(y)}, ["fused_linear", "select"]),
        (lambda x, z: rf.normalize(x + model[0](x), axis=feat) * model[1].bias, ["fused_linear", "row_reduction"]),
        (lambda x, z: x / rf.sqrt(rf.reduce_mean(x**2, axis=feat) + 1e-5), ["row_reduction"]),
        (
            lambda x, z: (x - (m := rf.reduce_mean(x, axis=feat))) / (rf.reduce_mean(x * x, axis=feat) - m),
            ["row_reduction"],
        ),
        (lambda x, z: rf.log_softmax(x, axis=feat), ["row_reduction"]),
        (lambda x, z: rf.reduce_sum(x, axis=feat), ["reduce"]),
        (lambda x, z: rf.reduce_argmax(model[0](x), axis=feat), ["fused_linear", "select"]),
    ],
)
def test_epilogues_and_norms(function, expected):
    assert work(function) == expected


def test_a_whole_layer_stays_packed():
    def layer(x, z):
        attended = by_hand(x + rf.range_over_dim(time), lambda q, k: rf.matmul(q, k, reduce=head))
        return rf.normalize(x + model[0](rf.merge_dims(attended, dims=[heads, head], out_dim=feat)[0]), axis=feat)

    values = after(traced(exported(layer)), ["fuse", "pack"]).values()
    padded = [each.op.mnemonic for each in values if {"batch", "time"} <= {dim.name for dim in each.dims}]
    assert padded == ["slice", "binary", "gather", "mask"]  # The input; each token's place, unpacking, zero padding.
    assert op_counts(exported(layer), ["fuse", "pack"])["search_sorted"] == 1


def test_cheap_programs_are_not_packed():
    assert op_counts(exported(lambda x, z: rf.tanh(x) * 2), ["fuse", "pack"])["gather"] == 0


def test_a_backward_pass_is_packed_and_its_products_reach_kernels():
    def gradients(x, z):
        heads_out = by_hand(rf.gelu(model[0](x)), lambda q, k: rf.matmul(q, k, reduce=head))
        return dict(zip("abc", rf.gradients(heads_out**2, [layer.weight for layer in model]), strict=True))

    values = list(after(traced(exported(gradients)), ["fuse", "pack"]).values())
    dots = [each for each in values if each.op.mnemonic == "dot"]
    assert [[dim.name for dim in each.op.dims] for each in dots] == [["time_tokens"]] * 4
    assert sum(each.op.mnemonic == "packed_attention_sum" for each in values) == 4
    assert not any(batch in each.dims for each in values if each.op.mnemonic == "fused_linear")


def test_the_passes_say_why_they_left_something():
    def inspected(x, z):
        weights = rf.softmax(rf.matmul(x, z, reduce=feat), axis=other)
        return {"weights": weights, "out": rf.matmul(weights, z, reduce=other)}

    (remarks,) = explain(traced(exported(inspected)), find_target("cpu", None).kernels).values()
    assert {(each.what, each.packing) for each in remarks} >= {
        ("attention, not fused: its weights are used elsewhere too", ""),
        (
            "contraction, with no epilogue fused: neither side is a matrix of static size",
            "padded, but it skips the padding",
        ),
    }


@pytest.mark.parametrize(
    "function",
    [
        lambda x, z: {"scores": (y := model[0](x)), "best": rf.reduce_argmax(y, axis=feat)},
        lambda x, z: {"largest": rf.reduce_max(y := model[0](x), axis=feat), "best": rf.reduce_argmax(y, axis=feat)},
        lambda x, z: rf.reduce_argmin(model[0](x), axis=feat),
        lambda x, z: rf.reduce_argmax(model[0](x), axis=x.dims[1]),
    ],
)
def test_only_a_private_argmax_over_the_columns_joins_its_layer(function):
    values = after(traced(exported(function, rf.Dim(9, name="fixed"))), ["fuse"]).values()
    assert [each.op.argmax for each in values if each.op.mnemonic == "fused_linear"] == [False]
