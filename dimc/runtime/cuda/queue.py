"""A model's stream, and its CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from dimc.format.dtypes import Array, numpy_dtype
from dimc.format.launch_plan import LaunchPlan
from dimc.runtime.cuda.copies import copy_tensor
from dimc.runtime.cuda.driver import CudaContext, captured, checked, new_stream
from dimc.runtime.cuda.kernels import KernelLoader
from dimc.runtime.devices.dlpack import StridedTensor, row_major
from dimc.runtime.plans.commands import Command, Copy, Download, Fill, Handle, Launch, Upload, WriteWeights
from dimc.runtime.plans.memory import NO_BLOCK, Allocator, DeviceMemory, PinnedBuffer
from dimc.runtime.plans.queue import CommandQueue

_FILLS = {8: cu.cuMemsetD8Async, 16: cu.cuMemsetD16Async, 32: cu.cuMemsetD32Async}
_ON_DEVICE = Allocator(lambda size: int(checked(cu.cuMemAlloc(size))), cu.cuMemFree)
_PINNED = Allocator(lambda size: int(checked(cu.cuMemHostAlloc(size, 0))), cu.cuMemFreeHost)


class CudaQueue(CommandQueue):
    """Runs a launch plan's commands in a CUDA stream, as graphs."""

    largest_staged = 2**22  # The driver takes a larger array from where it lies, which saves the host a copy.

    def __init__(self, context: CudaContext, plan: LaunchPlan, reclaim: Callable[[], None]) -> None:
        super().__init__(DeviceMemory(_ON_DEVICE, reclaim), PinnedBuffer(_PINNED), PinnedBuffer(_PINNED))
        self.kernels = KernelLoader(context, plan)
        self._context = context
        self._stream = new_stream()
        self._recorder = new_stream()  # While this one captures, another thread may read a result through the first.
        self._event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._flag = NO_BLOCK

    def _record(self, commands: Sequence[Command]) -> Any:
        steps = [*map(self._prepared, commands)]

        def enqueue() -> None:
            for step in steps:
                step(self._recorder)

        return captured(self._recorder, enqueue)

    def _launch(self, graph: Any) -> None:
        checked(cu.cuGraphLaunch(graph, self._stream))

    def _destroy(self, graph: Any) -> None:
        cu.cuGraphExecDestroy(graph)

    def run_once(self, commands: Sequence[Command]) -> None:
        for command in commands:
            self._prepared(command)(self._stream)
        self.wait()

    def _prepared(self, command: Command) -> Callable[[Any], Any]:
        """Return a function that issues the command on a stream."""
        arena = self.arena.address
        match command:
            case Launch():
                return self.kernels.prepared(command, arena)
            case Fill(target, size, pattern, bits):
                call = _FILLS[bits], target.address(arena), pattern, size * 8 // bits
            case Copy(source, target, size):
                call = cu.cuMemcpyDtoDAsync, target.address(arena), source.address(arena), size
            case Upload(target, size):
                call = cu.cuMemcpyHtoDAsync, target.address(arena), self.inbox.address, size
            case Download(source, offset, size):
                call = cu.cuMemcpyDtoHAsync, self.outbox.address + offset, source.address(arena), size
            case WriteWeights(contents, target):
                call = cu.cuMemcpyHtoDAsync, target.address(arena), contents.ctypes.data, contents.size
        function, *arguments = call
        return lambda stream: checked(function(*arguments, stream))

    def wait(self) -> None:
        checked(cu.cuStreamSynchronize(self._stream))

    def copy(self, source: int, target: int, size: int) -> None:
        if size:
            checked(cu.cuMemcpyDtoDAsync(target, source, size, self._stream))

    def copy_tensor(self, source: StridedTensor, target: StridedTensor, flag: int = 0) -> None:
        copy_tensor(self._context, self._stream, source, target, flag)

    def follow(self, stream: int) -> None:
        """Make later work wait for what another stream has been given so far. The host does not."""
        checked(cu.cuEventRecord(self._event, stream))
        checked(cu.cuStreamWaitEvent(self._stream, self._event, 0))

    def cleared_flag(self) -> int:
        """The address of a word that is 0."""
        if self._flag is NO_BLOCK:
            self._flag = self.memory.allocate(4)
        checked(cu.cuMemsetD32Async(self._flag.address, 0, 1, self._stream))
        return self._flag.address

    def in_arena(self, handle: Handle) -> StridedTensor:
        address = handle.pointer.address(self.arena.address)
        return StridedTensor(address, handle.shape, row_major(handle.shape), handle.dtype)

    def upload(self, array: Array, handle: Handle) -> None:
        """Copy an array to the device. It is padded on the GPU, so the host copies nothing if it is contiguous."""
        array = np.asarray(array, numpy_dtype(handle.dtype), order="C")
        if array.shape[1:] == handle.shape[1:]:
            self._send(array, self.in_arena(handle).address)
            return
        block = self.memory.reuse(max(array.nbytes, 1))
        try:
            self._send(array, block.address)
            source = StridedTensor(block.address, array.shape, row_major(array.shape), handle.dtype)
            self.copy_tensor(source, self.in_arena(handle))
        finally:
            self.memory.spare.append(block)

    def _send(self, array: Array, address: int) -> None:
        """Copy from the host to the device.

        The driver reads ordinary memory before this returns, and pinned memory before the next wait does.
        """
        if array.size:
            checked(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self._stream))

    def write(self, array: Array, address: int) -> None:
        self._send(array, address)
        self.wait()

    def read(self, address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        if array.size:
            checked(cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self._stream))
            self.wait()
        return array

    def close(self) -> None:
        cu.cuStreamSynchronize(self._stream)
        self._drop_graphs()
        self.memory.free_all()
        self.inbox.free()
        self.outbox.free()
        self.kernels.unload()
        cu.cuEventDestroy(self._event)
        for stream in (self._stream, self._recorder):
            cu.cuStreamDestroy(stream)
