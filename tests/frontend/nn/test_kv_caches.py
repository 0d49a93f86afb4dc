"""Each causal attention layer gives a sequence in pieces what it gives the whole, through any kind of cache."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import assert_rows, batch, random_weights, time

pytestmark = pytest.mark.fast

feat = rf.Dim(8, name="feat")
head = rf.Dim(4, name="head")
later = rf.Dim(name="later", over=batch)
SHAPE = {"key_dim_total": feat, "value_dim_total": feat, "num_heads": 2}
LAYERS = {
    "plain": lambda: rf.CausalSelfAttention(feat, feat, **SHAPE),
    "rotary": lambda: rf.RotaryPosCausalSelfAttention(feat, feat, **SHAPE),
    "relative": lambda: rf.RelPosCausalSelfAttention(feat, feat, **SHAPE),
    "grouped": lambda: rf.GroupedQueryAttention(
        feat, heads=rf.Dim(1), group=rf.Dim(2), head_dim=head, rotary=rf.RotaryEncoding(head), window=4
    ),
}
ROWS = [np.random.default_rng(length).normal(size=(length, 8)).astype("float32") for length in (21, 5)]
FIRSTS = [ROWS[0][:17], ROWS[1][:2]]
SECONDS = [ROWS[0][17:], ROWS[1][2:]]


@pytest.mark.parametrize("name", LAYERS)
def test_a_chunk_follows_a_growing_or_a_paged_cache(name):
    layer = LAYERS[name]()
    pages = layer.paged_state()
    specs = {"x": dimc.Spec([batch, time, feat], "float32")}

    @dimc.export(specs, model=layer)
    def whole(x):
        return layer(x, time)[0].copy_transpose([batch, time, feat])

    @dimc.export(specs | {"y": dimc.Spec([batch, later, feat], "float32")}, model=layer)
    def growing(x, y):
        _, state = layer(x, time, state=layer.default_initial_state(batch_dims=[batch]))
        return layer(y, later, state=state)[0].copy_transpose([batch, later, feat])

    @dimc.export(specs, model=layer, caches=pages)
    def paged(x):
        return layer(x, time, state=pages)[0].copy_transpose([batch, time, feat])

    model = dimc.interpret([whole, growing, paged], weights=random_weights(layer))
    expected = [row[len(first) :] for row, first in zip(model.whole(x=ROWS).rows("output"), FIRSTS, strict=True)]
    assert_rows(model.growing(x=FIRSTS, y=SECONDS).rows("output"), expected, 1e-5)
    streams = dimc.Streams(model.paged)
    both = [streams.open(), streams.open()]
    streams(both, x=FIRSTS)
    assert_rows(streams(both, x=SECONDS).rows("output"), expected, 1e-5)
