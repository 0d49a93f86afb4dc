"""Executes AMX instructions on an x86-64 CPU that lacks them. `handler.c` says how."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

_SOURCE = Path(__file__).with_name("handler.c")
_REQUEST_TILES = (0x1023, 18)


def build(folder: Path) -> Path:
    """Compile the handler as a shared library."""
    path = folder / "libamxsim.so"
    subprocess.run(["gcc", "-O3", "-march=native", "-Wall", "-shared", "-fPIC", _SOURCE, "-o", path], check=True)
    return path


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(build(Path(folder))))


def install() -> None:
    """Let this process use the tiles: the CPU's own if it has them, and else the handler's."""
    if _library().arch_prctl(*_REQUEST_TILES):
        raise OSError("the handler for SIGILL could not be installed")


def products() -> int:
    """How many tile products the handler has executed."""
    return ctypes.c_uint64.in_dll(_library(), "amxsim_products").value
