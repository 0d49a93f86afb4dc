"""Writes an artifact's files."""

import glob
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

from dimc.driver.portable import PortableModule
from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.trailer import PAGE, Archive, Trailer
from dimc.runtime.artifact import StrPath, new_weights_path, weights_path
from dimc.runtime.devices.hal import IREE_ERRORS
from dimc.support.files import replacing
from dimc.targets.iree.compiler import Compiled, write_archive

Buffers = Iterable[tuple[str, Array]]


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


@contextmanager
def needing_temporary_files() -> Iterator[None]:
    """A build passes a copy of its weights through the temporary folder, which may be too small for them."""
    try:
        yield
    except (OSError, *IREE_ERRORS) as error:
        if not isinstance(error, OSError) and "parameter archive" not in str(error):
            raise
        reason = error.strerror if isinstance(error, OSError) else "it has no room for the weights"
        raise DimcError(f"cannot write to the temporary folder: {reason}; TMPDIR chooses another") from None


def write_artifact(
    compiled: Compiled | PortableModule,
    buffers: Buffers | None,
    assets: bytes,
    file: BinaryIO,
    external: BinaryIO | None,
) -> None:
    """`buffers` are the weights that the module does not embed. They follow it, or go into the `external` file."""
    module = compiled.vmfb if isinstance(compiled, Compiled) else compiled.bytecode
    file.write(module)
    crc32 = zlib.crc32(module)
    archive = None
    if buffers is not None:
        padding = b"" if external else bytes(-len(module) % PAGE)
        file.write(padding)
        crc32 = zlib.crc32(padding, crc32)
        own_crc32 = 0
        size = 0
        for piece in _archived(buffers):
            size += (external or file).write(piece)
            own_crc32 = zlib.crc32(piece, own_crc32)
            crc32 = crc32 if external else zlib.crc32(piece, crc32)
        archive = Archive(size, own_crc32, None if external else len(module) + len(padding))
    launch_plan = compiled.launch_plan if isinstance(compiled, Compiled) else b""
    for part in (launch_plan, assets):
        file.write(part)
        crc32 = zlib.crc32(part, crc32)
    iree_version = version("iree-base-compiler")
    if isinstance(compiled, Compiled):
        trailer = Trailer(len(module), archive, iree_version, compiled.lines, plan_size=len(launch_plan))
    else:
        trailer = Trailer(len(module), archive, iree_version, {}, portable=compiled.info)
    file.write(trailer.ending(crc32))


def _archived(buffers: Buffers) -> Iterator[bytes]:
    with needing_temporary_files(), tempfile.TemporaryDirectory(prefix="dimc-") as folder:
        write_archive(path := Path(folder) / "weights.irpa", buffers)
        with path.open("rb") as file:
            while piece := file.read(2**22):
                yield piece
