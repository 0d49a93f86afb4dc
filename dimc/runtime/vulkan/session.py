"""A loaded Vulkan artifact."""

import functools
from collections.abc import Callable, Mapping, Sequence

from dimc.errors import DeviceError, DimcError
from dimc.format.dtypes import Array
from dimc.format.launch_plan import LaunchPlan
from dimc.format.manifest import Signature
from dimc.runtime.artifact import Opened
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.devices.gpu import GpuDevice
from dimc.runtime.devices.hal import IREE_ERRORS, iree_message
from dimc.runtime.plans.results import ResultReader
from dimc.runtime.plans.session import PlannedSession
from dimc.runtime.sessions.gpu import require_bindable_inputs, require_bindable_parameters
from dimc.runtime.vulkan.queue import VulkanQueue
from dimc.support.collectives import Rank


class _VulkanContext:
    """Refuses a device that has been closed, and turns IREE's errors into dimc's."""

    def __init__(self, device: GpuDevice) -> None:
        self.device = device
        self.name = device.name
        self.reader = ResultReader(device.name)

    def __enter__(self) -> None:
        self.device.require_open()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object, /) -> None:
        if isinstance(error, IREE_ERRORS) and not isinstance(error, DimcError):
            raise DeviceError(iree_message(error)) from None


_context = functools.cache(_VulkanContext)


class VulkanSession(PlannedSession):
    """A launch plan on a Vulkan device. It refuses tensors that are larger than a shader can address."""

    context: _VulkanContext

    def __init__(self, opened: Opened, device: GpuDevice, weights: Mapping[str, Array], rank: Rank | None) -> None:
        require_bindable_parameters(device, opened.manifest.parameters)
        try:
            super().__init__(opened, _context(device), _context(device).reader, weights, rank)
        except DeviceError as error:
            raise DimcError(f"{device.name} cannot run the artifact: {error}\n{device.needs()}") from None

    def _open_queue(self, plan: LaunchPlan, reclaim: Callable[[], None]) -> VulkanQueue:
        queue = VulkanQueue(self.context.device, plan, reclaim)
        self.context.device.release_with(self, queue.held)
        return queue

    def run(self, signature: Signature, arguments: Sequence[Argument], *, packed: bool = False) -> Result:
        require_bindable_inputs(self.context.device, signature, arguments)
        return super().run(signature, arguments, packed=packed)
