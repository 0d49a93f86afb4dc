"""The layers of speech models, against NumPy written from their formulas."""

import numpy as np
import pytest

import dimc.frontend as rf
from dimc.frontend.encoder.conformer import ConformerConvSubsample
from dimc.frontend.encoder.conformer_v2 import ConformerEncoderV2, ConformerFrontend
from dimc.frontend.encoder.e_branchformer import EBranchformerLayer
from tests.support import reference
from tests.support.suite import Suite, assert_rows, batch, floats, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(4, name="feat")
wide = rf.Dim(8, name="wide")
model = rf.Module()
model.zoneout = rf.ZoneoutLSTM(
    feat, wide, zoneout_factor_cell=0.25, zoneout_factor_output=0.5, forget_bias=1.0, parts_order="jifo"
)
model.causal = rf.RelPosCausalSelfAttention(feat, None, key_dim_total=wide, value_dim_total=wide, num_heads=2)
model.front = ConformerFrontend(
    feat,
    wide,
    input_layer=rf.build_dict(ConformerConvSubsample, out_dims=[2], filter_sizes=[3], strides=[(2, 1)]),
    input_embedding_scale=3.0,
)
model.branches = ConformerEncoderV2(
    wide, num_layers=1, num_heads=2, encoder_layer=rf.build_dict(EBranchformerLayer, cgmlp_conv_kernel=5)
)
model.group = rf.GroupNormSpatial(feat, num_groups=2)
model.normalize = rf.Normalize(param_dims=feat)
model.learned = rf.LearnedRelativePositionalEncoding(feat, clipping=1)
suite = Suite(model)
w = suite.weights
LENGTHS = [5, 1, 8]
ROWS = random_rows(LENGTHS, 4)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@suite.export
def zoneout(x=floats(batch, time, feat)):
    out, last = model.zoneout(x, state=model.zoneout.default_initial_state(batch_dims=[batch]), spatial_dim=time)
    return {"out": out, "c": last.c}


def _zoneout(row):
    h = [np.zeros(8)]
    c = np.zeros(8)
    for frame in row:
        gates = w["zoneout.ff_weight"] @ frame + w["zoneout.rec_weight"] @ h[-1] + w["zoneout.bias"]
        candidate, admit, keep, emit = gates.reshape(4, 8)
        cell = sigmoid(keep + 1) * c + sigmoid(admit) * np.tanh(candidate)
        h.append(0.5 * sigmoid(emit) * np.tanh(cell) + 0.5 * h[-1])
        c = 0.75 * cell + 0.25 * c
    return np.array(h)[1:], c


def test_zoneout(backend):
    result = suite.on(backend).zoneout(x=poisoned(ROWS), time=LENGTHS)
    assert_rows(result.rows("out"), [_zoneout(row)[0] for row in ROWS])
    assert_rows(result["c"], [_zoneout(row)[1] for row in ROWS])


def relative_attention(x, name, *, causal):
    q, k, v = np.split(reference.linear(x, w, f"{name}.qkv").reshape(len(x), 2, 12), 3, -1)
    distance = np.arange(len(x)) - np.arange(len(x))[:, None]
    waves = reference.sinusoids(distance.ravel(), x.shape[1], x.shape[1] // 2)
    keys = reference.linear(waves, w, f"{name}.linear_pos").reshape(*distance.shape, 2, 4)
    scores = np.einsum("qhd,khd->hqk", q + w[f"{name}.pos_bias_u"], k)
    scores += np.einsum("qhd,qkhd->hqk", q + w[f"{name}.pos_bias_v"], keys)
    weights = reference.softmax(np.where(causal & (distance > 0), -np.inf, scores / 2))
    return np.einsum("hqk,khd->qhd", weights, v).reshape(len(x), 8)


@suite.export
def causal(x=floats(batch, time, feat), z=floats(batch, other, feat)):
    first, state = model.causal(x, axis=time)
    second, state = model.causal(z, axis=other, state=state)
    step, _ = model.causal(rf.ones([batch, feat]), axis=rf.single_step_dim, state=state)
    return {"first": first, "second": second, "step": step}


def test_relative_causal_attention_goes_on_from_its_state(backend):
    more = random_rows([2, 3, 0], 4, seed=1)
    result = suite.on(backend).causal(x=poisoned(ROWS), time=LENGTHS, z=more)
    wholes = [np.vstack([x, z, np.ones(4)]) for x, z in zip(ROWS, more, strict=True)]
    outputs = [(relative_attention(x, "causal", causal=True), n) for x, n in zip(wholes, LENGTHS, strict=True)]
    assert_rows(result.rows("first"), [out[:length] for out, length in outputs])
    assert_rows(result.rows("second"), [out[length:-1] for out, length in outputs])
    assert_rows(result["step"], [out[-1] for out, _ in outputs])


@suite.export
def branchformer(x=floats(batch, time, feat)):
    frames, dim = model.front(x, in_spatial_dim=time)
    return model.branches(frames, spatial_dim=dim).copy_transpose([batch, dim, wide])


def _branchformer(row):
    at = "branches.layers.0."

    def linear(x, name):
        return reference.linear(x, w, at + name)

    def norm(x, name):
        return reference.layer_norm(x, w, f"{at}{name}_layer_norm")

    def half_block(x, name):
        hidden = linear(norm(x, name), f"{name}.linear_ff")
        return x + linear(hidden * sigmoid(hidden), f"{name}.linear_out") / 2

    x = reference.conv(row[..., None], w, "front.input_layer.conv_layers.0", "same", [2, 1]).clip(0)
    x = half_block(3 * reference.linear(x.reshape(-1, 8), w, "front.input_projection"), "ffn1")
    far = linear(relative_attention(norm(x, "self_att"), at + "self_att", causal=False), "self_att.proj")
    gate, values = np.split(reference.gelu(linear(norm(x, "cgmlp"), "cgmlp.linear_ff")), 2, -1)
    gate = reference.conv(reference.layer_norm(gate, w, at + "cgmlp.norm"), w, at + "cgmlp.conv")
    both = np.hstack([far, linear(gate * values, "cgmlp.linear_out")])
    x += linear(both + reference.conv(both, w, at + "merge.depthwise_conv_fusion"), "merge.merge_proj")
    return norm(half_block(x, "ffn2"), "final")


def test_e_branchformer(backend):
    result = suite.on(backend).branchformer(x=poisoned(ROWS), time=LENGTHS)
    assert_rows(result.rows("output"), [_branchformer(row) for row in ROWS])


@suite.export
def small_layers(x=floats(batch, time, feat)):
    keys = rf.Dim(time.get_size_tensor(), name="keys")
    pairs = {"query_spatial_dim": time, "key_value_spatial_dim": keys}
    encoded, distances = model.learned(**pairs)
    by_distance = rf.matmul(x, encoded, reduce=feat)
    return {
        "group": model.group(x, spatial_dim=time),
        "normalize": model.normalize(x, axis=time),
        "waves": rf.sinusoidal_encoding(rf.gather(x, indices=0, axis=feat), feat_dim=wide),
        "matrix": rf.matmul(x, model.learned.full_matrix(**pairs), reduce=feat).copy_transpose([batch, time, keys]),
        "shifted": rf.RelPosSelfAttention._rel_shift(by_distance, time, distances, keys).copy_transpose(
            [batch, time, keys]
        ),
    }


def test_norms_and_encodings(backend):
    def normalised(x, axes):
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-6)

    result = suite.on(backend).small_layers(x=poisoned(ROWS), time=LENGTHS)
    groups = [normalised(row.reshape(-1, 2, 2), (0, 2)).reshape(-1, 4) for row in ROWS]
    assert_rows(result.rows("group"), [each * w["group.scale"] + w["group.bias"] for each in groups])
    assert_rows(result.rows("normalize"), [normalised(x, 0) * w["normalize.scale"] + w["normalize.bias"] for x in ROWS])
    assert_rows(result.rows("waves"), [reference.sinusoids(row[:, 0], 8, 3) for row in ROWS])
    for number, row in enumerate(ROWS):
        distance = (np.arange(len(row)) - np.arange(len(row))[:, None]).clip(-1, 1)
        scores = np.einsum("qd,qkd->qk", row, w["learned.pos_emb"][distance + 1])
        assert_rows([result[name][number, : len(row), : len(row)] for name in ("matrix", "shifted")], [scores] * 2)
