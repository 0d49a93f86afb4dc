"""Finds and opens the device that an artifact runs on."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import iree.runtime as rt
from iree.runtime._binding import create_hal_driver  # Unlike get_driver, it reads the flags anew.

from dimc.errors import DimcError
from dimc.format.manifest import TargetInfo
from dimc.runtime.devices import cuda, vulkan
from dimc.runtime.devices.hal import IREE_ERRORS, Device, iree_message
from dimc.runtime.devices.tuning import use_huge_pages
from dimc.support.host import AMX_STACK_BYTES, cpu_features, cpu_quota

_DRIVERS = {"cpu": ("local-task", "local-sync"), "cuda": ("cuda",), "vulkan": ("vulkan",)}
_GPU_NEEDS = {"cuda": cuda.needs, "vulkan": vulkan.needs}
# While one of these is set, IREE looks for an MPI library of its own for each device.
_MPI_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPIEXEC_HOSTNAME")
_MOST_THREADS = 256  # IREE's limit for one executor.
_MOST_DEFAULT_THREADS = 64  # IREE's default for the workers that it starts unasked.
_WORKER_STACK_BYTES = AMX_STACK_BYTES + 2**19  # Only the pages that a kernel touches take memory.
# IREE takes the number of workers from a process-wide flag.
_flags_lock = threading.Lock()


class NoDeviceError(DimcError):
    """The artifact may be fine, but this machine cannot run it."""


def device_number(target: TargetInfo, device: str | None) -> str:
    """What follows the driver's name in `device`, which must be of the target's kind."""
    driver, _, which = str(device).partition(":")
    if device not in (None, target.name) and driver not in _DRIVERS[target.name]:
        raise DimcError(
            f"the artifact was built for {target.name} and cannot run on {device!r}; rebuild it with --target"
        )
    return which.removeprefix("//")


def require_thread_count(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS):
        raise DimcError(f"threads must be an integer from 1 to {_MOST_THREADS}, not {threads!r}")


def open_device(target: TargetInfo, device: str | None, threads: int | None, place: int = 0) -> Device:
    """The device to run an artifact on, after checking that the artifact's code suits it.

    Ranks on one host have different places. Each gets its own CPU workers, and they take the GPUs in turn.
    """
    device_number(target, device)
    # With one thread, the last driver runs the kernels on the caller's own.
    uri = _DRIVERS[target.name][-(threads == 1)] if device in (None, target.name) else str(device)
    require_thread_count(threads)
    features = cpu_features() if target.name == "cpu" else target.needs
    if missing := [name for name in target.needs if name not in features]:
        raise NoDeviceError(
            f"the artifact was built for {target.arch} and needs {', '.join(missing)}, which this CPU lacks; "
            "rebuild it on this machine, or with an --arch that this CPU has"
        )
    try:
        with _flags_lock, _without_mpi():
            opened = _create(uri, threads if target.name == "cpu" else None, place, os.getpid())
    except (*IREE_ERRORS, DimcError) as error:
        needs = f"\n{_GPU_NEEDS[target.name]()}" if target.name in _GPU_NEEDS else ""
        raise NoDeviceError(f"there is no usable {target.name} device: {iree_message(error)}{needs}") from None
    if target.name != "cpu" and target.needs and not any(word in opened.name.lower() for word in target.needs):
        raise NoDeviceError(
            f"the artifact was built for {target.arch} and would compute wrong results on {opened.name}; "
            "rebuild it without --arch"
        )
    return opened


@contextmanager
def _without_mpi() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _MPI_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@functools.cache
def _create(uri: str, threads: int | None, place: int, process: int) -> Device:
    """Open a device, once for each set of arguments.

    Models share devices, and so their worker threads; a forked `process` inherits none of those.
    """
    driver_name, _, which = uri.partition(":")
    which = which.removeprefix("//")
    most = min(cpu_quota() or _MOST_DEFAULT_THREADS, _MOST_DEFAULT_THREADS)
    rt.flags.parse_flags(f"--task_topology_group_count={threads or 0}", f"--task_topology_max_group_count={most}")
    rt.flags.parse_flags(f"--task_worker_stack_size={_WORKER_STACK_BYTES}")
    driver = create_hal_driver(driver_name)
    found = driver.query_available_devices()
    if which:
        found = [each for number, each in enumerate(found) if which in (str(number), each["path"])]
    if not found:
        raise ValueError(f"{uri} finds none")
    alike = [each for each in found if each["name"] == found[0]["name"]]
    chosen = alike[place % len(alike)]
    if driver_name == "cuda":
        return cuda.CudaDevice(driver, chosen)
    if driver_name == "vulkan":
        return vulkan.VulkanDevice(driver, chosen)
    handle = driver.create_device(chosen)
    if driver_name == "local-task":
        use_huge_pages(handle)
    return Device(handle, chosen["name"], has_workers=driver_name == "local-task")
