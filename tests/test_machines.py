"""Machines that are not like a developer's: small, shared, interrupted, or not Linux."""

import gc
import mmap
import os
import re
import resource
import signal
import stat
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.runtime.distributed import sharded
from dimc.support import host
from dimc.support.files import replacing
from tests.support.suite import batch, floats, load

DIMC = [sys.executable, "-m", "dimc"]
MODEL = """\
import dimc, dimc.frontend as rf
from config import SIZE
feat = rf.Dim(SIZE, name="feat")
model = rf.Linear(feat, feat)

@dimc.export({"x": dimc.Spec([], "float32")}, model=model)
def size(x):
    return SIZE + x * rf.reduce_sum(model.weight, axis=model.weight.dims)
"""


def model_in(folder, size):
    folder.mkdir(exist_ok=True)
    (folder / "config.py").write_text(f"SIZE = {size}\n")
    (folder / "model.py").write_text(MODEL)
    return folder / "model.py"


@pytest.mark.filterwarnings("ignore:no weights were given")
def test_each_model_file_gets_the_module_beside_it(tmp_path):
    paths = {size: model_in(tmp_path / str(size), size) for size in (2, 3)}
    assert [dimc.interpret(paths[size]).size(x=0)["output"] for size in (2, 3, 3, 2)] == [2, 3, 3, 2]


@pytest.mark.parametrize(("room", "what"), [(2**9, "to the temporary folder"), (2**20, ".*model.vmfb")])
def test_no_room_for_files(tmp_path, room, what):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    command = [*DIMC, "compile", model_in(tmp_path, 1024), "--no-cache", "-o", tmp_path / "model.vmfb"]
    finished = subprocess.run(command, capture_output=True, text=True, preexec_fn=little_room, check=False)
    assert re.match(f"error: cannot write {what}", finished.stderr.splitlines()[-1])
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("*.vmfb")]


def test_sigterm_leaves_no_files(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [*DIMC, "compile", model_in(tmp_path, 64), "--no-cache", "-o", tmp_path / "model.vmfb"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE) as child:
        while child.poll() is None and not any(scratch.glob("*/*.mlir")):
            time.sleep(0.01)
        child.terminate()
        assert b"Traceback" not in child.stderr.read()
    assert child.returncode == 128 + signal.SIGTERM
    assert not [*tmp_path.glob(".*"), *scratch.iterdir()]


def test_saving_keeps_a_files_permissions(tmp_path):
    (path := tmp_path / "private").touch(0o600)
    with replacing(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)


@dimc.export({"x": floats(batch)})
def small(x):
    rf.assert_(x < 1, "too large")
    return x + 1


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    dimc.compile(small).save(path := tmp_path_factory.mktemp("small") / "small.vmfb")
    return path


def test_a_refused_call_lets_go_of_its_inputs(artifact):
    model = dimc.load(artifact)
    x = np.ones(9, np.float32)
    reference = weakref.ref(x)
    gc.disable()
    try:
        with pytest.raises(dimc.DimcError, match="too large"):
            model.small(x=x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_without_a_mesh_each_task_of_a_launcher_writes_its_output(artifact, tmp_path):
    command = [*DIMC, "run", artifact, "--input=x=[0.5]", "-o", tmp_path / "out.npz"]
    subprocess.run(command, env=os.environ | {"PMIX_RANK": "1"}, check=True)
    with np.load(tmp_path / "out.npz") as out:
        assert out["output"].tolist() == [1.5]


def test_a_mesh_loads_without_the_calls_of_linux(monkeypatch):
    layer = rf.Linear(rf.Dim(1), rf.Dim(2, name="hidden"), with_bias=False)
    export = dimc.export({"x": floats(layer.in_dim)}, model=layer)(lambda x: layer(x))
    built = dimc.compile(export, weights={"weight": [[1.0, 2.0]]}, mesh="all:2", layout="hidden:all")
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(mmap, "MADV_DONTNEED")
    assert load(built).forward(x=[3])["output"].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_quota(tmp_path, monkeypatch, files, quota):
    (tmp_path / "cpu").mkdir()
    for name, contents in files.items():
        (tmp_path / name).write_text(contents)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    assert host.cpu_quota() == quota


def test_the_quota_bounds_the_workers(artifact):
    code = f"""
import pathlib, dimc, dimc.runtime.devices.discovery
dimc.runtime.devices.discovery.cpu_quota = lambda: 1
model = dimc.load({str(artifact)!r})
print(sum("worker" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1\n"


@pytest.mark.parametrize(
    ("others", "quota", "share"),
    [([range(8)], None, 4), ([range(8, 16)], None, 8), ([range(8), range(8, 16)], None, 4), ([range(8, 16)], 6, 3)],
)
def test_ranks_divide_only_the_cores_that_they_share(monkeypatch, others, quota, share):
    monkeypatch.setattr(sharded, "own_cores", lambda: frozenset(range(8)))
    monkeypatch.setattr(sharded, "cpu_quota", lambda: quota)
    assert sharded.share_of_cores([*map(frozenset, [range(8), *others])]) == share
