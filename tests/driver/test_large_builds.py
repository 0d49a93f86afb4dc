"""A build streams its weights from their files into the artifact."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
import zipfile

import iree.runtime as rt
import numpy as np
import pytest
import safetensors.numpy

import dimc
import dimc.frontend as rf
from dimc.driver.checkpoints import as_weight, read_checkpoint, weight_file
from dimc.driver.compiler import trace_build
from dimc.format import panels
from dimc.format.archive import ArchiveEntry, archive_bytes, archive_places
from dimc.passes.quantize import lazily, levels
from dimc.support import progress
from dimc.support.files import scratch_folder
from dimc.targets import find_target
from tests.support.suite import load

WIDTH = 1024
LAYERS = 12
SAVERS = {
    "w.safetensors": safetensors.numpy.save_file,
    "w.npz": lambda arrays, path: np.savez(path, **arrays),
}


def stack(size, count):
    width = rf.Dim(size, name="width")
    model = rf.Sequential(*(rf.Linear(width, width, with_bias=False) for _ in range(count)))

    @dimc.export({"x": dimc.Spec([width], "float32")}, model=model)
    def forward(x):
        return model(x)

    return forward


@pytest.mark.parametrize(("name", "kind"), [("w.safetensors", None), ("w.npz", "int8")])
def test_a_build_holds_few_weights_at_a_time(tmp_path, monkeypatch, name, kind):
    """Each layer moves the elements on by one place."""
    monkeypatch.setenv("DIMC_CACHE_DIR", str(tmp_path / "cache"))
    shift = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1)
    SAVERS[name]({f"{number}.weight": shift for number in range(LAYERS)}, tmp_path / name)
    tracemalloc.start()
    try:
        dimc.compile(stack(WIDTH, LAYERS), weights=tmp_path / name, quantize=kind).save(tmp_path / "model.vmfb")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < LAYERS * shift.nbytes / 2
    assert sum(each.stat().st_size for each in (tmp_path / "cache").iterdir()) < shift.nbytes / 8
    x = np.arange(WIDTH, dtype=np.float32)
    np.testing.assert_allclose(dimc.load(tmp_path / "model.vmfb").forward(x=x)["output"], np.roll(x, LAYERS), 1e-5)


@pytest.mark.parametrize("name", SAVERS)
def test_weights_that_change_before_saving(tmp_path, name):
    """A file that is only removed can still be read."""
    path = tmp_path / name
    SAVERS[name]({"0.weight": np.eye(64, dtype=np.float32)}, path)
    artifact = dimc.compile(stack(64, 1), weights=path)
    contents = path.read_bytes()
    with path.open("r+b") as file:
        path.unlink()
        assert load(artifact).forward(x=range(64))["output"].tolist() == [*range(64)]
        file.write(contents.replace(np.float32(1).tobytes(), np.float32(2).tobytes()))
    with pytest.raises(dimc.DimcError, match=r"have changed since|Bad CRC"):
        artifact.save(tmp_path / "model.vmfb")
    assert not [*tmp_path.iterdir()]


def test_arrays_that_change_before_saving():
    weight = np.float32([[1, 2], [3, 4]])
    artifact = dimc.compile(stack(2, 1), weights={"0.weight": weight})
    weight[:] = 0
    assert load(artifact).forward(x=[1, 1])["output"].tolist() == [4, 6]


def test_an_artifact_may_be_overwritten_while_it_is_served(tmp_path, monkeypatch, capsys):
    """On a terminal, writing and loading it show their progress."""
    monkeypatch.setattr(progress, "_LEAST_BYTES", 0)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    path = tmp_path / "model.vmfb"
    dimc.compile(stack(2, 1), weights={"0.weight": np.float32([[1, 2], [3, 4]])}).save(path)
    model = dimc.load(path)
    path.write_bytes(b"")
    assert model.forward(x=[1, 1])["output"].tolist() == [4, 6]
    shown = capsys.readouterr().err
    assert "writing weights" in shown and "loading weights" in shown


@pytest.mark.fast
def test_iree_reads_an_archive_that_was_streamed(tmp_path):
    arrays = {"one": np.arange(5, dtype=np.int8), "zwölf@1": np.arange(48, dtype=np.float32).reshape(6, 8).T}
    entries = [ArchiveEntry(key, each.nbytes, lambda each=each: [each[:2], each[2:]]) for key, each in arrays.items()]
    (tmp_path / "w.irpa").write_bytes(contents := b"".join(archive_bytes(entries)))
    index = rt.ParameterIndex()
    index.load(str(tmp_path / "w.irpa"))
    assert {key: bytes(entry.file_view) for key, entry in index.items()} == {
        key: each.tobytes() for key, each in arrays.items()
    }
    assert archive_places(entries) == ({key: entry.file_storage[1] for key, entry in index.items()}, len(contents))


@pytest.mark.fast
def test_panels_in_pieces(monkeypatch):
    """The second weight begins in the middle of a panel."""
    monkeypatch.setattr(panels, "_ELEMENTS_AT_ONCE", 1)
    whole = np.arange(30, dtype=np.float32).reshape(3, 10)
    pieces = panels.to_panels([whole[:, :3], whole[:, 3:]], panels.Panels(4, [0], 0), "float32")
    expected = np.pad(whole, [(0, 0), (0, 2)]).reshape(3, 3, 4).swapaxes(0, 1)
    np.testing.assert_array_equal(np.concatenate([*pieces]), expected)


@pytest.mark.fast
@pytest.mark.parametrize(("kind", "rounding"), [("int8", levels.to_8_bits), ("int4", levels.to_4_bits)])
@pytest.mark.parametrize("is_turned", [False, True])
def test_rounding_in_pieces_equals_rounding_at_once(monkeypatch, tmp_path, kind, rounding, is_turned):
    monkeypatch.setattr(lazily, "PIECE", 700)
    monkeypatch.setattr(weight_file, "PIECE", 700)
    weight = np.random.default_rng(0).normal(size=(96, 96)).astype(np.float32)
    safetensors.numpy.save_file({"w": weight.T.copy() if is_turned else weight}, tmp_path / "w.safetensors")
    stored = read_checkpoint(tmp_path / "w.safetensors")["w"]
    weights = {"0.weight": stored.T if is_turned else stored}
    build = trace_build(stack(96, 1), find_target("cpu", None), weights, lambda _: None).quantized(kind)
    values = {name: each for name, each in build.weights.items() if name.startswith("0.weight")}
    for value, expected in zip(values.values(), rounding(weight, [0]), strict=True):
        np.testing.assert_array_equal(np.asarray(value), expected)


@pytest.mark.thorough
def test_tensors_of_pytorch_are_places_in_their_file(tmp_path):
    torch = pytest.importorskip("torch")
    flat = torch.arange(24.0)
    state = {"whole": flat, "turned": flat[4:].view(4, 5).T[1:, ::2], "repeated": flat[3].expand(2, 2)}
    state |= {"narrow": torch.nn.Parameter(flat.bfloat16()), "empty": torch.zeros(0, 3), "flag": torch.tensor(True)}
    torch.save({"model": state, "epoch": 3}, tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as plain, zipfile.ZipFile(tmp_path / "again.pt", "w") as again:
        for name in plain.namelist():
            again.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    for name in ("plain.pt", "again.pt"):
        found = read_checkpoint(tmp_path / name)
        assert isinstance(found["whole"], torch.Tensor) == (name == "again.pt")
        assert {key: np.asarray(as_weight(each)).tolist() for key, each in found.items()} == {
            key: each.tolist() for key, each in state.items()
        }


@pytest.mark.fast
def test_the_scratch_folders_of_killed_builds_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    hours = {"dimc-scratch-old": 25, "dimc-scratch-new": 1, "dimc-reproducer-old": 25}
    for name, age in hours.items():
        (tmp_path / name / "inner").mkdir(parents=True)
        os.utime(tmp_path / name, (time.time() - 3600 * age,) * 2)
    with scratch_folder() as folder:
        assert folder.parent == tmp_path
    assert {each.name for each in tmp_path.iterdir()} == {*[*hours][1:]}


@pytest.mark.fast
def test_a_killed_writer_leaves_no_draft(tmp_path):
    code = "import os, dimc.support.files as f\nwith f.replacing('model.vmfb'): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == -9
    assert not [*tmp_path.iterdir()]
