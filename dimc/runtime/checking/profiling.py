"""Times each kernel of a call. Python has no way into IREE's profiler, so its command line tools make the call."""

import importlib.resources
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import numpy_dtype, stored_dtype
from dimc.format.manifest import PARAMETER_SCOPE, Signature
from dimc.runtime.artifact import Opened, weights_path
from dimc.runtime.caches.pools import run_from_start
from dimc.runtime.calls.inputs import Argument, prepare_arguments
from dimc.runtime.calls.result import Result
from dimc.runtime.checking.profile_file import Dispatch, dispatches, dropped_events, function_names
from dimc.runtime.devices.discovery import open_device
from dimc.runtime.function import Function
from dimc.runtime.sessions.session import CpuSession
from dimc.support.files import scratch_folder

_CALLS = 3  # Only the last counts: the first ones fault the weights in.
_FLUSH_MS = 2  # The profiler holds 4096 events, and drops any more.


@dataclass(frozen=True)
class Profile:
    """The dispatches of one call, with each kernel's work and source lines."""

    dispatches: Sequence[Dispatch]
    # The FLOPs and bytes of all dispatches of a kernel. Those that IREE generates have none.
    work: Mapping[str, tuple[int, int]]
    lines: Mapping[str, Sequence[str]]
    dropped_events: int


def profile(
    opened: Opened, signature: Signature, inputs: Mapping[str, Any], threads: int | None, weights: Path | None
) -> Profile:
    """Make a call under IREE's profiler, and return its dispatches with their work."""
    if opened.manifest.target.name != "cpu" or opened.manifest.mesh:
        raise DimcError("only a CPU build without a mesh can be profiled; dimc plan shows what a mesh costs")
    session = CpuSession(opened, open_device(opened.manifest.target, None, threads), opened.weights([()], weights)[0])
    Function(signature, session)(**inputs)
    arguments = _entry_arguments(signature, session, inputs)
    before = session.work()
    session.run(signature.with_pools, arguments)
    totals = [
        (flops - earlier[0], size - earlier[1]) for (flops, size), earlier in zip(session.work(), before, strict=True)
    ]
    flags = [f"--module={opened.path}", f"--function={signature.name}"]
    flags += ["--device=local-task", f"--task_topology_group_count={threads or 0}"]
    with scratch_folder() as folder:
        if opened.trailer.archive:  # IREE goes by the suffix.
            (folder / "weights.irpa").symlink_to((weights or weights_path(opened.path)).resolve())
            flags.append(f"--parameters={PARAMETER_SCOPE}={folder / 'weights.irpa'}")
        for number, (array, dtype) in enumerate(zip(arguments, signature.with_pools.dtypes, strict=True)):
            np.asarray(array, numpy_dtype(stored_dtype(dtype))).tofile(folder / f"{number}.bin")
            element = stored_dtype(dtype).replace("float", "f").replace("int", "i")
            flags.append(f"--input={'x'.join([*map(str, array.shape), element])}=@{folder / f'{number}.bin'}")
        flags.append("--device_profiling_mode=host-execution,executable-metadata")
        flags.append(f"--device_profiling_output={folder / 'raw'}")
        _benchmark(*flags, "--benchmark_min_time=1x")  # With no thread that flushes events, the metadata is in order.
        names = function_names((folder / "raw").read_bytes())
        _benchmark(*flags, f"--benchmark_min_time={_CALLS}x", f"--device_profiling_flush_interval_ms={_FLUSH_MS}")
        contents = (folder / "raw").read_bytes()
    every = dispatches(contents, names)
    last = every[len(every) - len(every) // _CALLS :]
    ours = {each.kernel: int(each.kernel.rpartition(".")[2]) for each in last if each.kernel.startswith("dimc.")}
    return Profile(
        last,
        {kernel: totals[number] for kernel, number in ours.items()},
        opened.trailer.lines,
        dropped_events(contents),
    )


def _entry_arguments(signature: Signature, session: CpuSession, inputs: Mapping[str, Any]) -> Sequence[Argument]:
    """Return the entry point's arguments, with those that any caches need, for streams that begin with the call."""
    calls: list[Sequence[Argument]] = [prepare_arguments(signature, inputs)]

    def run(entry: Signature, arguments: Sequence[Argument]) -> Result:
        calls.append(arguments)
        return session.run(entry, arguments)

    if signature.caches:
        run_from_start(signature, SimpleNamespace(run=run), calls[0])
    return calls[-1]


def _benchmark(*arguments: str) -> None:
    name = "iree-benchmark-module"
    command = [str(importlib.resources.files("iree._runtime_libs") / name), *arguments]
    # The tool lacks the module through which dimc's own runtime asks for huge pages.
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if finished.returncode:
        raise DimcError(f"{name} failed: {finished.stderr.strip()[:1000]}")
