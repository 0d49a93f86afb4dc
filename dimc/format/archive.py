"""Writes IREE's `.irpa` format of weights as a stream. IREE's own writer needs every buffer in memory at once.

An archive is a header, an entry for each buffer, their keys, and then the buffers themselves.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dimc.format.dtypes import Array

_ALIGNMENT = 64  # Each buffer is aligned so that the CPU can use it in place.
# The magic, the version, this header's size, no next one, no flags, the count of entries, and three spans: those of the
# entries, the keys and the buffers. A span is an offset and a size. Entries begin at multiples of 16.
_HEADER = struct.Struct("<4sHH4Q6Q")
_ENTRY_ALIGNMENT = 16
# Its size, its type, no flags, the spans of its key and of no metadata, its alignment, and the span of its buffer.
_ENTRY = struct.Struct("<QIQ4QQ2Q")
_HOLDS_DATA = 2


class ArchiveEntry(NamedTuple):
    """A buffer of `size` bytes. They are those of its pieces, each in row-major order."""

    key: str
    size: int
    pieces: Callable[[], Iterable[Array]]


class Places(NamedTuple):
    """Where in an archive the buffer of each key starts, and the archive's size."""

    starts: Mapping[str, int]
    total: int


def archive_places(entries: Sequence[ArchiveEntry]) -> Places:
    *starts, total = accumulate((_aligned(each.size) for each in entries), initial=len(_index(entries)))
    return Places({each.key: start for each, start in zip(entries, starts, strict=True)}, total)


def archive_bytes(entries: Sequence[ArchiveEntry]) -> Iterator[bytes]:
    """Yield the bytes of an archive with these entries, piece by piece."""
    yield _index(entries)
    for entry in entries:
        size = 0
        for contents in map(_bytes_of, entry.pieces()):
            size += len(contents)
            yield contents
        assert size == entry.size, entry.key
        yield bytes(-size % _ALIGNMENT)


def _bytes_of(piece: Array) -> bytes:
    """Return an array's bytes. It is viewed as integers, which NumPy moves several times as fast as bfloat16."""
    return np.ascontiguousarray(piece.view(f"u{piece.itemsize}")).tobytes()


def _aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    return size + -size % alignment


def _index(entries: Sequence[ArchiveEntry]) -> bytes:
    """Return the header, the entries and the keys, which precede the first buffer."""
    table = bytearray()
    keys = bytearray()
    stored = 0
    for entry in entries:
        key = entry.key.encode()
        table += bytes(-len(table) % _ENTRY_ALIGNMENT)
        table += _ENTRY.pack(_ENTRY.size, _HOLDS_DATA, 0, len(keys), len(key), 0, 0, _ALIGNMENT, stored, entry.size)
        keys += key
        stored += _aligned(entry.size)
    table_start = _aligned(_HEADER.size, _ENTRY_ALIGNMENT)
    keys_start = table_start + len(table)
    end = _aligned(keys_start + len(keys))
    spans = table_start, len(table), keys_start, len(keys), end, stored
    header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(entries), *spans)
    return (header.ljust(table_start, b"\0") + table + keys).ljust(end, b"\0")
