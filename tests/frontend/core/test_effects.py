import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, batch, floats, random_rows, time

pytestmark = pytest.mark.thorough_on_gpus

feat = rf.Dim(2, name="feat")
model = rf.Linear(feat, feat)
suite = Suite(model)


@suite.export
def reset(value=floats()):
    model.weight.assign(value)
    model.bias.assign(0)
    return {}


@suite.export
def nudge(x=floats(batch, feat)):
    before = rf.copy(model.bias)
    model.bias.assign_add(rf.reduce_sum(x, axis=batch))
    rf.assert_(model.bias < 100, "the bias grew too large")
    return {"before": before, "after": model.bias}


@suite.export
def predict(x=floats(batch, feat)):
    return model(x)


@suite.export
def noisy(s=floats(batch, time)):
    rf.print(rf.reduce_sum(rf.softmax(s, axis=time), axis=time) * 7, "first")
    rf.print(s, "second")
    rf.assert_(rf.reduce_max(rf.softmax(s, axis=time), axis=time) < 0.9, "one frame dominates")
    rf.assert_(s > 0, "a frame is not positive")
    rf.print(s, "third")
    return s


def test_state_lasts_between_calls_and_a_refused_call_changes_nothing(backend):
    loaded = suite.on(backend)
    loaded.reset(value=2)
    assert {name: array.tolist() for name, array in loaded.nudge(x=[[1, 2], [3, 4]]).items()} == {
        "before": [0, 0],
        "after": [4, 6],
    }
    with pytest.raises(dimc.DimcError, match="the bias grew too large"):
        loaded.nudge(x=[[1, 99]])
    assert loaded.predict(x=[[1, 10]])["output"].tolist() == [[26, 28]]


def test_each_load_has_its_own_state(tmp_path):
    dimc.compile(nudge, weights={"weight": np.eye(2), "bias": np.zeros(2)}).save(tmp_path / "model.vmfb")
    first, second = (dimc.load(tmp_path / "model.vmfb") for _ in range(2))
    first.nudge(x=[[1, 1]])
    assert [each.nudge(x=[[1, 1]])["after"].tolist() for each in (first, second)] == [[2, 2], [1, 1]]


def test_effects_happen_in_order(backend, capfd):
    loaded = suite.on(backend)
    loaded.noisy(s=[np.abs(row) + 1 for row in random_rows([9, 7])])
    printed = capfd.readouterr().err
    assert printed.index("first") < printed.index("second") < printed.index("third")
    with pytest.raises(dimc.DimcError, match="one frame dominates"):
        loaded.noisy(s=[[-1]])
    assert "third" not in capfd.readouterr().err
