"""Whole configs in RETURNN's layout, with their checkpoints."""

import functools
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

import dimc
from dimc import cli
from dimc.returnn.progress import Progress
from dimc.returnn.steps import ConfigRun
from tests.support.matrix import covering
from tests.support.suite import load, random_rows, random_weights

pytestmark = pytest.mark.thorough_if_compiled

CONFIGS = Path(__file__).parent / "configs"
NAMES = ("ctc", "attention", "transducer")
AUDIO = random_rows([9, 4, 12, 1], 6)
SPOKEN = random_rows([12, 8, 16], 6)
CLASSES = [np.array(row, "int32") for row in ([1, 2], [3], [2, 2, 1], [])]


@functools.cache
def weights_of(name):
    return random_weights(ConfigRun(CONFIGS / f"{name}.py").get_model(Progress()))


@functools.cache
def built(name, backend):
    options = {"from_": "returnn", "weights": weights_of(name)}
    if backend == "numpy":
        return dimc.interpret(CONFIGS / f"{name}.py", **options)
    return load(dimc.compile(CONFIGS / f"{name}.py", target=backend, **options))


def forward(name, backend, rows):
    targets = {} if name == "ctc" else {"classes": CLASSES[rows]}
    return built(name, backend).forward_step(data=AUDIO[rows], **targets)


def hypotheses(result, row):
    parts = (result["hyps"][row], result.lengths("hyps")[row], result["scores"][row])
    return [labels[:length].tolist() for labels, length, score in zip(*parts, strict=True) if score > -np.inf]


@covering(numpy=NAMES, cpu=["ctc"], vulkan=["transducer"], cuda=["attention"], xla=["attention"])
def test_each_row_gets_what_it_gets_alone(backend, name):
    together = forward(name, backend, slice(None))
    for row in range(len(AUDIO)):
        alone = forward(name, "numpy", slice(row, row + 1))
        [expected] = alone["log_probs"]
        np.testing.assert_allclose(together["log_probs"][row][*map(slice, expected.shape)], expected, atol=1e-4)
        np.testing.assert_allclose(together["scores"][row], alone["scores"][0], atol=1e-4)
        assert hypotheses(together, row) == hypotheses(alone, 0)


def trained(backend, steps):
    model = built.__wrapped__("ctc", backend)
    return model, [model.train_step(data=SPOKEN, classes=CLASSES[:3])["ctc"] for _ in range(steps)]


@pytest.mark.thorough
@pytest.mark.covered_on("cpu")  # tests/frontend/test_training.py trains on each target.
def test_training_takes_the_same_steps_on_each_target(backend):
    np.testing.assert_allclose(trained(backend, 2)[1], trained("numpy", 2)[1], rtol=1e-3)


@pytest.mark.thorough
def test_a_train_step_trains_the_model_that_forward_step_runs():
    result = trained("cpu", 100)[0].forward_step(data=SPOKEN)
    assert [hypotheses(result, row)[0] for row in range(3)] == [row.tolist() for row in CLASSES[:3]]


@pytest.mark.thorough
def test_the_commands_take_a_config_and_its_checkpoint(tmp_path, monkeypatch, capsys):
    checkpoint = tmp_path / "epoch.042.pt"
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("epoch.042/data.pkl", b"")
    saved = {"model": weights_of("transducer"), "epoch": 42, "step": 1000}
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(load=lambda *_, **__: saved, __version__=(2, 1)))
    weights = f"--weights={checkpoint}"
    for command in (["plan"], ["check", weights], ["compile", weights, f"--output={tmp_path / 'model.vmfb'}"]):
        monkeypatch.setattr(sys, "argv", ["dimc", *command, str(CONFIGS / "transducer.py"), "--from=returnn"])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code == 0, capsys.readouterr().err
    result = dimc.load(tmp_path / "model.vmfb").forward_step(data=AUDIO, classes=CLASSES)
    np.testing.assert_allclose(result["scores"], forward("transducer", "numpy", slice(None))["scores"], atol=1e-4)
