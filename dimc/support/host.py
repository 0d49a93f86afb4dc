"""The CPU that this process runs on."""

import ctypes
import math
import os
import platform
from contextlib import suppress
from pathlib import Path

# NumPy probes the CPU on every platform that it supports, and no public interface gives the answer.
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

# The features that code generators use without being asked, under the names that NumPy has kept since 2.0.
_FEATURES = (
    *("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT", "AVX", "F16C", "FMA3", "AVX2"),
    *("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ", "AVX512VBMI", "AVX512VBMI2", "AVX512FP16"),
    "AVX512VNNI",
    *("ASIMD", "ASIMDHP", "ASIMDDP", "SVE"),
)
# Those that NumPy does not know, or only lately, with Linux's names for them.
_LINUX_FLAGS = {"AVXVNNI": "avx_vnni", "AVX512BF16": "avx512_bf16"}
AMX = "AMXBF16"
AMX_STACK_BYTES = 3 * 2**19  # What a kernel may take for its packed blocks. Linux gives a thread at least 2 MiB.
_REQUEST_TILES = (0x1023, 18)  # ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA.
# A container sees its own control group here. Version 2 has its quota and period in one file, and version 1 in two.
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def cpu_features() -> list[str]:
    """The instruction set, as "x86_64" or "aarch64", and then the extensions that this process may now use."""
    machine = platform.machine().lower()
    family = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    features = [family, *(name for name in _FEATURES if __cpu_features__.get(name))]
    flags = _described("flags")
    features += [name for name, flag in _LINUX_FLAGS.items() if flag in flags]
    return [*features, AMX] if family == "x86_64" and _request_tiles() else features


def is_intel() -> bool:
    return _described("vendor_id") == ["GenuineIntel"]


def _described(field: str) -> list[str]:
    """The words of a field in Linux's description of the first core."""
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        return next((line.partition(":")[2].split() for line in lines if line.startswith(field)), [])
    return []


def _request_tiles() -> bool:
    """Ask Linux for AMX's registers, as each process must. It refuses if the CPU has none."""
    return platform.system() == "Linux" and ctypes.CDLL(None).arch_prctl(*_REQUEST_TILES) == 0


def own_cores() -> frozenset[int]:
    """The logical cores that this process may run on. Outside Linux, that is taken to be all of them."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cpu_quota() -> int | None:
    """How many cores' worth of time the container gets, rounded up, if it has a limit."""
    for names in _QUOTA_FILES:
        with suppress(OSError):
            quota, period = b" ".join((_CGROUP / name).read_bytes() for name in names).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None
