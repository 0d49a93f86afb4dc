import filecmp
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import batch, floats, time

feat = rf.Dim(2, name="feat")
model = rf.Linear(feat, feat)
WEIGHTS = {"weight": np.eye(2) * 3, "bias": np.zeros(2)}


@dimc.export({"x": floats(batch, time, feat)}, model=model)
def forward(x):
    y = model(x)
    print(y, model.bias)
    return y


def test_interpreting_shows_values_and_compiling_shows_types(capsys):
    dimc.interpret(forward, weights=WEIGHTS)(x=[[[1, 2]]])
    shown = "Tensor(float32[batch, time, feat=2],\n  [[[3. 6.]]]) Parameter(float32[feat=2],\n  [0. 0.])\n"
    assert capsys.readouterr().out == shown
    dimc.compile(forward, weights=WEIGHTS)
    assert capsys.readouterr().out == "Tensor(float32[batch, time, feat=2]) Parameter(float32[feat=2])\n"


def test_an_artifact_shows_its_stages_and_is_reproducible(tmp_path):
    first, second = (dimc.compile(forward, weights=WEIGHTS, cache=False) for _ in range(2))
    assert '"dim.dot"' in first.text("dim")
    assert "stablehlo.select" in first.text("stablehlo")
    with pytest.raises(dimc.DimcError, match="only the cuda target has PTX"):
        first.text("ptx")
    first.save(tmp_path / "a")
    second.save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert b"tests/driver" not in (tmp_path / "a").read_bytes()


def test_every_public_name_exists():
    for module in (dimc, rf, rf.init, rf.audio, rf.encoder.conformer, rf.encoder.transformer, rf.decoder.transformer):
        assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.thorough
def test_another_process_in_another_folder_builds_the_same_bytes(tmp_path):
    program = """
import dimc
from tests.support.random_programs import WEIGHTS, RandomProgram
exports = [RandomProgram(seed, gradients=seed < 2).export for seed in range(5)]
dimc.compile(exports, weights=WEIGHTS, mesh="a:2,b:2", layout="batch:a,time:b").save("model.vmfb")
"""
    for seed in "12":
        (tmp_path / seed).mkdir()
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(Path(__file__).parents[2])}
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path / seed, env=environment, check=True)
    assert filecmp.cmp(tmp_path / "1/model.vmfb", tmp_path / "2/model.vmfb", shallow=False)
