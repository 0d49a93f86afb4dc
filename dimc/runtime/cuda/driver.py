"""NVIDIA's driver, through cuda-bindings: its errors, a GPU's context, and capturing a graph."""

import functools
import os
import threading
import uuid
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from dimc.errors import DeviceError, DimcError, OutOfMemoryError
from dimc.format.manifest import TargetInfo
from dimc.runtime.devices.cuda import NEEDS, needs_beside
from dimc.runtime.devices.discovery import NoDeviceError, device_number

_LEAST_DRIVER = 12000
_THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL

_capture = threading.local()


def checked(answer: tuple[Any, ...]) -> Any:
    """Check the status that a driver's function returns first, and return the rest."""
    if status := answer[0]:
        kind = OutOfMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(status.name)
    return answer[-1]


class CudaContext:
    """A GPU's primary context. In a `with` block it is current, and afterwards the thread has its own again."""

    def __init__(self, number: int) -> None:
        device = checked(cu.cuDeviceGet(number))

        def attribute(name: str) -> int:
            return int(
                checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
            )

        self.number = number
        self.name = _name(device)
        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.driver_version: int = checked(cu.cuDriverGetVersion())
        self._handle = checked(cu.cuDevicePrimaryCtxRetain(device))
        self._process = os.getpid()

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self._handle))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    @property
    def needs(self) -> str:
        return needs_beside(self.driver_version)

    def release(self, free: Callable[[], None]) -> None:
        """Free what a model held. A finalizer calls this, even in the middle of a capture, which allows no freeing."""
        if (deferred := getattr(_capture, "deferred", None)) is not None:
            deferred.append(functools.partial(self.release, free))
        elif os.getpid() == self._process:
            with self:
                free()


def new_stream() -> Any:
    return checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def captured(stream: Any, enqueue: Callable[[], None]) -> Any:
    """Capture what `enqueue` puts into the stream as an executable graph."""
    deferred: list[Callable[[], None]] = []
    _capture.deferred = deferred
    try:
        checked(cu.cuStreamBeginCapture(stream, _THREAD_LOCAL))
        enqueue()
    finally:
        answer = cu.cuStreamEndCapture(stream)
        _capture.deferred = None
        for release in deferred:
            release()
    graph = checked(answer)
    try:
        return checked(cu.cuGraphInstantiate(graph, 0))
    finally:
        cu.cuGraphDestroy(graph)


def open_context(target: TargetInfo, device: str | None, place: int) -> CudaContext:
    """Open the context of the GPU that `device` names.

    Ranks on one host have different places, and take the GPUs in turn.
    """
    which = device_number(target, device)
    try:
        checked(cu.cuInit(0))
        devices = [checked(cu.cuDeviceGet(number)) for number in range(checked(cu.cuDeviceGetCount()))]
        found = [number for number, each in enumerate(devices) if which in ("", str(number), _path(each))]
        if not found:
            raise DimcError(f"{device or target.name} finds none")
        alike = [number for number in found if _name(devices[number]) == _name(devices[found[0]])]
        context = context_of(alike[place % len(alike)])
    except (DimcError, RuntimeError) as error:  # The bindings raise the latter if there is no driver.
        reason = str(error).partition("\n")[0]
        raise NoDeviceError(f"there is no usable cuda device: {reason}\n{NEEDS}") from None
    if context.driver_version < _LEAST_DRIVER:
        raise NoDeviceError(f"there is no usable cuda device: its driver is too old\n{context.needs}")
    if context.capability < int(target.arch.removeprefix("sm_")):
        advice = f"rebuild it with --arch=sm_{context.capability}"
        raise NoDeviceError(f"the artifact was built for {target.arch}, which {context.name} is too old for; {advice}")
    return context


def _name(device: Any) -> str:
    return bytes(checked(cu.cuDeviceGetName(256, device))).partition(b"\0")[0].decode(errors="replace")


def _path(device: Any) -> str:
    """Return the GPU's UUID as nvidia-smi lists it."""
    return f"GPU-{uuid.UUID(bytes=bytes(checked(cu.cuDeviceGetUuid(device)).bytes))}"


def context_of(number: int) -> CudaContext:
    return _context(number, os.getpid())


@functools.cache
def _context(number: int, process: int) -> CudaContext:
    checked(cu.cuInit(0))
    return CudaContext(number)
