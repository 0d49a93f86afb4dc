"""Files that PyTorch saved. A stand-in plays its part, since the tests must not need it."""

import json
import pickle
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import dimc
import dimc.frontend as rf
from dimc.driver.checkpoints import read_checkpoint

model = rf.Module()
model.scale = rf.Parameter([])
forward = dimc.export({}, model=model)(lambda: model.scale * 2)


@pytest.fixture
def checkpoint(tmp_path):
    with zipfile.ZipFile(tmp_path / "epoch.001.pt", "w") as archive:
        archive.writestr("epoch.001/data.pkl", b"")
    return tmp_path / "epoch.001.pt"


def torch_that_loads(contents):
    def load(path, *, map_location, weights_only):
        assert weights_only is True and map_location == "cpu"
        if isinstance(contents, Exception):
            raise contents
        return contents

    return types.SimpleNamespace(load=load)


@pytest.mark.parametrize(
    "contents", [{"scale": np.float32(3)}, {"model": {"scale": np.float32(3)}, "epoch": 1, "step": 9}]
)
def test_state_dicts_and_checkpoints(monkeypatch, checkpoint, contents):
    monkeypatch.setitem(sys.modules, "torch", torch_that_loads(contents))
    assert dimc.interpret(forward, weights=checkpoint)()["output"] == 6


@pytest.mark.parametrize(
    ("torch", "message"),
    [
        (None, "install torch"),
        (torch_that_loads(pickle.UnpicklingError()), "could run code"),
        (torch_that_loads([1]), "not a state dict"),
        (torch_that_loads(RuntimeError("cut short")), "cut short"),
    ],
)
def test_refusals(monkeypatch, checkpoint, torch, message):
    monkeypatch.setitem(sys.modules, "torch", torch)
    with pytest.raises(dimc.DimcError, match=message):
        dimc.interpret(forward, weights=checkpoint)


def test_shards_with_an_index(tmp_path):
    files = {"a": "one.safetensors", "b": "twö.safetensors"}
    for value, (name, file) in enumerate(files.items()):
        safetensors.numpy.save_file({name: np.full(2, value, "bfloat16")}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}, indent=1).replace("\n", "\r\n"), "utf-8-sig")
    for path in (index, tmp_path):
        assert {name: array.tolist() for name, array in read_checkpoint(path).items()} == {"a": [0, 0], "b": [1, 1]}
    for contents, message in [
        ({"weight_map": files | {"c": "one.safetensors"}}, "c is not in one.safetensors"),
        ({"weight_map": {"a": "gone.safetensors"}}, "gone.safetensors: No such file"),
        ({"weight_map": {"a": "../one.safetensors"}}, "files beside it"),
        ({}, "not an index"),
    ]:
        index.write_text(json.dumps(contents))
        with pytest.raises(dimc.DimcError, match=message):
            read_checkpoint(index)
