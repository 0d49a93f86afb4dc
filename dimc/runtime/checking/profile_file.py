"""Reads the records of IREE's profiler that dimc needs.

In a long call, two of its threads write to the file without a lock. Their pieces interleave, and `iree-profile` refuses
the file. Each piece is whole, though, so records are found here by how they begin.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from dimc.errors import DimcError

# The layouts of IREE's profile format 1, without the fields that are not read.
_FORMAT = 1
_FILE_HEADER = struct.Struct("<4xH")
_CHUNK_HEADER = struct.Struct("<8xQ40xI4xI12xQ16x")
_FUNCTION = struct.Struct("<I12xI24xI16x")
_HOST_EVENT = struct.Struct("<12xI60xI24xqq32x")
_DISPATCH_START = re.compile(re.escape(struct.pack("<II", _HOST_EVENT.size, 2)))
_CONTENT_TYPE = b"application/vnd.iree.hal.profile."
_LONGEST_DISPATCH_NS = 10**13


@dataclass(frozen=True)
class Dispatch:
    kernel: str
    start_ns: int
    duration_ns: int


def function_names(contents: bytes) -> dict[int, str]:
    """Read the kernels' names by their ordinals, from a file that one thread wrote.

    IREE links a CPU build's kernels into one executable.
    """
    if _FILE_HEADER.unpack_from(contents) != (_FORMAT,):
        raise DimcError("this version of IREE writes profiles that dimc cannot read")
    names = {}
    for start, end, _ in _chunks(contents, b"executable-functions"):
        while start < end:
            length, ordinal, name_length = _FUNCTION.unpack_from(contents, start)
            name_start = start + _FUNCTION.size
            names[ordinal] = contents[name_start : name_start + name_length].decode()
            start += length
    return names


def dispatches(contents: bytes, names: dict[int, str]) -> list[Dispatch]:
    found = []
    for match in _DISPATCH_START.finditer(contents, 0, len(contents) - _HOST_EVENT.size + 8):
        status, function, start, end = _HOST_EVENT.unpack_from(contents, match.start())
        # Other records may hold the same two numbers by chance.
        if not status and function in names and 2**32 < start <= end < start + _LONGEST_DISPATCH_NS:
            found.append(Dispatch(names[function], start, end - start))
    return sorted(found, key=lambda each: each.start_ns)


def dropped_events(contents: bytes) -> int:
    """How many events the profiler had no space for."""
    return sum(dropped for *_, dropped in _chunks(contents, b"host-execution-events"))


def _chunks(contents: bytes, kind: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the start and end of each such chunk's payload, and how many records were dropped before it."""
    for match in re.finditer(re.escape(_CONTENT_TYPE + kind), contents):
        header = _CHUNK_HEADER.unpack_from(contents, match.start() - _CHUNK_HEADER.size)
        payload_length, header_length, name_length, dropped = header
        if header_length == _CHUNK_HEADER.size:
            start = match.end() + name_length
            yield start, start + payload_length, dropped
