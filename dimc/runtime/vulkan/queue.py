"""Records a model's commands into command buffers, and submits them one after another.

Vulkan's buffers have no addresses. Each gets a range of made-up ones, so that all else can treat memory as on CUDA.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import iree.runtime as rt
import numpy as np

from dimc.errors import OutOfMemoryError
from dimc.format.dtypes import Array
from dimc.format.launch_plan import RECORDER, LaunchPlan
from dimc.runtime.devices.gpu import GpuDevice
from dimc.runtime.devices.hal import BYTE, IREE_ERRORS, is_out_of_memory
from dimc.runtime.devices.staging import BufferCopy, cached_memory
from dimc.runtime.plans.commands import Command, Copy, Download, Fill, Launch, Pointer, Upload, WriteWeights
from dimc.runtime.plans.memory import Allocator, DeviceMemory, PinnedBuffer
from dimc.runtime.plans.queue import CommandQueue

_SPAN = 2**40  # The range of addresses that each buffer gets.
_PINNED_USAGE = rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED | int(rt.BufferUsage.MAPPING_PERSISTENT)


@dataclass
class _DriverObjects:
    """What a queue holds of the driver.

    They must all be freed before their device. `pinned` has each buffer with its mapping, by the host's address.
    """

    module: Any
    context: Any
    timeline: Any
    buffers: dict[int, Any] = field(default_factory=dict)
    pinned: dict[int, tuple[Any, Array]] = field(default_factory=dict)
    graphs: dict[int, Any] = field(default_factory=dict)


class VulkanQueue(CommandQueue):
    """Runs a launch plan's commands on a Vulkan device, as command buffers."""

    def __init__(self, device: GpuDevice, plan: LaunchPlan, reclaim: Callable[[], None]) -> None:
        pinned = Allocator(self._pin, lambda address: self._objects.pinned.pop(address))
        on_device = Allocator(self._allocate, lambda address: self._objects.buffers.pop(address // _SPAN))
        super().__init__(DeviceMemory(on_device, reclaim), PinnedBuffer(pinned), PinnedBuffer(pinned))
        self._device = device
        instance = rt.VmInstance()
        module = rt.VmModule.copy_buffer(instance, plan.images[RECORDER])
        context = rt.VmContext(instance, [rt.create_hal_module(instance, device.handle), module])
        self.held = [_DriverObjects(module, context, device.handle.create_semaphore(0))]
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._submitted = 0
        self._awaited = 0

    @property
    def _objects(self) -> _DriverObjects:
        return self.held[0]

    def _new_buffer(self, make: Callable[[], Any]) -> Any:
        try:
            return make()
        except IREE_ERRORS as error:
            if not is_out_of_memory(error):
                raise
        self._device.trim()
        raise OutOfMemoryError(f"{self._device.name} is out of memory")

    def _allocate(self, size: int) -> int:
        number = next(self._numbers)
        self._objects.buffers[number] = self._new_buffer(lambda: self._device.allocate(size))
        return number * _SPAN

    def _pin(self, size: int) -> int:
        handle = self._device.handle
        buffer = self._new_buffer(lambda: handle.allocator.allocate_buffer(cached_memory(handle), _PINNED_USAGE, size))
        mapped = buffer.map().asarray([size], BYTE)
        self._objects.pinned[mapped.ctypes.data] = buffer, mapped
        return int(mapped.ctypes.data)

    def _at(self, place: Pointer | int) -> tuple[Any, int]:
        """A buffer, and an offset in it."""
        number, offset = divmod(place.address(self.arena.address) if isinstance(place, Pointer) else place, _SPAN)
        return self._objects.buffers[number], offset

    def _call(self, name: str, *arguments: Any) -> Any:
        """Call a function of the recorder module."""
        inputs = rt.VmVariantList(len(arguments))
        for each in arguments:
            (inputs.push_int if isinstance(each, int) else inputs.push_ref)(each)
        outputs = rt.VmVariantList(1)
        self._objects.context.invoke(self._objects.module.lookup_function(name), inputs, outputs)
        return outputs

    def _recorded(self, commands: Sequence[Command]) -> Any:
        recording = self._call("begin").get_as_object(0, rt.HalCommandBuffer)
        for command in commands:
            self._add(recording, command)
            self._call("barrier", recording)
        recording.end()
        return recording

    def _add(self, recording: Any, command: Command) -> None:
        """Record one command."""

        def copy(source: tuple[Any, int], target: tuple[Any, int], size: int) -> None:
            recording.copy(source[0], target[0], source[1], target[1], size)

        match command:
            case Launch(kernel, grid, _, buffers, constants, lengths):
                self._device.require_bindable("the working memory of this call", max(lengths, default=0))
                pairs = zip(buffers, lengths, strict=True)
                bindings = [each for buffer, length in pairs for each in (*self._at(buffer), length)]
                self._call(f"record.{kernel}", recording, *grid, *constants, *bindings)
            case Fill(target, size, pattern, bits):
                buffer, offset = self._at(target)
                recording.fill(buffer, pattern.to_bytes(bits // 8, "little"), offset, size)
            case Copy(source, target, size):
                copy(self._at(source), self._at(target), size)
            case Upload(target, size):
                copy((self._objects.pinned[self.inbox.address][0], 0), self._at(target), size)
            case Download(source, offset, size):
                copy(self._at(source), (self._objects.pinned[self.outbox.address][0], offset), size)

    def _record(self, commands: Sequence[Command]) -> int:
        number = next(self._numbers)
        self._objects.graphs[number] = self._recorded(commands)
        return number

    def _launch(self, graph: int) -> None:
        self._submit(self._objects.graphs[graph])

    def _destroy(self, graph: int) -> None:
        del self._objects.graphs[graph]

    def _submit(self, recording: Any) -> None:
        """Submit commands after all earlier ones. IREE may reorder submissions that no semaphore connects."""
        timeline = self._objects.timeline
        with self._lock:
            earlier = [(timeline, self._submitted)] if self._submitted > self._awaited else []
            self._device.handle.queue_execute(recording, earlier, [(timeline, self._submitted + 1)])
            self._submitted += 1

    def wait(self) -> None:
        if (last := self._submitted) > self._awaited:
            self._objects.timeline.wait(last)
            self._awaited = last

    def run_once(self, commands: Sequence[Command]) -> None:
        for are_weights, group in itertools.groupby(commands, lambda each: isinstance(each, WriteWeights)):
            if are_weights:
                writes = (each for each in group if isinstance(each, WriteWeights))
                self._device.staging.upload([BufferCopy(each.contents, *self._at(each.target)) for each in writes])
            else:
                self._submit(self._recorded([*group]))
                self.wait()

    def copy(self, source: int, target: int, size: int) -> None:
        if size:
            source_buffer, start = self._at(source)
            target_buffer, offset = self._at(target)
            recording = rt.HalCommandBuffer(self._device.handle)
            recording.copy(source_buffer, target_buffer, start, offset, size)
            recording.end()
            self._submit(recording)

    def write(self, array: Array, address: int) -> None:
        if array.size:
            self.wait()
            self._device.staging.upload([BufferCopy(array.reshape(-1).view(BYTE), *self._at(address))])

    def read(self, address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        if array.size:
            self.wait()
            self._device.staging.download([BufferCopy(array.reshape(-1).view(BYTE), *self._at(address))])
        return array
