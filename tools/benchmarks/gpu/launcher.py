"""A bundle's `__main__.py`. `python FOLDER [OPTIONS]` is `bench_gpu.py run FOLDER` with the bundle's own runtime."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def is_installed(wheel: Path) -> bool:
    name, version, *_ = wheel.name.split("-")
    return any(each.version == version for each in importlib.metadata.distributions(name=name))


def main() -> int:
    bundle = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as site:
        for wheel in (each for each in bundle.glob("wheels/*.whl") if not is_installed(each)):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        paths = filter(None, [str(bundle), site, os.environ.get("PYTHONPATH")])
        command = [sys.executable, "-B", bundle / "bench_gpu.py", "run", bundle, *sys.argv[1:]]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        return subprocess.run(command, cwd=site, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
