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

pytestmark = pytest.mark.fast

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
        assert weights_only is True and map_location in ("cpu", "meta")
        if isinstance(contents, Exception):
            raise contents
        return contents

    return types.SimpleNamespace(load=load, __version__=(2, 1))


@pytest.mark.parametrize(
    "contents",
    [{"scale": np.float32(3)}, *({key: {"scale": np.float32(3)}, "epoch": 1} for key in ("model", "model_state_dict"))],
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
        assert {name: np.asarray(each).tolist() for name, each in read_checkpoint(path).items()} == {
            "a": [0, 0],
            "b": [1, 1],
        }
    for contents, message in [
        ({"weight_map": files | {"c": "one.safetensors"}}, "c is not in one.safetensors"),
        ({"weight_map": {"a": "gone.safetensors"}}, "gone.safetensors: No such file"),
        ({"weight_map": {"a": "../one.safetensors"}}, "files beside it"),
        ({}, "not an index"),
    ]:
        index.write_text(json.dumps(contents))
        with pytest.raises(dimc.DimcError, match=message):
            read_checkpoint(index)


def test_a_folder_with_pytorch_model_bin(monkeypatch, checkpoint):
    with pytest.raises(dimc.DimcError, match=r"no \.safetensors file and no pytorch_model\.bin"):
        read_checkpoint(checkpoint.parent)
    checkpoint.rename(checkpoint.with_name("pytorch_model.bin"))
    monkeypatch.setitem(sys.modules, "torch", torch_that_loads({"scale": np.float32(3)}))
    assert read_checkpoint(checkpoint.parent) == {"scale": 3}


def test_numpy_scalars_load_and_code_does_not(tmp_path):
    torch = pytest.importorskip("torch")
    state = {"scale": torch.tensor(3.0)}
    torch.save({"model": state, "rate": np.linspace(0, 1, 5)[1], "step": np.int64(7)}, tmp_path / "plain.pt")
    assert dimc.interpret(forward, weights=tmp_path / "plain.pt")()["output"] == 6
    torch.save({"model": state, "hook": json.dumps}, tmp_path / "code.pt")
    with pytest.raises(dimc.DimcError, match="could run code"):
        read_checkpoint(tmp_path / "code.pt")


def test_a_folder_that_was_on_a_mac(tmp_path):
    safetensors.numpy.save_file({"scale": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\x16\7" + bytes(100))
    assert np.asarray(read_checkpoint(tmp_path)["scale"]) == 1


def test_float8_is_refused_by_name(tmp_path):
    header = json.dumps({"scale": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(1))
    with pytest.raises(dimc.DimcError, match=r"scale in .* is F8_E4M3"):
        read_checkpoint(tmp_path / "w.safetensors")


def test_a_damaged_compressed_archive(tmp_path):
    np.savez_compressed(path := tmp_path / "w.npz", scale=np.eye(2))
    whole = path.read_bytes()
    path.write_bytes(whole[:60] + b"\xff" * 10 + whole[70:])
    with pytest.raises(dimc.DimcError, match=r"cannot read .*w\.npz"):
        np.asarray(read_checkpoint(path)["scale"])
