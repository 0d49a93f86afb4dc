"""Writes an artifact's files."""

import glob
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

from dimc.driver.portable import PortableModule
from dimc.errors import DimcError
from dimc.format.archive import ArchiveEntry, archive_bytes, archive_size
from dimc.format.trailer import PAGE, Archive, Trailer
from dimc.runtime.artifact import StrPath, new_weights_path, weights_path
from dimc.support.files import replacing
from dimc.support.progress import counting_bytes
from dimc.targets.iree.compiler import Compiled


@contextmanager
def new_files(path: StrPath, external_weights: bool) -> Iterator[tuple[BinaryIO, BinaryIO | None]]:
    """The `.vmfb`, and perhaps the `.irpa`. Neither takes an older file's place until both are written."""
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
) -> None:
    """The archive of the `entries` follows the module, or goes into the `external` file."""
    module = compiled.vmfb if isinstance(compiled, Compiled) else compiled.bytecode
    launch_plan = compiled.launch_plan if isinstance(compiled, Compiled) else b""
    before = module + bytes(-len(module) % PAGE if entries and not external else 0)
    after = launch_plan + assets
    file.write(before)
    archive = None
    if entries or external:
        archive = Archive(*_write_archive(entries, external or file), None if external else len(before))
    trailer = Trailer(
        len(module),
        archive,
        version("iree-base-compiler"),
        compiled.lines if isinstance(compiled, Compiled) else {},
        portable=None if isinstance(compiled, Compiled) else compiled.info,
        plan_size=len(launch_plan),
        checksums=checksums,
    )
    file.write(after + trailer.ending(zlib.crc32(after, zlib.crc32(before))))


def _write_archive(entries: Sequence[ArchiveEntry], file: BinaryIO) -> tuple[int, int]:
    """Returns its size and its CRC-32."""
    size = archive_size(entries)
    crc32 = 0
    with counting_bytes("writing weights", size) as advance:
        for piece in archive_bytes(entries):
            advance(file.write(piece))
            crc32 = zlib.crc32(piece, crc32)
    return size, crc32
