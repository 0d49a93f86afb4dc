"""Copies between arrays and a GPU's buffers, with one wait for as many as fit into the staging buffer."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import iree.runtime as rt

from dimc.format.dtypes import Array
from dimc.runtime.devices.hal import ALIGNMENT, BYTE

_LEAST_BYTES = 2**20
_MOST_BYTES = 2**26
_USAGE = rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED
_UNCACHED = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
# Without this the memory is write-combined, and each read of it goes past the CPU's caches.
_CACHED = _UNCACHED | int(rt.MemoryType.HOST_CACHED)


class BufferCopy(NamedTuple):
    """An array of bytes, and the buffer that has as many from `offset` on."""

    contents: Array
    buffer: Any
    offset: int = 0


class _Piece(NamedTuple):
    contents: Array
    buffer: Any
    buffer_offset: int
    staging_offset: int

    @property
    def end(self) -> int:
        return self.staging_offset + self.contents.size


def _batches(transfers: Sequence[BufferCopy]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for contents, buffer, first in transfers:
        for start in range(0, contents.size, _MOST_BYTES):
            part = contents[start : start + _MOST_BYTES]
            offset = batch[-1].end + -batch[-1].end % ALIGNMENT if batch else 0
            if offset + part.size > _MOST_BYTES:
                yield batch
                batch = []
                offset = 0
            batch.append(_Piece(part, buffer, first + start, offset))
    if batch:
        yield batch


def execute(device: Any, commands: Any) -> None:
    """Submit the commands, and wait for them.

    It waits even after an upload: IREE may reorder submissions that no semaphore connects.
    """
    commands.end()
    done = device.create_semaphore(0)
    device.queue_execute(commands, [], [(done, 1)])
    done.wait(1)


def cached_memory(device: Any) -> Any:
    """The type of the host's memory that the device copies to and from."""
    support = device.allocator.query_buffer_compatibility(_CACHED, _USAGE, _USAGE, _LEAST_BYTES)
    return _CACHED if support & int(rt.BufferCompatibility.ALLOCATABLE) else _UNCACHED


class Staging:
    """One buffer of pinned memory for a device. It grows to the largest batch, and threads take turns with it."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._buffer: Any = None
        self._lock = threading.Lock()
        self._memory_type = cached_memory(device)

    def upload(self, transfers: Sequence[BufferCopy]) -> None:
        for batch in _batches(transfers):
            with self._reserved(batch[-1].end) as staging:
                commands = rt.HalCommandBuffer(self._device)
                mapped = staging.map().asarray([batch[-1].end], BYTE)
                for piece in batch:
                    mapped[piece.staging_offset : piece.end] = piece.contents
                    commands.copy(staging, piece.buffer, piece.staging_offset, piece.buffer_offset, piece.contents.size)
                del mapped
                execute(self._device, commands)

    def download(self, transfers: Sequence[BufferCopy]) -> None:
        for batch in _batches(transfers):
            with self._reserved(batch[-1].end) as staging:
                commands = rt.HalCommandBuffer(self._device)
                for piece in batch:
                    commands.copy(piece.buffer, staging, piece.buffer_offset, piece.staging_offset, piece.contents.size)
                execute(self._device, commands)
                mapped = staging.map().asarray([batch[-1].end], BYTE)
                for piece in batch:
                    piece.contents[:] = mapped[piece.staging_offset : piece.end]
                del mapped

    @contextmanager
    def _reserved(self, size: int) -> Iterator[Any]:
        """Lend out the staging buffer, with at least `size` bytes.

        A buffer whose transfer fails or is interrupted is not kept, since the device may still use it.
        """
        with self._lock:
            buffer = self._buffer
            self._buffer = None
            if buffer is None or buffer.byte_length() < size:
                rounded = max(1 << (size - 1).bit_length(), _LEAST_BYTES)
                buffer = self._device.allocator.allocate_buffer(self._memory_type, _USAGE, rounded)
            yield buffer
            self._buffer = buffer
