"""What the host's code asks of the device, and the values that it holds. All are tuples, and so compare by value."""

import math
from enum import IntEnum
from typing import NamedTuple

from dimc.format.dtypes import Array, stored_itemsize

ALIGNMENT = 256


def aligned(size: int) -> int:
    """Round a size up to the alignment, and never to 0.

    It also leaves space for a load that LLVM has widened beyond a tensor's end.
    """
    return max(size + -size % ALIGNMENT, ALIGNMENT)


class Space(IntEnum):
    FIXED = 0
    """Weights, state and the pools of caches. An allocation's start is its address."""
    ARENA = 1
    """A call's own memory. An allocation's start is an offset, so it stays valid if the arena moves."""
    STAGING = 2
    """What the host reads. It takes no memory, since a copy to it becomes a download."""


class Allocation(NamedTuple):
    space: Space
    start: int
    size: int


class Pointer(NamedTuple):
    allocation: Allocation
    offset: int = 0

    @property
    def position(self) -> int:
        """The position within its space."""
        return self.allocation.start + self.offset

    def address(self, arena: int) -> int:
        return self.position + arena if self.allocation.space is Space.ARENA else self.position

    def advanced(self, offset: int) -> "Pointer":
        return Pointer(self.allocation, self.offset + offset)


class Handle(NamedTuple):
    """A tensor in row-major order."""

    pointer: Pointer
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * stored_itemsize(self.dtype)


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    workload: tuple[int, ...]
    buffers: tuple[Pointer, ...]
    constants: tuple[int, ...]
    lengths: tuple[int, ...] = ()  # For Vulkan, the bytes of each buffer that are bound.


class Fill(NamedTuple):
    target: Pointer
    size: int
    pattern: int
    bits: int


class Copy(NamedTuple):
    source: Pointer
    target: Pointer
    size: int


class Upload(NamedTuple):
    """A copy from the start of the inbox, which is pinned memory."""

    target: Pointer
    size: int


class Download(NamedTuple):
    """A copy to an offset in the outbox, which is pinned memory."""

    source: Pointer
    offset: int
    size: int


class WriteWeights(NamedTuple):
    """A copy from the host's ordinary memory, so no graph has it."""

    contents: Array
    target: Pointer


Command = Launch | Fill | Copy | Upload | Download | WriteWeights
