"""Runs IREE's compiler in a process of its own, so a crash in it is an error here and its memory is given back."""

import hashlib
import inspect
import json
import logging
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, Self

from dimc.errors import DimcError
from dimc.format.archive import Places
from dimc.support.files import scratch_folder
from dimc.support.host import cpu_features
from dimc.targets.iree import cache
from dimc.targets.iree.workarounds.operands import limit_fusion

_SOURCE = "module.mlir"
_PLACES = f"{_SOURCE}.places"
_OUTPUT = "module.vmfb"
_BINARIES = "binaries"
LAUNCH_PLAN = "launch_plan.zip"

_SCRIPT = Path(__file__).with_name("process.py")
_SCRIPTS = (_SCRIPT, *(_SCRIPT.with_name(f"{name}.py") for name in ("host_code", "embedding", "recorder", "repairs")))
_COMPILER = (sys.executable, "-P", str(_SCRIPT))
_FLAGS = (
    "--iree-input-type=stablehlo",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    # It would compile and run a second program on this host to fold constants.
    "--iree-opt-const-eval=false",
    # The user's paths stay out of the artifact.
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-hal-executable-debug-level=0",
    # Nobody unzips an artifact, and the zip file's checksums take long.
    "--iree-vm-emit-polyglot-zip=false",
)
_ONE_RESULT_EACH = "--iree-dispatch-creation-fuse-multi-use=false"
# How many tensors and sizes a chain of fused ops may have, in each further attempt.
_BUDGETS = (14, 7, 0)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiled:
    vmfb: bytes
    ptx: Sequence[str]
    lines: Mapping[str, Sequence[str]]
    key: str | None  # In the cache.
    host_code: bytes = b""  # Of a module for a GPU, as JSON.
    launch_plan: bytes = b""
    recorder: bytes = b""  # Of a Vulkan module.

    @classmethod
    def of(cls, files: Mapping[str, bytes], key: str | None = None) -> Self:
        ptx = [contents.decode() for name, contents in files.items() if name.endswith(".ptx")]
        # Stock iree-compile, which the tests compare with, writes no lines.
        return cls(
            files[_OUTPUT],
            ptx,
            json.loads(files.get(f"{_OUTPUT}.json", "{}")),
            key,
            files.get(f"{_OUTPUT}.host", b""),
            files.get(LAUNCH_PLAN, b""),
            files.get(f"{_OUTPUT}.recorder", b""),
        )


def compile_module(text: str, flags: Sequence[str], use_cache: bool = True, places: Places | None = None) -> Compiled:
    """Compile a module, which names its parameters and holds none of their values.

    With `places` it will embed them: the result is whole once an archive with those places is appended to it.
    """
    with scratch_folder() as folder:
        if places:
            (folder / _PLACES).write_text(json.dumps(places._asdict()), encoding="utf-8")
        command = [
            *_COMPILER,
            _SOURCE,
            "-o",
            _OUTPUT,
            *_FLAGS,
            *flags,
            f"--iree-hal-dump-executable-binaries-to={_BINARIES}",
        ]
        key = _cache_key(text, command, places) if use_cache else None
        if key and (files := cache.lookup(key)):
            _log.info("found the module in the cache")
            return Compiled.of(files, key)
        finished = _run_within_limits(command, folder, text)
        if finished.returncode:
            raise _failure(folder, finished)
        written = [*folder.glob(f"{_OUTPUT}*"), *sorted((folder / _BINARIES).glob("*.ptx"))]
        files = {path.name: path.read_bytes() for path in written}
    if key:
        cache.store(key, files)
    return Compiled.of(files, key)


def _cache_key(text: str, command: Sequence[str], places: Places | None) -> str:
    """A digest of all that decides the result."""
    scripts = [inspect.getsource(sys.modules[name]) for name in (__name__, limit_fusion.__module__)]
    scripts += [path.read_text(encoding="utf-8") for path in _SCRIPTS]
    words = [word for word in command if word not in (sys.executable, str(_SCRIPT))]
    facts = [compiler_facts(words), scripts, _BUDGETS, words, places, without_folders(text)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def compiler_facts(flags: Sequence[str]) -> list[str]:
    """What decides IREE's result beside its input and its flags."""
    cpu = _host_cpu() if any(flag.endswith("=host") for flag in flags) else []
    return [version("iree-base-compiler"), platform.machine(), *cpu]


def without_folders(text: str) -> str:
    """Strip the folders from source locations, so that only a file's name reaches an artifact."""
    return re.sub(r' loc\("[^"]*/', ' loc("', text)


def _host_cpu() -> list[str]:
    """Describe the host's CPU, for the cache key. LLVM uses more of its features than the runtime checks."""
    facts = [platform.processor(), *cpu_features()]
    with suppress(OSError):
        first_core = Path("/proc/cpuinfo").read_text(encoding="utf-8").partition("\n\n")[0]
        facts += re.findall(r"^(?:model|cpu family|flags|Features|CPU part)\b.*", first_core, re.MULTILINE)
    return facts


def _run_within_limits(command: Sequence[str], folder: Path, text: str) -> subprocess.CompletedProcess[str]:
    """Run IREE, and again with less and less fusion until each dispatch's operands fit the target."""
    excess = folder / f"{_OUTPUT}.excess"
    for source in chain([text], (limit_fusion(text, budget) for budget in _BUDGETS)):
        (folder / _SOURCE).write_text(source, encoding="utf-8")
        finished = _run_with_sound_results(command, folder)
        if not excess.exists():
            return finished
        oversized = json.loads(excess.read_bytes())
        excess.unlink()
        if generated := [each for each in oversized if "_dispatch_" not in each["kernel"]]:
            raise _too_many_operands(folder, **generated[0])  # No cut changes a kernel that IREE did not form.
    raise _too_many_operands(folder, **oversized[0])


def _run_with_sound_results(command: Sequence[str], folder: Path) -> subprocess.CompletedProcess[str]:
    """Run IREE, and again with less fusion if it would mix up results.

    Two values may turn out equal only once they are results of one dispatch, and IREE then mixes its results up.

    On a GPU it also fails to compile a reduction's dispatch that has a further result of another shape.
    """
    repeats = folder / f"{_OUTPUT}.repeats"
    for flags in ([], [_ONE_RESULT_EACH]):
        options: dict[str, Any] = {"cwd": folder, "capture_output": True, "text": True, "errors": "replace"}
        finished = subprocess.run([*command, *flags], check=False, **options)
        if not repeats.exists() and (flags or "failed to distribute" not in finished.stderr):
            return finished
        repeats.unlink(missing_ok=True)
    raise DimcError("IREE would mix up the results of one of its kernels. That is a fault in dimc or IREE")


def _too_many_operands(folder: Path, kernel: str, reason: str) -> DimcError:
    lines = json.loads((folder / f"{_OUTPUT}.json").read_bytes()).get(kernel)
    return DimcError(
        f"the kernel {kernel} {reason}. Each tensor and each dynamic size of an op counts, so split the op up, or "
        "merge some of its dynamic dims",
        where=lines[-1] if lines else None,
    )


def _failure(folder: Path, finished: subprocess.CompletedProcess[str]) -> DimcError:
    """Keep what reproduces the failure, and name the user's line that IREE blames."""
    kept = Path(tempfile.mkdtemp(prefix="dimc-reproducer-"))
    for path in (*folder.glob(f"{_SOURCE}*"), *_SCRIPTS):
        shutil.copy(path, kept)
    command = shlex.join(["python3", _SCRIPT.name, *finished.args[len(_COMPILER) :]])
    script = f'# Needs iree-base-compiler=={version("iree-base-compiler")}.\ncd "$(dirname "$0")" && {command}\n'
    (kept / "reproduce.sh").write_text(script, encoding="utf-8")
    (kept / "stderr.txt").write_text(finished.stderr, encoding="utf-8")
    error = re.search(r"[Ee]rror: (.*)", finished.stderr)
    blamed = re.findall(r"^(.+?):(\d+):\d+: (?:error|note):", finished.stderr, re.MULTILINE)
    lines = [f"{file}:{line}" for file, line in blamed if file not in (_SOURCE, "<unknown>")]
    reason = error[1][:300] if error else f"iree-compile ended with status {finished.returncode}"
    return DimcError(
        f"IREE could not compile this: {reason}\nThat is a fault in dimc or IREE. A reproducer is in {kept}",
        where=lines[0] if lines else None,
    )
