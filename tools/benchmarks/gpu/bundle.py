"""Packs what dimc needs and a machine with PyTorch lacks, for one that has no network."""

import lzma
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from dimc import DimcError
from dimc.support.files import replacing

PACKAGES = ("iree-base-compiler", "iree-base-runtime", "platformdirs")
_PLATFORM = "manylinux_2_28_x86_64"
_UNUSED = ("bin", "iree/_runtime_libs_tracy", "iree/_runtime_libs/iree-run-replay", "iree/_runtime_libs/iree-bench*")
# Nearly all of it is one library of machine code, which a wheel's own compression leaves too large to carry.
_FILTERS = ({"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 2**26})


def pack(path: Path, python: str) -> None:
    """Write a .tar.xz of the versions that are installed here, as built for another version of Python."""
    if not path.parent.is_dir():
        raise DimcError(f"there is no folder {path.parent} to write {path.name} into")
    with tempfile.TemporaryDirectory() as name:
        site = Path(name)
        _fetch(site, python)
        unused = {each.relative_to(site).as_posix() for pattern in _UNUSED for each in site.glob(pattern)}
        with (
            replacing(path) as file,
            lzma.open(file, "wb", filters=_FILTERS) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as archive,
        ):
            for each in sorted(site.iterdir()):
                archive.add(each, each.name, filter=lambda member: None if member.name in unused else member)
    print(f"{path} has {path.stat().st_size / 1e6:.1f} MB. Unpack it on the other machine, and put it on PYTHONPATH.")


def _fetch(site: Path, python: str) -> None:
    packages = [f"{name}=={version(name)}" for name in PACKAGES]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--target={site}"]
    options += [f"--python-version={python}", f"--platform={_PLATFORM}"]
    if subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=False).returncode:
        raise DimcError(f"pip could not fetch {', '.join(packages)} for Python {python}")
