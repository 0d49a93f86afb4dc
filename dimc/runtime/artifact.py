"""Opens an artifact's files. IREE sees no byte that a checksum has not vouched for."""

import mmap
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import iree.runtime as rt
import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.manifest import REFLECTION_KEY, Manifest
from dimc.format.trailer import Trailer, damaged
from dimc.runtime.devices.hal import IREE_ERRORS, aligned_bytes, iree_message
from dimc.support.progress import counting_bytes

StrPath = str | os.PathLike[str]
_PIECE = 2**20
_MAPPED_PIECE = 2**24


def new_weights_path(artifact: StrPath) -> Path:
    """`model.irpa` for `model.vmfb`. Any other suffix stays, so that `model.xla` has weights of its own."""
    return Path(f"{os.fspath(artifact).removesuffix('.vmfb')}.irpa")


def weights_path(artifact: StrPath) -> Path:
    """Where the artifact's external weights are read from. Their name may also lack the artifact's suffix."""
    own = new_weights_path(artifact)
    short = Path(artifact).with_suffix(".irpa")
    return short if os.access(short, os.F_OK) and not os.access(own, os.F_OK) else own


@dataclass(frozen=True)
class Opened:
    module: Any
    contents: Array  # The module's bytes.
    manifest: Manifest
    trailer: Trailer
    crc32: int
    path: Path
    inner_archive: mmap.mmap | None
    launch_plan: bytes
    assets: bytes

    def weights(self, ranks: Sequence[Sequence[int]], path: StrPath | None) -> list[dict[str, Array]]:
        """For the rank at each of these coordinates, the bytes of the buffers that the module does not embed."""
        if (archive := self.archive(path)) is None:
            return [{} for _ in ranks]
        contents = np.frombuffer(archive, np.uint8)
        index = rt.ParameterIndex()
        index.load_from_file_handle(rt.FileHandle.wrap_memory(contents), "irpa")
        stored = {key: contents[entry.file_storage[1] :][: entry.length] for key, entry in index.items()}
        keys = [{name: info.key(at) for name, info in self.manifest.buffers().items()} for at in ranks]
        return [{name: stored[key] for name, key in own.items() if key in stored} for own in keys]

    def archive(self, path: StrPath | None) -> mmap.mmap | None:
        """Check and return the mapped archive, if there is one. `path` is that of an external one."""
        wanted = self.trailer.archive
        if path is not None and (not wanted or self.inner_archive):
            raise DimcError(f"{self.path} holds its own weights; compile with --external-weights to keep them apart")
        if not wanted:
            return None
        if self.inner_archive:
            with _blaming(self.path):
                if _mapped_crc32(self.inner_archive) != wanted.crc32:
                    raise damaged()
            return self.inner_archive
        path = weights_path(self.path) if path is None else Path(path)
        with _blaming(f"the weights {path} of {self.path}"), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            archive = _mapped(file, range(size)) if size == wanted.size else None
            if not archive or _mapped_crc32(archive) != wanted.crc32:
                how = "its checksum differs" if archive else f"it has {size} bytes, not {wanted.size}"
                raise DimcError(f"it is damaged, or is of another build: {how}; copy both files again, or rebuild")
            return archive


def _mapped(file: BinaryIO, span: range) -> mmap.mmap:
    return mmap.mmap(file.fileno(), len(span), access=mmap.ACCESS_READ, offset=span.start)


def _mapped_crc32(archive: mmap.mmap) -> int:
    """It lets go of each piece, since a rank needs only its shards, and a GPU none of the host's memory."""
    crc32 = 0
    with counting_bytes("loading weights", len(archive)) as advance, memoryview(archive) as contents:
        for start in range(0, len(archive), _MAPPED_PIECE):
            crc32 = zlib.crc32(contents[start : start + _MAPPED_PIECE], crc32)
            if hasattr(mmap, "MADV_DONTNEED"):  # Windows has none.
                archive.madvise(mmap.MADV_DONTNEED, start, _MAPPED_PIECE)
            advance(min(_MAPPED_PIECE, len(archive) - start))
    return crc32


def _crc32(file: BinaryIO, span: range, crc32: int) -> int:
    file.seek(span.start)
    for start in span[::_PIECE]:
        crc32 = zlib.crc32(file.read(min(_PIECE, span.stop - start)), crc32)
    return crc32


@contextmanager
def _blaming(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DimcError(f"cannot load {what}: {error.strerror or error}") from None
    except DimcError as error:
        raise DimcError(f"cannot load {what}: {error}") from None
    except IREE_ERRORS as error:
        raise DimcError(f"cannot load {what}: {iree_message(error)}") from None


def open_artifact(path: StrPath) -> Opened:
    """Read and check all but the weights, which are mapped, and checked when they are asked for. It needs no device."""
    if not isinstance(path, str | os.PathLike):
        raise DimcError(f"expected the path of a .vmfb file, not {type(path).__name__}; save an artifact to load it")
    with _blaming(path), Path(path).open("rb") as file:
        (trailer, crc32) = Trailer.read(file)
        size = file.seek(0, 2)
        file.seek(0)
        contents = aligned_bytes(trailer.module_size)
        so_far = 0
        for start in range(0, contents.size, _PIECE):  # Each piece is summed while it is still in the cache.
            piece = contents[start : start + _PIECE].data
            file.readinto(piece)
            so_far = zlib.crc32(piece, so_far)
        archive = trailer.archive_span
        so_far = _crc32(file, range(contents.size, archive.start), so_far)
        if _crc32(file, range(archive.stop if trailer.format >= 5 else archive.start, size - 4), so_far) != crc32:
            raise damaged()
        module, manifest = _read_module(trailer, contents)
        parameters = [replace(each, crc32=trailer.checksums.get(each.name, each.crc32)) for each in manifest.parameters]
        manifest = replace(manifest, parameters=parameters)
        inner = _mapped(file, archive) if archive else None
        return Opened(
            module, contents, manifest, trailer, crc32, Path(path), inner, *trailer.read_plan_and_assets(file)
        )


def _read_module(trailer: Trailer, contents: Array) -> tuple[Any, Manifest]:
    """A portable module stays bytes, since only running it needs jaxlib."""
    if trailer.portable:
        return contents.tobytes(), Manifest.from_json(trailer.portable.manifest)
    trailer.check_runtime()
    module = rt.VmModule.wrap_buffer(rt.VmInstance(), contents)
    functions = filter(None, map(module.lookup_function, module.function_names))
    text = next(each.reflection[REFLECTION_KEY] for each in functions if REFLECTION_KEY in each.reflection)
    return module, Manifest.from_json(text)
