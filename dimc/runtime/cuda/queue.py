"""A model's stream, with the arena and the pinned memory that all of its graphs share, and the graphs themselves."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from dimc.format.dtypes import Array, numpy_dtype
from dimc.format.launch_plan import LaunchPlan
from dimc.runtime.cuda.commands import Command, Copy, Download, Fill, Launch, Upload, WriteWeights
from dimc.runtime.cuda.copies import copy_tensor
from dimc.runtime.cuda.driver import CudaContext, captured, checked, new_stream
from dimc.runtime.cuda.kernels import KernelLoader
from dimc.runtime.cuda.memory import NO_BLOCK, DeviceMemory, PinnedBuffer
from dimc.runtime.devices.dlpack import StridedTensor, row_major

MOST_GRAPHS = 512
_FILLS = {8: cu.cuMemsetD8Async, 16: cu.cuMemsetD16Async, 32: cu.cuMemsetD32Async}


@dataclass(eq=False)
class Batch:
    """Commands that run as one graph, and how much of the arena, the inbox and the outbox they need."""

    commands: Sequence[Command]
    arena_size: int
    inbox_size: int
    outbox_size: int


class CommandQueue:
    """Every method needs the GPU's context to be current."""

    def __init__(self, context: CudaContext, plan: LaunchPlan, make_room: Callable[[], None]) -> None:
        self._context = context
        self.memory = DeviceMemory(make_room)
        self.kernels = KernelLoader(context, plan)
        self.arena = NO_BLOCK
        self.inbox = PinnedBuffer()
        self.outbox = PinnedBuffer()
        self._stream = new_stream()
        self._recorder = new_stream()  # While this one captures, another thread may read a result through the first.
        self._graphs: OrderedDict[Batch, Any] = OrderedDict()
        self._event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._flag = NO_BLOCK

    def reserve(self, batch: Batch, *, keeps_arena: bool) -> None:
        """Make room for the batch. A graph has addresses, so all are captured anew after any of these has moved."""
        if batch in self._graphs:
            return
        for pinned, size in ((self.inbox, batch.inbox_size), (self.outbox, batch.outbox_size)):
            if size > pinned.bytes.size:
                self._drop_graphs()
                pinned.grow(size)
        if batch.arena_size > self.arena.size:
            if not keeps_arena:
                self.release_arena()
            old = self.arena
            self._drop_graphs()
            self.arena = self.memory.allocate_roomy(batch.arena_size)
            self.copy(old.address, self.arena.address, old.size)
            self.wait()
            self.memory.free(old)

    def release_arena(self) -> None:
        self.wait()
        self._drop_graphs()
        self.memory.free(self.arena)
        self.arena = NO_BLOCK

    def _drop_graphs(self, kept: int = 0) -> None:
        while len(self._graphs) > kept:
            cu.cuGraphExecDestroy(self._graphs.popitem(last=False)[1])

    def replay(self, batch: Batch) -> None:
        """Run a batch for which there is room, and wait for it."""
        if batch in self._graphs:
            self._graphs.move_to_end(batch)
        elif batch.commands:
            self._drop_graphs(kept=MOST_GRAPHS - 1)
            steps = [*map(self._prepared, batch.commands)]

            def enqueue() -> None:
                for step in steps:
                    step(self._recorder)

            self._graphs[batch] = captured(self._recorder, enqueue)
        else:
            return
        try:
            checked(cu.cuGraphLaunch(self._graphs[batch], self._stream))
        finally:  # Even after Ctrl-C, since the next call writes to the inbox.
            self.wait()

    def run_once(self, commands: Sequence[Command]) -> None:
        for command in commands:
            self._prepared(command)(self._stream)
        self.wait()

    def _prepared(self, command: Command) -> Callable[[Any], Any]:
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
        """Later work waits for what another stream has been given so far. The host does not."""
        checked(cu.cuEventRecord(self._event, stream))
        checked(cu.cuStreamWaitEvent(self._stream, self._event, 0))

    def cleared_flag(self) -> int:
        """The address of a word that is 0."""
        if self._flag is NO_BLOCK:
            self._flag = self.memory.allocate(4)
        checked(cu.cuMemsetD32Async(self._flag.address, 0, 1, self._stream))
        return self._flag.address

    def upload(self, array: Array, target: StridedTensor) -> None:
        """Into a corner of the target. The host copies nothing if the array is contiguous."""
        array = np.asarray(array, numpy_dtype(target.dtype), order="C")
        if array.shape[1:] == target.shape[1:]:
            self.write(array, target.address)
            return
        block = self.memory.reuse(max(array.nbytes, 1))
        try:
            self.write(array, block.address)
            self.copy_tensor(StridedTensor(block.address, array.shape, row_major(array.shape), target.dtype), target)
        finally:
            self.memory.spare.append(block)

    def write(self, array: Array, address: int) -> None:
        """The driver has read the array, which is contiguous, when this returns."""
        if array.size:
            checked(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self._stream))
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
