"""What is random in training: augmentation, weight dropout and noise, zoneout, and draws of indices."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, assert_rows, batch, floats, ints, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(20, name="feat")
wide = rf.Dim(200, name="wide")
classes = rf.Dim(4, name="classes")
model = rf.Module()
model.dropped = rf.weight_dropout(rf.Linear(feat, wide), "weight", drop_prob=0.25)
model.noisy = rf.weight_noise(rf.Linear(feat, wide), "weight", std=0.5)
model.zoneout = rf.ZoneoutLSTM(feat, wide, zoneout_factor_output=0.25, use_zoneout_output=False)
model.average = rf.RunningMean(classes, alpha=0.25)
suite = Suite(model)


def training():
    return rf.get_run_ctx().train_flag_ctx(True)


@suite.export
def augmented(x=floats(batch, time, feat), step=ints()):
    rf.get_run_ctx().step = step
    with training():
        masked = rf.audio.specaugment(x, spatial_dim=time, max_consecutive_spatial_dims=1, num_spatial_mask_factor=10)
    return {"masked": masked, "plain": rf.audio.specaugment(x, spatial_dim=time)}


@pytest.mark.parametrize(("step", "least", "short", "long"), [(0, 0, 2, 3), (1000, 1, 4, 6), (2000, 2, 8, 12)])
def test_specaugment_follows_the_step_and_each_rows_length(backend, step, least, short, long):
    lengths = [15, 30] * 150 + [0, 1]
    rows = random_rows(lengths, 20)
    result = suite.on(backend).augmented(x=poisoned(rows), time=lengths, step=step)
    assert_rows(result.rows("plain"), rows)
    counts = {15: set(), 30: set()}
    for row, masked in zip(rows[:300], result.rows("masked"), strict=False):
        frames = (masked == 0).all(1)
        features = (masked == 0).all(0)
        np.testing.assert_array_equal(masked, np.where(frames[:, None] | features, 0, row))
        assert features.any() or not least
        assert features.sum() <= 4 * {0: 2, 1000: 3, 2000: 5}[step]
        counts[len(row)].add(frames.sum())
    assert counts == {15: set(range(least, short + 1)), 30: set(range(least, long + 1))}


@suite.export
def spans(x=floats(batch, time), start=ints(batch)):
    return {
        "drawn": rf.audio.random_mask(x, mask_axis=time, broadcast_axis=(), min_num=1, max_num=1, max_dims=3),
        "placed": rf.audio.mask(x, mask_axis=time, pos=start, max_amount=2, mask_value=5.0),
    }


def test_a_span_lies_anywhere_in_its_row(backend):
    result = suite.on(backend).spans(x=[np.ones(4)] * 300 + [np.ones(9)], start=[1] * 301)
    drawn = {tuple(np.flatnonzero(row == 0)) for row in result.rows("drawn")[:300]}
    assert drawn == {tuple(range(start, min(start + width, 4))) for start in range(4) for width in (1, 2, 3)}
    assert {tuple(row) for row in result.rows("placed")[:300]} == {(1, 5, 1, 1), (1, 5, 5, 1)}


@suite.export
def weights(x=floats(feat)):
    with training():
        dropped = model.dropped.weight
        (stored,) = (each for name, each in model.named_parameters() if name == "dropped.weight")
        before = rf.LstmState(h=rf.ones([wide]), c=rf.ones([wide]))
        new, after = model.zoneout(x, state=before, spatial_dim=rf.single_step_dim)
        outputs = {"dropped": dropped, "gradient": rf.gradient(dropped, stored), "noisy": model.noisy.weight}
    return outputs | {"plain": model.dropped(x) + model.noisy(x), "new": new, "held": after.h}


def test_weight_dropout_noise_and_zoneout(backend):
    result = suite.on(backend).weights(x=np.ones(20, "float32"))
    w = suite.weights
    is_kept = result["dropped"] != 0
    assert is_kept.mean() == pytest.approx(0.75, abs=0.03)
    assert_rows(result["dropped"], w["dropped.weight"] * is_kept / 0.75)
    assert_rows(result["gradient"], is_kept / 0.75)
    noise = result["noisy"] - w["noisy.weight"]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.5), abs=0.03)
    assert_rows(result["plain"], sum(w[f"{name}.weight"].sum(0) + w[f"{name}.bias"] for name in ("dropped", "noisy")))
    is_old = result["held"] == 1
    assert is_old.mean() == pytest.approx(0.25, abs=0.12)
    assert_rows(result["held"], np.where(is_old, 1, result["new"]))


@suite.export
def choices(probs=floats(batch, time)):
    draws = rf.Dim(4000, name="draws")
    pair = rf.Dim(2, name="pair")
    log_probs = rf.expand_dim(rf.log(probs), draws)
    distinct = rf.random_choice_without_replacement(log_probs=log_probs, axis=time, num_samples_dim=pair)
    return {
        "free": rf.random_choice_with_replacement([batch, draws], probs=probs, axis=time),
        "distinct": distinct.copy_transpose([batch, draws, pair]),
    }


def test_choices_follow_their_probabilities(backend):
    rows = [np.array([0.5, 0, 0.2, 0.3, 0]), np.array([0.1, 0.9])]
    result = suite.on(backend).choices(probs=poisoned(rows), time=[5, 2])
    for probs, free, distinct in zip(rows, result["free"], result["distinct"], strict=True):
        assert probs[free].all() and probs[distinct].all() and (distinct[:, 0] != distinct[:, 1]).all()
        second = probs * ((probs / (1 - probs)).sum() - probs / (1 - probs))
        shares = [np.bincount(each, minlength=len(probs)) / 4000 for each in (free, *distinct.T)]
        np.testing.assert_allclose(shares, [probs, probs, second], atol=0.03)


@suite.export
def averaged(x=floats(batch, time, classes)):
    before = model.average(x)
    with training():
        return {"before": before, "after": model.average(x)}


def test_running_mean(backend):
    rows = random_rows([3, 0, 1], 4)
    result = suite.on(backend).averaged(x=poisoned(rows), time=[3, 0, 1])
    expected = 0.75 * suite.weights["average.mean"] + 0.25 * np.vstack(rows).mean(0)
    assert_rows([result["before"], result["after"]], [suite.weights["average.mean"], expected])
    assert_rows(suite.on(backend).averaged(x=[np.zeros((0, 4))])["after"], expected)


@pytest.mark.filterwarnings("ignore:.*initial")
def test_schedules(backend):
    curves = rf.Module()
    curves.line = rf.PiecewiseLinear({3: 4.0, 1: 2.0, 5: 1})
    curves.flat = rf.PiecewiseLinear({1: 7.0})
    curves.by_step = rf.PiecewiseLinearStepwiseScheduler({0: 0.0, 10: 1.0})
    own = Suite()
    own.model = curves

    @own.export
    def values(x=floats(batch), step=ints()):
        rf.get_run_ctx().step = step
        return {"line": curves.line(x), "flat": curves.flat(x), "by_step": curves.by_step()}

    x = np.array([-np.inf, 0, 1, 1.5, 3, 4, 5, 6], "float32")
    result = own.on(backend).values(x=x, step=4)
    assert_rows([result["line"], result["flat"], result["by_step"]], [[2, 2, 2, 2.5, 4, 2.5, 1, 1], [7] * 8, 0.4])


@pytest.mark.fast
def test_an_lstm_drops_the_same_weights_in_each_step():
    unit = rf.Dim(1, name="unit")
    lstm = rf.LSTM(feat, unit)
    reads = []
    rf.register_parametrization(lstm, "rec_weight", lambda weight: reads.append(1) or weight)

    @dimc.export({"x": floats(batch, time, feat)}, model=lstm)
    def run(x):
        return lstm(x, state=lstm.default_initial_state(batch_dims=[batch]), spatial_dim=time)[0]

    weights = {"ff_weight": np.ones((4, 20)), "rec_weight": np.ones((4, 1)), "bias": np.ones(4)}
    dimc.interpret(run, weights=weights)(x=random_rows([3], 20))
    assert reads == [1]
