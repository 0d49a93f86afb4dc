"""Puts the simulator in the place of the CUDA driver, and steers it."""

import ctypes
import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .build import ALIAS, LIBRARY, library
from .estimate import Log, read_events


def _expose(folder: Path) -> None:
    """Make the simulator the CUDA driver of the processes that this one starts."""
    others = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each not in ("", str(folder))]
    os.environ["LD_LIBRARY_PATH"] = ":".join([str(folder), *others])


def install(fault_descriptor: int | None = None) -> None:
    """Make the simulator the CUDA driver of this process and its children. Call it before loading a CUDA artifact.

    The report of a fault in a kernel goes to `fault_descriptor` as well as to stderr.
    """
    simulator = _simulator()
    if fault_descriptor is not None:
        simulator.cudasimSetFaultDescriptor(fault_descriptor)


@functools.cache
def _simulator() -> ctypes.CDLL:
    folder = library().parent
    simulator = _load_as_the_only(folder / LIBRARY)
    _load_as_the_only(folder / ALIAS)
    _expose(folder)  # Last, so that a process with a real driver leaves that to its children.
    return simulator


def _load_as_the_only(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    if ctypes.CDLL(path.name)._handle != loaded._handle:
        raise RuntimeError(f"this process has loaded another {path.name} already")
    return loaded


@contextmanager
def recording(sample: int = 0) -> Iterator[Log]:
    """A log that holds, once the block ends, what the device did in it. Recordings do not nest.

    With `sample`, each large launch runs only that many blocks and scales its counters. Results are then wrong.
    """
    simulator = _simulator()
    log = Log([])
    with tempfile.NamedTemporaryFile("r") as file, _swapped("cudasimSwapSampledBlocks", sample):
        simulator.cudasimSetLog(os.fsencode(file.name))
        try:
            yield log
        finally:
            simulator.cudasimSetLog(os.environb.get(b"CUDASIM_LOG"))
            log.events.extend(read_events(file))


@contextmanager
def limited_memory(capacity: int) -> Iterator[None]:
    """In this block the device has `capacity` bytes in all."""
    with _swapped("cudasimSwapCapacity", capacity):
        yield


@contextmanager
def stubbed() -> Iterator[None]:
    """In this block, launches of kernels and graphs run nothing and log nothing, so that only the host takes time."""
    with _swapped("cudasimSwapStubbed", 1):
        yield


def device_bytes() -> int:
    """The bytes that are allocated on the device now."""
    count = ctypes.c_uint64()
    _simulator().cudasimGetDeviceBytes(ctypes.byref(count))
    return count.value


@contextmanager
def _swapped(entry_point: str, value: int) -> Iterator[None]:
    swap = getattr(_simulator(), entry_point)
    setting = ctypes.c_uint64(value)
    swap(ctypes.byref(setting))
    try:
        yield
    finally:
        swap(ctypes.byref(setting))
