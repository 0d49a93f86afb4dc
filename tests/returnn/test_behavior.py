"""What differs between behaviour versions, against NumPy on each row alone."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.frontend.compat.behavior import behaving
from dimc.frontend.decoder.transformer import TransformerDecoder
from dimc.returnn.config import ReturnnConfig, behavior_of
from tests.support.suite import Suite, assert_rows, batch, floats, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(2, name="feat")
out = rf.Dim(3, name="out")
conv = rf.Conv1d(feat, out, 5, strides=3, padding="same")
suite = Suite(conv)
ROWS = random_rows([7, 8, 9, 1, 2], 2)


def version(number, **options):
    return behaving(behavior_of(ReturnnConfig({"behavior_version": number, **options})))


def windows(row, size, stride, fill, *, is_consistent=False):
    """TensorFlow pads as little as it can, and the odd frame at the end. RETURNN now pads as for a stride of 1."""
    places = -(-len(row) // stride)
    left = (size - 1 if is_consistent else (places - 1) * stride + size - len(row)) // 2
    padded = np.pad(row, [(left, size), (0, 0)], constant_values=fill)
    return np.stack([padded[place * stride :][:size] for place in range(places)])


def convolved(row, **options):
    return np.einsum("tki,oik->to", windows(row, 5, 3, 0, **options), suite.weights["filter"]) + suite.weights["bias"]


@suite.export
def layers(x=floats(batch, time, feat)):
    pool = {"pool_size": 3, "strides": 2, "padding": "same", "in_spatial_dim": time}
    with version(21):
        outputs = {"old": conv(x, in_spatial_dim=time)[0], "max": rf.max_pool1d(x, **pool)[0]}
    with version(21, rf_use_consistent_same_padding=True):
        outputs["chosen"] = conv(x, in_spatial_dim=time)[0]
    with version(24):
        return outputs | {"new": conv(x, in_spatial_dim=time)[0]}


def test_strided_same_padding_depends_on_each_rows_length_before_24(backend):
    result = suite.on(backend).layers(x=poisoned(ROWS), time=[*map(len, ROWS)])
    assert_rows(result.rows("old"), [convolved(row) for row in ROWS])
    assert_rows(result.rows("max"), [windows(row, 3, 2, -np.inf).max(1) for row in ROWS])
    for name in ("chosen", "new"):
        assert_rows(result.rows(name), [convolved(row, is_consistent=True) for row in ROWS])


@pytest.mark.fast
def test_strides_with_dilation_are_refused_before_24():
    dilated = rf.Conv1d(feat, out, 3, strides=2, dilation_rate=2, padding="same")
    export = dimc.export({"x": floats(batch, time, feat)}, model=dilated)(lambda x: dilated(x, in_spatial_dim=time)[0])
    weights = {"filter": np.ones((3, 2, 3), "float32"), "bias": np.ones(3, "float32")}
    with version(21), pytest.raises(DimcError, match=r"test_behavior.py:\d+.*both strides and dilation"):
        dimc.interpret(export, weights=weights)(x=ROWS)


@pytest.mark.fast
@pytest.mark.parametrize(("number", "defaults"), [(19, (False, 1, 0)), (20, (True, 4, 0.1))])
def test_the_decoders_defaults(number, defaults):
    with version(number):
        decoder = TransformerDecoder(None, out, 16, num_layers=1)
    is_shared = decoder.logits.weight is decoder.input_embedding.weight
    assert (is_shared, decoder.input_embedding_scale, decoder.input_dropout) == defaults


@pytest.mark.fast
@pytest.mark.parametrize(("number", "are_queries_alike"), [(18, True), (19, False)])
def test_attention_drops_whole_keys_before_19(number, are_queries_alike):
    keys = rf.Dim(64, name="keys")

    @dimc.export({}, train=True)
    def attend():
        values = rf.range_over_dim(keys, dtype="float32")
        return rf.dot_attention(
            rf.zeros([out, feat]), rf.zeros([keys, feat]), values, key_dim=feat, axis=keys, att_dropout=0.5
        )

    with version(number):
        assert (len(set(dimc.interpret(attend)()["output"])) == 1) == are_queries_alike
