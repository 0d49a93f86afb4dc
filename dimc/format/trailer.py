"""What dimc appends to a `.vmfb`, where IREE does not look. This is a stored format.

A file is the module, then perhaps an archive of weights, a launch plan and assets, then the trailer as JSON, its
length, a mark, and the CRC-32 of all bytes before that.
"""

import dataclasses
import json
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, Self

from iree.runtime.version import VERSION

from dimc.errors import DimcError
from dimc.format.portable import PortableInfo

FORMAT = 5
PAGE = 2**16  # An archive begins at a multiple of this, so that any system can map it.
_OLDEST_IREE = (3, 14)
_LONGEST = 2**26
_MARK = b"dimcseal"
_MLIR_BYTECODE = b"ML\xefR"
_END = struct.Struct("<I8sI")


@dataclass(frozen=True)
class Archive:
    """Weights in IREE's `.irpa` format: in this file from `start` on, or else in a file of their own."""

    size: int
    crc32: int
    start: int | None


@dataclass(frozen=True)
class Trailer:
    """The description at the end of an artifact: its format, the sizes of its parts, and their checksums."""

    module_size: int
    archive: Archive | None
    iree_version: str
    lines: Mapping[str, Sequence[str]]  # The source lines of each kernel, without their folders.
    format: int = FORMAT
    portable: PortableInfo | None = None  # Only if the module is StableHLO, and not IREE's.
    plan_size: int = 0  # A CUDA artifact has a launch plan from format 4 on.
    # The CRC-32s of the parameters, if there is a state to restore. Before format 5 the manifest had them.
    checksums: Mapping[str, int] = field(default_factory=dict)

    def ending(self, crc32: int) -> bytes:
        """The last bytes of a file whose earlier ones have this checksum."""
        text = json.dumps(dataclasses.asdict(self), separators=(",", ":")).encode()
        checked = text + _END.pack(len(text), _MARK, 0)[:-4]
        return checked + struct.pack("<I", zlib.crc32(checked, crc32))

    @classmethod
    def read(cls, file: BinaryIO) -> tuple[Self, int]:
        """The trailer, which is yet to be checked against the file, and the file's checksum."""
        size = file.seek(0, 2)
        file.seek(max(size - _END.size, 0))
        length, mark, crc32 = _END.unpack(file.read(_END.size).rjust(_END.size))
        if mark != _MARK or length > min(size - _END.size, _LONGEST):
            file.seek(0)
            start = file.read(12)
            # A module of format 1 lies in a zip file. A later one is a bare FlatBuffer, with IREE's identifier.
            if not (start.startswith((b"PK", _MLIR_BYTECODE)) or start[8:] == b"IREE"):
                raise DimcError("it is not a .vmfb file")
            raise DimcError("it is cut short or damaged, or dimc did not build it; copy it again, or rebuild it")
        file.seek(size - _END.size - length)
        try:
            fields = json.loads(file.read(length))
            if fields["format"] > FORMAT:
                raise DimcError(
                    f"it has format {fields['format']}, and this dimc reads formats up to {FORMAT}; "
                    "upgrade dimc, or rebuild it with this one"
                )
            fields["portable"] = fields.get("portable") and PortableInfo(**fields["portable"])
            trailer = cls(**fields | {"archive": fields["archive"] and Archive(**fields["archive"])})
            if trailer.module_size not in range(size):
                raise ValueError
        except (ValueError, KeyError, TypeError, RecursionError):
            raise damaged() from None
        return trailer, crc32

    def read_plan_and_assets(self, file: BinaryIO) -> tuple[bytes, bytes]:
        """Read the launch plan and the assets, which lie between the module or its weights and the trailer."""
        start = self.module_size
        if self.archive and self.archive.start is not None:
            start = self.archive.start + self.archive.size
        end = file.seek(-_END.size, 2) - _END.unpack(file.read(_END.size))[0]
        file.seek(start)
        return file.read(self.plan_size), file.read(max(end - start - self.plan_size, 0))

    def check_runtime(self) -> None:
        built = tuple(map(int, re.findall("\\d+", self.iree_version)[:2]))
        running = tuple(map(int, re.findall("\\d+", VERSION)[:2]))
        if not _OLDEST_IREE <= built <= running:
            raise DimcError(
                f"it was built by IREE {self.iree_version}, and this is IREE {VERSION}; "
                f"install iree-base-runtime=={self.iree_version}, or rebuild it here"
            )


def damaged() -> DimcError:
    return DimcError("it is damaged: its checksum is wrong; copy it again, or rebuild it")
