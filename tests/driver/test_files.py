"""What one build leaves for the next: imported modules, weights beside an artifact, and drafts."""

import importlib
import os
import sys
import time

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.support.files import replacing

MODEL = """\
import dimc
from layers_of_model import SCALE

@dimc.export({"x": dimc.Spec([], "float32")})
def scaled(x):
    return x * SCALE
"""


@pytest.mark.fast
@pytest.mark.parametrize("importer", ["the model file", "the model file, from the path", "the process"])
def test_a_changed_helper_is_read_again(tmp_path, monkeypatch, importer):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "layers_of_model.py").write_text("from settings_of_model import SCALE")
    if importer != "the model file":
        monkeypatch.syspath_prepend(tmp_path)
    try:
        for scale in (2, 3, 4):
            (tmp_path / "settings_of_model.py").write_text(f"SCALE = {scale}")
            os.utime(tmp_path / "settings_of_model.py", (1e9, 1e9))  # As if all edits fell into one second.
            if importer == "the process":
                importlib.import_module("layers_of_model")
            assert dimc.interpret(tmp_path / "model.py").scaled(x=1)["output"] == scale
    finally:
        for name in ("layers_of_model", "settings_of_model"):
            sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def builds():
    feat = rf.Dim(64, name="feat")
    model = rf.Linear(feat, rf.Dim(64, name="out"), with_bias=False)

    @dimc.export({"x": dimc.Spec([feat], "float32")}, model=model)
    def scaled(x):
        return model(x)

    return {each: dimc.compile(scaled, weights={"weight": each * np.eye(64)}, external_weights=True) for each in (2, 3)}


def scale_of(path):
    return dimc.load(path).scaled(x=np.ones(64))["output"][0]


def test_artifacts_that_differ_in_their_suffix_have_their_own_weights(builds, tmp_path):
    builds[2].save(tmp_path / "model.vmfb")
    builds[3].save(tmp_path / "model.other")
    assert [scale_of(tmp_path / name) for name in ("model.vmfb", "model.other")] == [2, 3]
    assert {each.name for each in tmp_path.glob("*.irpa")} == {"model.irpa", "model.other.irpa"}
    builds[3].save(tmp_path / "model.vmfb")
    assert scale_of(tmp_path / "model.vmfb") == 3


@pytest.mark.parametrize("name", ["model", "model.other"])
def test_the_weights_of_another_artifact_are_not_replaced(builds, tmp_path, name):
    builds[2].save(tmp_path / name)
    (tmp_path / f"{name}.irpa").rename(tmp_path / "model.irpa")
    with pytest.raises(dimc.DimcError, match=f"model.irpa holds the weights of .*{name};"):
        builds[3].save(tmp_path / "model.vmfb")
    assert scale_of(tmp_path / name) == 2


@pytest.mark.fast
def test_writing_removes_the_drafts_of_killed_processes(tmp_path):
    hours = {f".dimc-{'a' * 16}.tmp": 25, f".dimc-{'b' * 16}.tmp": 1, ".dimc-notes.tmp": 25}
    for name, age in hours.items():
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - 3600 * age,) * 2)
    with replacing(tmp_path / "new") as file:
        file.write(b"new")
    assert {each.name for each in tmp_path.iterdir()} == {"new", *[*hours][1:]}
