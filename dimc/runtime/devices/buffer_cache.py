"""Keeps a CUDA device's buffers for later calls.

IREE's caching allocator will not do: it reuses only the very same size, and on CUDA it frees each buffer twice.
"""

import ctypes
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import iree.runtime as rt

_SMALL_BYTES = 2**16
_VECTOR_BYTES = 16  # LLVM widens an aligned load of three floats to four.
_LARGEST_STEP = 2**25
_SLACK_BYTES = 2**24
_LEAST_CHARGE = 2**14  # So that the number of small buffers is bounded too.


class BufferRequest(NamedTuple):
    memory_type: int
    usage: int
    size: int


def size_class(size: int) -> int:
    """There are four for each doubling. The driver allocates small buffers cheaply, so those are barely rounded."""
    step = _VECTOR_BYTES if size <= _SMALL_BYTES else min(1 << (size.bit_length() - 3), _LARGEST_STEP)
    return size + -size % step


def reference_count(resource: Any) -> ctypes.c_int32:
    """The count in an IREE object's first field. Python has no other sign that IREE is done with it."""
    (address,) = re.findall(r"0x[0-9a-fA-F]+", repr(resource.ref))
    return ctypes.c_int32.from_address(int(address, 16))


class _CachedBuffer:
    def __init__(self, buffer: Any, request: BufferRequest) -> None:
        self.request = request
        self.charge = max(request.size, _LEAST_CHARGE)
        self.last_call = 0
        self._buffer = buffer
        self._count = reference_count(buffer)

    def is_idle(self) -> bool:
        return self._count.value == 1

    def lend(self, call: int) -> Any:
        """A reference of the borrower's own."""
        self.last_call = call
        return self._buffer.ref.deref(rt.HalBuffer)


class BufferCache:
    """It holds every buffer that it has lent, so only the cache itself ever frees one."""

    def __init__(self) -> None:
        self._entries: dict[BufferRequest, list[_CachedBuffer]] = {}
        self._call = 0
        self._peak = 0
        self._lock = threading.Lock()

    def take(self, request: BufferRequest, allocate: Callable[[BufferRequest], Any], settle: Callable[[], None]) -> Any:
        """`settle` waits until the device has let go of what it no longer needs."""
        request = request._replace(size=size_class(request.size))
        buffer = self._reuse(request)
        if buffer is None and request in self._entries:
            settle()
            buffer = self._reuse(request)
        if buffer is not None:
            return buffer
        self._evict(request.size)
        entry = _CachedBuffer(allocate(request), request)
        with self._lock:
            self._entries.setdefault(request, []).append(entry)
            return entry.lend(self._call)

    def end_call(self) -> None:
        self._call += 1

    def trim(self, *, may_wait: bool = True) -> None:
        """Free every idle buffer. A finalizer may not wait, since it can interrupt the holder of the lock."""
        if self._lock.acquire(may_wait):
            try:
                self._peak = 0
                for entry in self._all():
                    if entry.is_idle():
                        self._remove(entry)
            finally:
                self._lock.release()

    def _reuse(self, request: BufferRequest) -> Any:
        with self._lock:
            for entry in self._entries.get(request, ()):
                if entry.is_idle():
                    return entry.lend(self._call)
        return None

    def _evict(self, incoming: int) -> None:
        """Keep at most twice the peak use idle. This call's buffers stay, or else its repeat would allocate."""
        with self._lock:
            entries = self._all()
            idle = sorted((each for each in entries if each.is_idle()), key=lambda each: each.last_call)
            idle_bytes = sum(each.charge for each in idle)
            self._peak = max(self._peak, sum(each.charge for each in entries) - idle_bytes + incoming)
            for entry in idle:
                if idle_bytes <= 2 * self._peak + _SLACK_BYTES or entry.last_call == self._call:
                    break
                idle_bytes -= entry.charge
                self._remove(entry)

    def _all(self) -> list[_CachedBuffer]:
        return [entry for entries in self._entries.values() for entry in entries]

    def _remove(self, entry: _CachedBuffer) -> None:
        alike = self._entries[entry.request]
        alike.remove(entry)
        if not alike:
            del self._entries[entry.request]
