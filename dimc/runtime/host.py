"""The CPU that this process runs on."""

import platform

# NumPy probes the CPU on every platform that it supports, and no public interface gives the answer.
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

# The features that code generators use without being asked, under the names that NumPy has kept since 2.0.
_FEATURES = (
    *("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT", "AVX", "F16C", "FMA3", "AVX2"),
    *("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ", "AVX512VBMI", "AVX512VBMI2", "AVX512FP16"),
    *("ASIMD", "ASIMDHP", "ASIMDDP", "SVE"),
)


def cpu_features() -> list[str]:
    """The instruction set, as "x86_64" or "aarch64", and then its extensions."""
    machine = platform.machine().lower()
    family = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return [family, *(name for name in _FEATURES if __cpu_features__.get(name))]
