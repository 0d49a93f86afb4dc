"""Checks the library's tests and random programs on a target."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.settings import Settings
from dimc import DimcError
from dimc.runtime.checking.bundle import replay

_RECORD = Path(__file__).parents[2] / "record.py"
_FEW_TESTS = "tests/frontend/functional/test_shape.py"


def check(settings: Settings) -> None:
    options = [f"--target={settings.target}"]
    if settings.arch:
        options.append(f"--arch={settings.arch}")
    if settings.is_small:
        options.append(f"--test={_FEW_TESTS}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "programs"
        if subprocess.run([sys.executable, _RECORD, *options, folder], check=False).returncode:
            raise DimcError(f"they could not be recorded for {settings.target}")
        replay(folder)
