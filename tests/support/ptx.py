"""NVIDIA's assembler, which checks PTX without a GPU."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


def _ptxas():
    try:
        import nvidia
    except ImportError:
        return shutil.which("ptxas")
    return next(
        (path for folder in nvidia.__path__ for path in Path(folder).glob("*/bin/ptxas")), shutil.which("ptxas")
    )


def spills(ptx, arch="sm_80"):
    """Assemble `ptx`, and return the distinct numbers of bytes that its kernels spill."""
    if not _ptxas():
        (pytest.fail if os.environ.get("DIMC_REQUIRE_DEVICES") else pytest.skip)("there is no ptxas here")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "all.ptx").write_text(ptx)
        report = subprocess.run(
            [_ptxas(), "-v", f"-arch={arch}", "all.ptx"], cwd=folder, capture_output=True, check=True
        )
    return {*map(int, re.findall(rb"(\d+) bytes spill", report.stderr))}
