"""Builds the simulator on first use. Only the files that changed are compiled again."""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("src")
LIBRARY = "libcuda.so.1"
# IREE looks for this name. A library has one soname, so this one is empty and depends on the other.
ALIAS = "libcuda.so"
_FLAGS = [
    "-std=c++20",
    "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-Wno-psabi",
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
]
# With this soname, a copy that is loaded already answers a search for the driver.
_LINK_FLAGS = ["-shared", "-pthread", "-Wl,-z,nodelete", f"-Wl,-soname,{LIBRARY}", "-ldl"]
# These run once for each module or call, and optimising them would only lengthen the build.
_COLD = ("api/", "instructions/decoder", "instructions/syntax")


class NoCompilerError(Exception):
    """This machine cannot build the simulator."""


def library() -> Path:
    """The path of an up-to-date libcuda.so.1, whose folder holds only it and its alias."""
    cache = _cache()
    objects = {source: cache / "objects" / f"{source.stem}-{_key(source)}.o" for source in SOURCES.rglob("*.cpp")}
    built = cache / _digest(*sorted(each.name for each in objects.values()), *_LINK_FLAGS) / LIBRARY
    if built.exists():
        return built
    if not shutil.which("g++"):
        raise NoCompilerError("the CUDA simulator needs g++ 12 or later; on Debian, `apt-get install g++`")
    (cache / "objects").mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            print(f"cudasim: building {built}", file=sys.stderr)
            _build(objects, built)
    return built


def _build(objects: dict[Path, Path], built: Path) -> None:
    missing = [source for source, path in objects.items() if not path.exists()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: _run_compiler(_compilation(source), objects[source]), missing))
    built.parent.mkdir(exist_ok=True)
    # The library gets its name last, since that marks the build as complete.
    linked = built.with_name("linked.so")
    _run_compiler([*map(str, objects.values()), *_LINK_FLAGS], linked)
    alias_flags = ["-shared", f"-Wl,-soname,{ALIAS},-rpath,$ORIGIN,--no-as-needed"]
    _run_compiler([*alias_flags, str(linked)], built.with_name(ALIAS))
    linked.replace(built)


def _compilation(source: Path) -> list[str]:
    return [*_flags(source), f"-I{SOURCES}", "-c", str(source)]


def _run_compiler(arguments: list[str], output: Path) -> None:
    partial = output.with_suffix(".partial")
    subprocess.run(["g++", *arguments, "-o", partial], check=True)
    partial.replace(output)


def _cache() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CUDASIM_CACHE") or caches / "cudasim").absolute()


def _flags(source: Path) -> list[str]:
    return ["-O1" if source.relative_to(SOURCES).as_posix().startswith(_COLD) else "-O3", *_FLAGS]


def _key(source: Path) -> str:
    """It covers the CPU's features too, since the code is built for them."""
    features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    return _digest(*(each.read_text() for each in sorted(_with_headers(source))), *_flags(source), *features)


def _with_headers(source: Path) -> set[Path]:
    names = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
    return {source}.union(*(_with_headers(SOURCES / name) for name in names))


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


if __name__ == "__main__":
    try:
        print(library())
    except NoCompilerError as error:
        sys.exit(str(error))
