import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib
import venv
import zipfile
from itertools import chain
from pathlib import Path

import pytest

from dimc import DimcError
from dimc.format.assets import SETTINGS, TOKENIZER
from dimc.pipeline.processor import Processor
from dimc.support.host import cpu_features

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, dimc
dimc.compile(dimc.export({"x": dimc.Spec([], "float32")})(lambda x: x * 2)).save("m.vmfb")
print(dimc.load("m.vmfb").forward(x=21)["output"], dimc.__file__, {"torch", "jax"} & set(sys.modules))
"""


def unpacked_wheel(project, folder):
    subprocess.run([sys.executable, "-m", "build", "-n", "-o", folder, project], check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def requirements(folder):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    return {*project["dependencies"], *chain.from_iterable(project["optional-dependencies"].values())}


def without(module, *arguments):
    """Run the command as if a package were not installed."""
    script = f"import sys; sys.modules[{module!r}] = None; from dimc.__main__ import main; main()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=60)


def test_the_runtime_asks_for_the_same_versions():
    assert requirements(ROOT / "dimc-runtime") - requirements(ROOT) == {"typer<0.29"}


@pytest.mark.skipif("x86_64" not in cpu_features(), reason="the stored artifact holds x86-64 code")
def test_the_runtime_has_the_commands_but_no_compiler(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(unpacked_wheel(ROOT / "dimc-runtime", tmp_path))}

    def python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert "all 4 calls agree" in python("-m", "dimc", "check", ROOT / "tests/runtime/stored/format1-bundle").stdout
    assert python("-c", "import dimc.serve.app; dimc.Pipeline").returncode == 0
    assert "needs the compiler" in python("-m", "dimc", "compile", "model.py").stderr
    assert "needs the compiler" in python("-c", "import dimc; dimc.compile").stderr


def test_the_command_needs_no_package_of_the_server():
    assert without("anyio", "--version").stdout.startswith("dimc ")


@pytest.mark.parametrize("module", ["anyio", "httptools", "python_multipart", "uvicorn"])
def test_a_server_that_lacks_a_package_names_it(module):
    finished = without(module, "serve", "--port=0", ROOT / "tests/runtime/stored/format1-sharded.vmfb")
    assert finished.returncode == 1 and f"needs {module}" in finished.stderr


@pytest.mark.parametrize(
    ("settings", "module"),
    [
        ({}, "tokenizers"),
        ({"chat_template": "{{ 1 }}"}, "jinja2"),
        ({"end_tokens": []}, "llguidance"),
        ({"sampling_rate": 1}, "av"),
    ],
)
def test_a_model_asks_for_its_packages_before_any_request(settings, module, monkeypatch):
    processor = Processor({SETTINGS: json.dumps(settings).encode(), TOKENIZER: b"{}"})
    processor.require_packages()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DimcError, match=f"needs {module}"):
        processor.require_packages()


def test_the_wheel_is_whole(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(unpacked_wheel(ROOT, tmp_path))}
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
