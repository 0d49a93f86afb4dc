"""Starts the kind of session that suits an artifact, alone or as one rank of a mesh."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.manifest import Signature
from dimc.runtime.artifact import Opened
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.state import Stateful
from dimc.runtime.devices.callbacks import Callbacks
from dimc.runtime.devices.discovery import open_device, require_thread_count
from dimc.runtime.devices.gpu import GpuDevice
from dimc.runtime.distributed.imports import Imports
from dimc.runtime.sessions.gpu import GpuSession
from dimc.runtime.sessions.session import CpuSession
from dimc.runtime.vulkan.session import VulkanSession
from dimc.support.collectives import Rank


class RankSession(Stateful, Protocol):
    """An artifact on one device."""

    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result: ...

    def can_stop(self, signature: Signature) -> bool: ...

    def require_own_process(self) -> None: ...


def open_session(
    opened: Opened,
    weights: Mapping[str, Array],
    device: str | None,
    threads: int | None,
    rank: Rank | None = None,
    place: int = 0,
) -> tuple[RankSession, Callbacks]:
    """The session, and the Python functions that it calls. Ranks on one host have different places."""
    if opened.launch_plan and opened.manifest.target.name == "cuda":
        try:  # Only here, so that no other artifact needs NVIDIA's bindings.
            from dimc.runtime.cuda.session import CudaSession
        except ModuleNotFoundError as error:
            raise DimcError(f"a CUDA artifact needs NVIDIA's bindings: pip install cuda-bindings ({error})") from None
        require_thread_count(threads)
        return CudaSession(opened, device, weights, rank, place), Callbacks()
    found = open_device(opened.manifest.target, device, threads, place)
    if opened.launch_plan and isinstance(found, GpuDevice):
        return VulkanSession(opened, found, weights, rank), Callbacks()
    imports = Imports(rank, found) if rank else None
    module = imports.module() if imports else None
    if isinstance(found, GpuDevice):
        return GpuSession(opened, found, weights, module), imports or Callbacks()
    return CpuSession(opened, found, weights, module), imports or Callbacks()
