"""The memory of one loaded model. Every function here needs the GPU's context to be current."""

import ctypes
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dimc.errors import OutOfMemoryError
from dimc.format.buckets import bucket
from dimc.format.dtypes import Array

_UNIT = 2**12
_MOST_WASTE = 4  # A spare block serves nothing that is smaller by more than this factor.


class Allocator(NamedTuple):
    """The allocator of one kind of memory.

    `allocate` gives the address of the given number of bytes, or raises an `OutOfMemoryError`.
    """

    allocate: Callable[[int], int]
    free: Callable[[int], object]


class DeviceBlock(NamedTuple):
    """A block of device memory. A later block may have the same address, but never the same number."""

    address: int
    size: int
    number: int


NO_BLOCK = DeviceBlock(0, 0, -1)


def _rounded(size: int) -> int:
    return bucket(-(-size // _UNIT)) * _UNIT


class DeviceMemory:
    """The device memory of one model. `reclaim` asks the GPU's other models to give back what they can."""

    def __init__(self, allocator: Allocator, reclaim: Callable[[], None]) -> None:
        self._allocator = allocator
        self._reclaim = reclaim
        self._blocks: set[DeviceBlock] = set()
        self._numbers = itertools.count()
        # The blocks that results have given up. A finalizer appends to this, on any thread.
        self.spare: deque[DeviceBlock] = deque()

    def allocate(self, size: int) -> DeviceBlock:
        try:
            address = self._allocator.allocate(size)
        except OutOfMemoryError:
            self.trim(0)
            self._reclaim()
            address = self._allocator.allocate(size)
        block = DeviceBlock(address, size, next(self._numbers))
        self._blocks.add(block)
        return block

    def allocate_with_slack(self, size: int) -> DeviceBlock:
        """Allocate with some slack for the next larger size, if the device has that."""
        with suppress(OutOfMemoryError):
            return self.allocate(_rounded(size))
        return self.allocate(size)

    def reuse(self, size: int) -> DeviceBlock:
        fitting = [each for each in self.spare.copy() if size <= each.size <= _MOST_WASTE * _rounded(size)]
        if not fitting:
            return self.allocate_with_slack(size)
        block = min(fitting, key=lambda each: (each.size, each.number))
        self.spare.remove(block)
        return block

    def free(self, block: DeviceBlock) -> None:
        if block is not NO_BLOCK:
            self._blocks.remove(block)
            self._allocator.free(block.address)

    def trim(self, kept: int) -> None:
        """Free the oldest spare blocks, until they have no more than `kept` bytes."""
        excess = sum(each.size for each in self.spare.copy()) - kept
        while excess > 0:
            block = self.spare.popleft()
            excess -= block.size
            self.free(block)

    def free_all(self) -> None:
        for block in [*self._blocks]:
            self.free(block)


class PinnedBuffer:
    """Memory of the host's that a graph can copy from or to."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.address = 0
        self.bytes: Array = np.empty(0, np.uint8)

    def grow(self, size: int) -> None:
        """Replace the buffer with a larger one. Its contents are lost."""
        self.free()
        size = _rounded(size)
        self.address = self._allocator.allocate(size)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))

    def free(self) -> None:
        if self.address:
            self._allocator.free(self.address)
        self.address = 0
        self.bytes = np.empty(0, np.uint8)
