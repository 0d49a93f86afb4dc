"""Writes an artifact's files."""

import glob
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

from dimc.driver.portable import PortableModule
from dimc.errors import DimcError
from dimc.format.archive import ArchiveEntry, archive_bytes, archive_places
from dimc.format.trailer import PAGE, Archive, Trailer
from dimc.runtime.artifact import StrPath, new_weights_path, weights_path
from dimc.support.files import replacing
from dimc.support.progress import counting_bytes
from dimc.targets.iree.compiler import Compiled


@contextmanager
def new_files(path: StrPath, external_weights: bool) -> Iterator[tuple[BinaryIO, BinaryIO | None]]:
    """Open the new `.vmfb`, and perhaps the `.irpa`. Neither takes an older file's place until both are written."""
    if external_weights:
        _require_own_weights(Path(path))
    with ExitStack() as files:
        artifact = files.enter_context(replacing(path))
        yield artifact, files.enter_context(replacing(new_weights_path(path))) if external_weights else None
        artifact.flush()


def _require_own_weights(path: Path) -> None:
    if path.suffix == ".irpa":
        raise DimcError(f"{path} is named as weights are; call the artifact something.vmfb")
    weights = new_weights_path(path)
    for other in weights.parent.glob(f"{glob.escape(weights.stem)}*"):
        if other.resolve() != path.resolve() and weights_path(other) == weights and _needs(other, weights):
            raise DimcError(f"{weights} holds the weights of {other}; give this artifact another name, or remove that")


def _needs(artifact: Path, weights: Path) -> bool:
    """Whether the file is an artifact whose external weights are as large as these."""
    with suppress(OSError, DimcError):
        if artifact.is_file():
            with artifact.open("rb") as file:
                archive = Trailer.read(file)[0].archive
            return archive is not None and archive.start is None and archive.size == weights.stat().st_size
    return False


def write_artifact(
    compiled: Compiled | PortableModule,
    entries: Sequence[ArchiveEntry],
    checksums: Mapping[str, int],
    assets: bytes,
    file: BinaryIO,
    external: BinaryIO | None,
    *,
    embeds: bool,
) -> None:
    """Write the artifact's file.

    The archive of the `entries` ends a module that `embeds` it, or follows it, or goes into the `external` file.
    """
    out = _Output(file)
    out.write(compiled.vmfb if isinstance(compiled, Compiled) else compiled.bytecode)
    if embeds and entries:
        _write_archive(entries, out)
    module_size = out.size
    archive = None
    if not embeds:
        out.write(b"" if external else bytes(-module_size % PAGE))
        start = None if external else out.size
        own = _Output(external or out)
        _write_archive(entries, own)
        archive = Archive(own.size, own.crc32, start)
    launch_plan = compiled.launch_plan if isinstance(compiled, Compiled) else b""
    out.write(launch_plan + assets)
    trailer = Trailer(
        module_size,
        archive,
        version("iree-base-compiler"),
        compiled.lines if isinstance(compiled, Compiled) else {},
        portable=None if isinstance(compiled, Compiled) else compiled.info,
        plan_size=len(launch_plan),
        checksums=checksums,
    )
    file.write(trailer.ending(out.crc32))


@dataclass
class _Output:
    """Keeps the size and the CRC-32 of what is written through it."""

    file: "BinaryIO | _Output"
    size: int = 0
    crc32: int = 0

    def write(self, contents: bytes) -> None:
        self.file.write(contents)
        self.size += len(contents)
        self.crc32 = zlib.crc32(contents, self.crc32)


def _write_archive(entries: Sequence[ArchiveEntry], out: _Output) -> None:
    with counting_bytes("writing weights", archive_places(entries).total) as advance:
        for piece in archive_bytes(entries):
            out.write(piece)
            advance(len(piece))
