import subprocess

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.targets.iree import cache
from tests.support.suite import floats, load

model = rf.Module()
model.gain = rf.Parameter([])
forward = dimc.export({"x": floats()}, model=model)(lambda x: x * model.gain)


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("DIMC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_build_is_reused_for_other_weights(monkeypatch, folder):
    runs = []
    run = subprocess.run

    def counted(command, **options):
        runs.extend(word for word in command if word == "module.mlir")
        return run(command, **options)

    def compiles(gain, **options):
        runs.clear()
        assert (
            load(dimc.compile(forward, weights={"gain": np.float32(gain)}, **options)).forward(x=2)["output"]
            == 2 * gain
        )
        return len(runs)

    monkeypatch.setattr(subprocess, "run", counted)
    assert [compiles(3), compiles(3), compiles(4), compiles(3, cache=False)] == [1, 0, 0, 1]
    assert [compiles(5, external_weights=True), compiles(6, external_weights=True)] == [1, 0]
    assert len(list(folder.iterdir())) == 2


def test_an_unchanged_model_file_skips_the_passes(tmp_path, caplog):
    def build(factor, gain):
        path = tmp_path / "model.py"
        path.write_text(
            "import dimc, dimc.frontend as rf\n"
            "model = {'gain': rf.Parameter([rf.Dim(2), rf.Dim(2)])}\n"
            "export = dimc.export({'x': dimc.Spec([], 'float32')}, model=model)\n"
            f"forward = export(lambda x: x * model['gain'] * {factor})\n"
        )
        caplog.clear()
        with caplog.at_level("INFO", "dimc"):
            result = load(dimc.compile(path, weights={"gain": gain})).forward(x=1)["output"]
        np.testing.assert_array_equal(result, gain * factor)
        return "pass fuse" in caplog.text

    gain = np.float32([[1, 2], [3, 4]])
    assert [build(5, gain), build(5, gain), build(5, gain.T), build(6, gain)] == [True, False, False, True]


def test_a_damaged_entry_is_a_miss(folder):
    files = {"a": b"first" * 9, "b": b"second"}
    cache.store("key", files)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    assert cache.lookup("key") == files
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.lookup("key") in (None, files)


def test_the_least_recently_used_entries_go(monkeypatch, folder):
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(5000))
    for age, key in enumerate("ab"):
        cache.store(key, {"file": bytes(1000)})
        cache.os.utime(folder / f"{key}.dimc-cache", (age, age))
    cache.lookup("a")
    cache.store("c", {"file": bytes(1000)})
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "notes"]


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file in its place")
    cache.store("key", {"file": b""})
    assert cache.lookup("key") is None
