"""tools/bench_gpu.py: a bundle is built here, and run by a Python that has no compiler."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

COMMAND = Path(__file__).parent.parent / "tools/bench_gpu.py"
ABSENT = ("dimc", "iree", "safetensors", "transformers", "triton")
QUICKLY = ("--rounds=1", "--compile-mode=trace-only")


def finished(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture(scope="module")
def bundle(cuda, tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("bundle")
    built = finished(sys.executable, COMMAND, "build", folder, "--small", "--targets=cuda", "--precisions=float16")
    assert built.returncode == 0, built.stdout + built.stderr
    return folder


@pytest.fixture(scope="module")
def run_elsewhere(tmp_path_factory):
    """With this Python's packages, except for dimc and those that only building needs."""
    folder = tmp_path_factory.mktemp("venv")
    packages = Path(sysconfig.get_path("purelib"))
    venv.create(folder)
    (site,) = folder.glob("lib/*/site-packages")
    kept = [each for each in packages.iterdir() if not each.name.startswith(ABSENT) and each.suffix != ".pth"]
    (site / "iree").mkdir()
    for package in (*kept, *packages.glob("iree/*runtime*")):
        (site / package.relative_to(packages)).symlink_to(package)
    return lambda *arguments: finished(folder / "bin/python", *arguments, env=os.environ | {"PYTHONPATH": ""})


@pytest.mark.thorough
def test_on_the_simulator_all_is_checked_and_no_time_is_shown(bundle, run_elsewhere):
    assert "ModuleNotFoundError" in run_elsewhere("-c", "import iree.compiler").stderr
    assert sum(path.stat().st_size for path in bundle.rglob("*")) < 4e6
    run = run_elsewhere(bundle, *QUICKLY)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "all 1 bundles hold" in run.stdout
    assert len(re.findall(r"^ok ", run.stdout, re.MULTILINE)) == 4
    rows = re.findall(r"^\| (?!work|---)[^|]+\| (.*) \|$", run.stdout, re.MULTILINE)
    assert rows == ["ran | ran | ran | -"] * 4


@pytest.mark.thorough
def test_a_wrong_model_fails_the_run_and_is_not_timed(bundle, run_elsewhere, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    peer = copy / "benchmarks/gpu/encoder.py"
    peer.write_text(peer.read_text().replace("functional.gelu", "functional.relu"))
    run = run_elsewhere(copy, "--only=encoder", *QUICKLY)
    assert run.returncode == 1
    assert "WRONG  2x8" in run.stdout
    assert "Times" not in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "is no bundle"),
        (["run", "--small"], "options of build"),
        (["build", "--targets=cpu"], "'cpu' is not one of cuda, vulkan"),
        (["build", "--arch=sm_80"], "one target"),
        (["build", "--targets=vulkan"], "is no part of a bundle"),
    ],
)
def test_mistakes(tmp_path, arguments, message):
    (tmp_path / "vulkan").mkdir()
    run = finished(sys.executable, COMMAND, *arguments, tmp_path)
    assert run.returncode
    assert message in run.stderr
