"""The LSTM, the GRU, CTC, and attention a step at a time."""

import itertools

import numpy as np
import pytest

import dimc.frontend as rf
from tests.support import reference
from tests.support.suite import Suite, assert_rows, batch, floats, ints, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(4, name="feat")
hidden = rf.Dim(5, name="hidden")
classes = rf.Dim(3, name="classes")
model = rf.Module()
model.lstm = rf.LSTM(feat, hidden)
model.attention = rf.RotaryPosCausalSelfAttention(feat, feat, key_dim_total=feat, value_dim_total=feat, num_heads=2)
model.gru = rf.GRU(feat, hidden)
suite = Suite(model)


@suite.export
def lstm(x=floats(batch, time, feat)):
    out, last = model.lstm(x, state=model.lstm.default_initial_state(batch_dims=[batch]), spatial_dim=time)
    once_more, _ = model.lstm(rf.ones([batch, feat]), state=last, spatial_dim=rf.single_step_dim)
    return {"out": out, "c": last.c, "once_more": once_more}


def _lstm(row):
    weights = {name: suite.weights[f"lstm.{name}"] for name in ("ff_weight", "rec_weight", "bias")}
    h = [np.zeros(5)]
    c = np.zeros(5)
    for frame in row:
        gates = (weights["ff_weight"] @ frame + weights["rec_weight"] @ h[-1] + weights["bias"]).reshape(4, 5)
        admit, keep, _, emit = 1 / (1 + np.exp(-gates))
        c = keep * c + admit * np.tanh(gates[2])
        h.append(emit * np.tanh(c))
    return np.array(h)[1:], c


def test_lstm(backend):
    rows = random_rows([5, 0, 1, 37], 4)
    result = suite.on(backend).lstm(x=poisoned(rows), time=[5, 0, 1, 37])
    assert_rows(result.rows("out"), [_lstm(row)[0] for row in rows])
    assert_rows(result["c"], [_lstm(row)[1] for row in rows])
    assert_rows(result["once_more"], [_lstm([*row, np.ones(4)])[0][-1] for row in rows])


@suite.export
def gru(x=floats(batch, time, feat)):
    out, last = model.gru(x, state=model.gru.default_initial_state(batch_dims=[batch]), spatial_dim=time)
    return {"out": out, "last": last.h}


def _gru(row):
    weights = {name: suite.weights[f"gru.{name}"] for name in ("ff_weight", "rec_weight", "bias", "rec_bias")}
    h = [np.zeros(5)]
    for frame in row:
        fresh = (weights["ff_weight"] @ frame + weights["bias"]).reshape(3, 5)
        recurrent = (weights["rec_weight"] @ h[-1] + weights["rec_bias"]).reshape(3, 5)
        reset, keep, _ = 1 / (1 + np.exp(-fresh - recurrent))
        h.append((1 - keep) * np.tanh(fresh[2] + reset * recurrent[2]) + keep * h[-1])
    return np.array(h)


def test_gru(backend):
    rows = random_rows([5, 0, 1, 37], 4)
    result = suite.on(backend).gru(x=poisoned(rows), time=[5, 0, 1, 37])
    assert_rows(result.rows("out"), [_gru(row)[1:] for row in rows])
    assert_rows(result["last"], [_gru(row)[-1] for row in rows])


CTC_OPTIONS = {"sum": {}, "best": {"max_approx": True}, "no_loop": {"label_loop": False}}


@suite.export
def ctc(logits=floats(batch, time, classes), targets=ints(batch, other, sparse_dim=classes)):
    shared = {"logits": logits, "targets": targets, "input_spatial_dim": time, "targets_spatial_dim": other}
    return {name: rf.ctc_loss(**shared, blank_index=0, **options) for name, options in CTC_OPTIONS.items()}


def _ctc(logits, targets, max_approx=False, label_loop=True):
    """Tries every alignment."""
    probs = reference.softmax(logits)
    found = []
    for path in itertools.product(range(3), repeat=len(logits)):
        merged = [label for label, _ in itertools.groupby(path)] if label_loop else path
        if [label for label in merged if label] == targets:
            found.append(np.prod(probs[range(len(path)), path]) if path else 1)
    return -np.log((max if max_approx else sum)(found)) if found else 0


def test_ctc_loss(backend):
    lengths = [6, 3, 2, 0, 4, 1]
    targets = [[1, 1, 2], [2, 1], [1, 1], [], [], [2]]
    rows = random_rows(lengths, 3)
    result = suite.on(backend).ctc(logits=poisoned(rows), time=lengths, targets=targets)
    for name, options in CTC_OPTIONS.items():
        assert_rows(result[name], [_ctc(*pair, **options) for pair in zip(rows, targets, strict=True)])


@suite.export
def stepwise(x=floats(batch, time, feat), z=floats(batch, other, feat)):
    """Attention over `z` and then `x`: at once, and with `x` a step at a time."""
    joined, both = rf.concat((z, other), (x, time))
    whole, _ = rf.slice(model.attention(joined, both)[0], axis=both, start=other.get_size_tensor())

    def step(frame, state):
        return model.attention(frame, rf.single_step_dim, state=state)

    steps, _, _ = rf.scan(
        spatial_dim=time, xs=x, initial=model.attention(z, other)[1], ys=rf.zeros([batch, feat]), body=step
    )
    return {"whole": whole, "steps": steps}


@pytest.mark.parametrize(("lengths", "earlier"), [([3, 0, 70, 1], [0, 2, 5, 40]), ([2], [0])])
def test_attention_goes_on_from_its_state(backend, lengths, earlier):
    x = random_rows(lengths, 4)
    z = random_rows(earlier, 4, seed=1)
    result = suite.on(backend).stepwise(x=poisoned(x), z=poisoned(z), time=lengths, other=earlier)
    assert list(map(len, result.rows("steps"))) == lengths
    assert_rows(result.rows("steps"), result.rows("whole"))
