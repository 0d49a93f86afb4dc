import importlib.metadata
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from dimc.support.host import cpu_features

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, dimc
dimc.compile(dimc.export({"x": dimc.Spec([], "float32")})(lambda x: x * 2)).save("m.vmfb")
print(dimc.load("m.vmfb").forward(x=21)["output"], dimc.__file__, {"torch", "jax"} & set(sys.modules))
"""


def test_the_wheel_is_whole(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, ROOT], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True)
    assert printed == f"42.0 {tmp_path / 'site/dimc/__init__.py'} set()\n"


@pytest.mark.skipif("x86_64" not in cpu_features(), reason="the stored artifact holds x86-64 code")
def test_serving_needs_only_the_runtime(tmp_path):
    """A venv with nothing but dimc, NumPy, and IREE's runtime with what that needs."""
    venv.create(tmp_path)
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "dimc").symlink_to(ROOT / "dimc")
    for name in ("numpy", "ml_dtypes", "iree-base-runtime"):
        package = importlib.metadata.distribution(name)
        for top in {file.parts[: 1 + (file.parts[0] == "iree")] for file in package.files if file.parts[0] != ".."}:
            site.joinpath(*top).parent.mkdir(exist_ok=True)
            site.joinpath(*top).symlink_to(package.locate_file(Path(*top)))

    def python(*arguments):
        return subprocess.run([tmp_path / "bin/python", "-I", *arguments], capture_output=True, text=True, check=False)

    stored = ROOT / "tests/runtime/stored"
    assert "ModuleNotFoundError" in python("-c", "import iree.compiler").stderr
    assert "all 4 calls agree" in python("-m", "dimc", "check", stored / "format1-bundle").stdout
    call = f"import dimc; print(dimc.Batcher(dimc.load('{stored}/format1-sharded.vmfb').forward)(x=[[[1, 2]]])['mean'])"
    finished = python("-c", call)
    assert (finished.stdout, finished.stderr) == ("[[5.5 0. ]]\n", "")
