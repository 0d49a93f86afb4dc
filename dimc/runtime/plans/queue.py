"""A model's queue, with the arena and the pinned memory that all of its graphs share, and the graphs themselves.

A graph is a batch of commands that is recorded once: a CUDA graph, or a command buffer of Vulkan's. The pinned memory
is two staging buffers: the inbox for uploads, and the outbox for downloads.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dimc.format.dtypes import Array, numpy_dtype
from dimc.runtime.plans.commands import Command, Handle
from dimc.runtime.plans.memory import NO_BLOCK, DeviceMemory, PinnedBuffer
from dimc.support.overlap import do_overlapped_work

MOST_GRAPHS = 512


@dataclass(eq=False)
class Batch:
    """Commands that run as one graph, and how much of the arena, the inbox and the outbox they need."""

    commands: Sequence[Command]
    arena_size: int
    inbox_size: int
    outbox_size: int


def put_in_corner(target: Array, array: Array) -> None:
    target[... if array.shape == target.shape else tuple(map(slice, array.shape))] = array


class CommandQueue(ABC):
    """Runs batches of commands on a GPU. Every method needs the GPU's context to be current."""

    largest_staged: ClassVar[int] = 2**26  # A larger argument is not worth as much pinned memory.

    def __init__(self, memory: DeviceMemory, inbox: PinnedBuffer, outbox: PinnedBuffer) -> None:
        self.memory = memory
        self.arena = NO_BLOCK
        self.inbox = inbox
        self.outbox = outbox
        self._graphs: OrderedDict[Batch, Any] = OrderedDict()

    def reserve(self, batch: Batch, *, keeps_arena: bool) -> None:
        """Grow the arena, inbox and outbox to fit the batch. Graphs hold addresses, so any move drops them all."""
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
            self.arena = self.memory.allocate_with_slack(batch.arena_size)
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
            self._destroy(self._graphs.popitem(last=False)[1])

    def replay(self, batch: Batch) -> None:
        """Run a batch that `reserve` has made space for, and wait for it."""
        if batch in self._graphs:
            self._graphs.move_to_end(batch)
        elif batch.commands:
            self._drop_graphs(kept=MOST_GRAPHS - 1)
            self._graphs[batch] = self._record(batch.commands)
        else:
            return
        try:
            self._launch(self._graphs[batch])
            do_overlapped_work()
        finally:  # Even after Ctrl-C, since the next call writes to the inbox.
            self.wait()

    def upload(self, array: Array, handle: Handle) -> None:
        """Copy an array into a tensor in the arena, which may be larger, from index 0 of every axis on."""
        dtype = numpy_dtype(handle.dtype)
        if array.shape[1:] != handle.shape[1:]:
            padded = np.empty((len(array), *handle.shape[1:]), dtype)
            put_in_corner(padded, array)
            array = padded
        self.write(np.asarray(array, dtype, order="C"), handle.pointer.address(self.arena.address))

    @abstractmethod
    def _record(self, commands: Sequence[Command]) -> Any: ...

    @abstractmethod
    def _launch(self, graph: Any) -> None: ...

    @abstractmethod
    def _destroy(self, graph: Any) -> None: ...

    @abstractmethod
    def run_once(self, commands: Sequence[Command]) -> None:
        """Run the commands without a graph, and wait for them."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def copy(self, source: int, target: int, size: int) -> None: ...

    @abstractmethod
    def write(self, array: Array, address: int) -> None:
        """Copy an array to the device. The driver has read the array, which is contiguous, when this returns."""

    @abstractmethod
    def read(self, address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array: ...
