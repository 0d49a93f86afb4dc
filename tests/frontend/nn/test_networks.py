"""The larger layers, against NumPy written from their formulas."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.frontend.decoder.transformer import FeedForwardGated, TransformerDecoder
from dimc.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder, ConformerEncoderLayer
from dimc.frontend.encoder.transformer import TransformerEncoder
from tests.support import reference
from tests.support.reference import sinusoids
from tests.support.suite import batch, other, random_weights, time
from tests.support.table import Table, feat, vocab

pytestmark = pytest.mark.thorough_if_compiled

wide = rf.Dim(8, name="wide")
inner = rf.Dim(6, name="inner")
HEADS = {"key_dim_total": wide, "value_dim_total": wide, "num_heads": 2}
subsample = ConformerConvSubsample(feat, out_dims=[3, 2], filter_sizes=[3, 3], strides=[1, (2, 1)], pool_sizes=[(1, 2)])
model = rf.ModuleList(
    {
        "group": rf.GroupNorm(feat, num_groups=2),
        "batch": rf.BatchNorm(feat),
        "relative": rf.RelPosSelfAttention(feat, None, **HEADS),
        "learned": rf.RelPosSelfAttention(
            feat,
            None,
            **HEADS,
            with_linear_pos=False,
            with_pos_bias=False,
            learnable_pos_emb=True,
            learnable_pos_emb_clipping=2,
            separate_pos_emb_per_head=False,
        ),
        "rotary": rf.RotaryPosSelfAttention(feat, feat, **HEADS),
        "causal": rf.CausalSelfAttention(feat, feat, **HEADS),
        "rotary_causal": rf.RotaryPosCausalSelfAttention(feat, feat, **HEADS),
        "gated": FeedForwardGated(feat, ff_dim=inner),
        "conformer": ConformerEncoder(feat, wide, num_layers=1, num_heads=2, conv_kernel_size=4, input_layer=subsample),
        "encoder": TransformerEncoder(vocab, wide, num_layers=1, num_heads=2),
        "decoder": TransformerDecoder(feat, vocab, wide, num_layers=1, num_heads=2, ff_dim=6),
    }
)
w = random_weights(model)


def linear(x, name):
    return reference.linear(x, w, name)


def norm(x, name):
    return reference.layer_norm(x, w, f"{name}_layer_norm")


def swish(x):
    return x / (1 + np.exp(-x))


def batch_norm(x, name):
    normalised = (x - w[f"{name}.running_mean"]) / np.sqrt(w[f"{name}.running_variance"] + 1e-3)
    return normalised * w[f"{name}.gamma"] + w[f"{name}.beta"]


def rotated(x):
    turns = np.exp(1j * np.outer(range(len(x)), [1, 0.01]))[:, None]
    return ((x[..., ::2] + 1j * x[..., 1::2]) * turns).view(float)


def attention(x, name, *, causal=False, rotary=False, distance_scores=None):
    q, k, v = np.split(linear(x, f"{name}.qkv").reshape(len(x), 2, 12), 3, -1)
    q, k = (rotated(q), rotated(k)) if rotary else (q, k)
    distance = np.arange(len(x)) - np.arange(len(x))[:, None]
    scores = np.einsum("qhd,khd->hqk", q + w.get(f"{name}.pos_bias_u", 0), k)
    if distance_scores:
        scores += distance_scores(q, distance, name)
    weights = reference.softmax(np.where(causal & (distance > 0), -np.inf, scores / 2))
    out = np.einsum("hqk,khd->qhd", weights, v).reshape(len(x), 8)
    return linear(out, f"{name}.proj") if f"{name}.proj.weight" in w else out


def xl_scores(q, distance, name):
    size = len(w[f"{name}.linear_pos.weight"])
    keys = linear(sinusoids(distance.ravel(), size, size // 2), f"{name}.linear_pos").reshape(*distance.shape, 2, 4)
    return np.einsum("qhd,qkhd->hqk", q + w[f"{name}.pos_bias_v"], keys)


def learned_scores(q, distance, name):
    return np.einsum("qhd,qkd->hqk", q, w[f"{name}.learned_pos_emb.pos_emb"][distance.clip(-2, 2) + 2])


def feed_forward(x, name, activation=lambda x: x.clip(0)):
    return linear(activation(linear(norm(x, name), f"{name}.linear_ff")), f"{name}.linear_out")


def conformer(x):
    x = reference.conv(x[..., None], w, "conformer.input_layer.conv_layers.0").clip(0)
    x = reference.conv(x.reshape(-1, 2, 2, 3).max(2), w, "conformer.input_layer.conv_layers.1", "same", [2, 1]).clip(0)
    x = linear(x.reshape(-1, 4), "conformer.input_projection")
    at = "conformer.layers.0."
    x += feed_forward(x, at + "ffn1", swish) / 2
    x += attention(norm(x, at + "self_att"), at + "self_att", distance_scores=xl_scores)
    values, gates = np.split(linear(norm(x, at + "conv"), at + "conv_block.positionwise_conv1"), 2, -1)
    mixed = reference.conv(values / (1 + np.exp(-gates)), w, at + "conv_block.depthwise_conv")
    x += linear(swish(batch_norm(mixed, at + "conv_block.norm")), at + "conv_block.positionwise_conv2")
    return norm(x + feed_forward(x, at + "ffn2", swish) / 2, at + "final")


def transformer(name, ids, encoded=None):
    x = w[f"{name}.input_embedding.weight"][ids] * 8**0.5 + sinusoids(range(len(ids)), 8, 3)
    at = f"{name}.layers.0."
    x += attention(norm(x, at + "self_att"), at + "self_att", causal=encoded is not None)
    if encoded is not None:
        q = linear(norm(x, at + "cross_att"), at + "cross_att.q").reshape(-1, 2, 4)
        k, v = np.split(linear(encoded, at + "cross_att.kv").reshape(-1, 2, 8), 2, -1)
        x += linear(reference.attention(q, k, v).reshape(-1, 8), at + "cross_att.proj")
    return norm(x + feed_forward(x, at + "ff"), f"{name}.final")


def decode(z, *pieces, **options):
    decoder = model["decoder"]
    state = decoder.default_initial_state(batch_dims=[batch])
    encoder = decoder.transform_encoder(z, axis=other)
    for ids, dim in pieces:
        logits, state = decoder(ids, spatial_dim=dim, state=state, encoder=encoder, **options)
    return logits


def logits(z, *pieces):
    return transformer("decoder", np.concatenate(pieces), z) @ w["decoder.input_embedding.weight"].T


def continued(x, z):
    layer = model["rotary_causal"]
    return layer(x, time, state=layer(z, other, state=layer.default_initial_state(batch_dims=[batch]))[1])


def group_norm(x):
    halves = x.reshape(-1, 2, 2)
    normalised = (halves - halves.mean(-1, keepdims=True)) / np.sqrt(halves.var(-1, keepdims=True) + 1e-6)
    return normalised.reshape(-1, 4) * w["group.scale"] + w["group.bias"]


def gated(x):
    values, gates = np.split(linear(x, "gated.linear_ff"), 2, -1)
    return linear(swish(values) * gates, "gated.linear_out")


test_rows = Table(
    {
        "GroupNorm": (lambda x: model["group"](x), group_norm),
        "BatchNorm": (lambda x: model["batch"](x), lambda x: batch_norm(x, "batch")),
        "sinusoids": (
            lambda n: rf.sinusoidal_positional_encoding(spatial_dim=time, feat_dim=wide, offset=n).copy_transpose(
                [batch, time, wide]
            ),
            lambda n, x: sinusoids(n + np.arange(len(x)), 8, 3),
        ),
        "distances": (
            lambda: rf.relative_positional_encoding(
                query_spatial_dim=time, key_value_spatial_dim=other, feat_dim=wide, query_offset=1
            ),
            lambda x, z: sinusoids(np.arange(-max(len(x) - 1, 0), len(z)) - 1, 8, 4),
        ),
        "relative": (
            lambda x: model["relative"](x, axis=time),
            lambda x: attention(x, "relative", distance_scores=xl_scores),
        ),
        "learned": (
            lambda x: model["learned"](x, axis=time),
            lambda x: attention(x, "learned", distance_scores=learned_scores),
        ),
        "rotary": (lambda x: model["rotary"](x, axis=time), lambda x: attention(x, "rotary", rotary=True)),
        "causal": (lambda x: model["causal"](x, time), lambda x: attention(x, "causal", causal=True)),
        "continued": (
            continued,
            lambda x, z: attention(np.vstack([z, x]), "rotary_causal", causal=True, rotary=True)[len(z) :],
        ),
        "gated": (lambda x: model["gated"](x), gated),
        "conformer": (lambda x: model["conformer"](x, in_spatial_dim=time), conformer),
        "encoder": (lambda ids: model["encoder"](ids, spatial_dim=time), lambda ids: transformer("encoder", ids)),
        "decoder": (
            lambda z, ids, ids2: decode(z, (ids2, other), (ids, time)),
            lambda z, ids, ids2: logits(z, ids2, ids)[len(ids2) :],
        ),
    },
    model,
    tolerance=1e-4,
).test()


def test_batch_norm_without_running_statistics():
    layer = rf.BatchNorm(rf.Dim(1), affine=False, track_running_stats=False, eps=0)
    export = dimc.export({"x": dimc.Spec([batch, time, layer.in_dim], "float32")})(lambda x: layer(x))
    result = dimc.interpret(export)(x=[[[1], [1], [5]], [[5]]])
    assert result["output"][..., 0].tolist() == [[-1, -1, 1], [1, 0, 0]]


def test_layers_are_described_by_classes_dicts_and_examples():
    example = ConformerEncoderLayer(
        wide,
        num_heads=2,
        ff=rf.build_dict(FeedForwardGated, ff_dim=6),
        self_att={"class": "rf.RotaryPosSelfAttention", "with_bias": False},
        conv_norm=rf.GroupNorm,
        conv_norm_opts={"num_groups": 2},
        norm={"class": "returnn.frontend.normalization.RMSNorm"},
    )
    encoder = ConformerEncoder(wide, wide, num_layers=2, input_layer=None, encoder_layer=example)
    shapes = {name: [dim.size for dim in each.dims] for name, each in encoder.named_parameters()}
    assert shapes["layers.1.ffn2.linear_ff.weight"] == [8, 12] and shapes["layers.0.conv_block.norm.scale"] == [8]
    assert not {"layers.0.self_att.qkv.bias", "layers.0.final_layer_norm.bias", "input_projection.weight"} & set(shapes)
    assert len(shapes) == 2 * len(list(example.parameters()))
    with pytest.raises(dimc.DimcError, match=r"no class or function 'rf\.Nothing'"):
        rf.build_from_dict({"class": "rf.Nothing"})


def test_the_subsampling_knows_its_sizes():
    assert (subsample.out_dim.size, subsample.downsample_factor) == (4, 2)
    assert subsample.get_out_spatial_dim(time) == time.ceildiv_right(2)
    assert set(model["encoder"].default_initial_state(batch_dims=[])) == {"0", "pos"}
