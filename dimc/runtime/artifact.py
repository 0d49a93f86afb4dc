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


def new_weights_path(artifact: StrPath) -> Path:
    """Return where to write an artifact's external weights, such as `model.irpa` for `model.vmfb`.

    Any other suffix stays, so that `model.xla` has weights of its own.
    """
    return Path(f"{os.fspath(artifact).removesuffix('.vmfb')}.irpa")


def weights_path(artifact: StrPath) -> Path:
    """Where the artifact's external weights are read from. Their name may also lack the artifact's suffix."""
    own = new_weights_path(artifact)
    short = Path(artifact).with_suffix(".irpa")
    return short if os.access(short, os.F_OK) and not os.access(own, os.F_OK) else own


@dataclass(frozen=True)
class Opened:
    """An artifact whose file has been opened and checked."""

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
        """Return the bytes of the buffers that the module does not embed, for the rank at each of these coordinates."""
        if path is not None and (not self.trailer.archive or self.inner_archive):
            raise DimcError(f"{self.path} holds its own weights; compile with --external-weights to keep them apart")
        if not self.trailer.archive:
            return [{} for _ in ranks]
        archive = self.inner_archive or self._map_archive(weights_path(self.path) if path is None else Path(path))
        contents = np.frombuffer(archive, np.uint8)
        index = rt.ParameterIndex()
        index.load_from_file_handle(rt.FileHandle.wrap_memory(contents), "irpa")
        stored = {key: contents[entry.file_storage[1] :][: entry.length] for key, entry in index.items()}
        keys = [{name: info.key(at) for name, info in self.manifest.buffers().items()} for at in ranks]
        used = {key: stored[key] for own in keys for key in own.values() if key in stored}
        if self.inner_archive:  # Copied, so that the artifact may be overwritten while it is served.
            used = {key: _copied(each, archive) for key, each in used.items()}
        return [{name: used[key] for name, key in own.items() if key in used} for own in keys]

    def _map_archive(self, path: Path) -> mmap.mmap:
        assert self.trailer.archive
        with _blaming(f"the weights {path} of {self.path}"), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            wanted = self.trailer.archive
            if size != wanted.size or _crc32(file, size) != wanted.crc32:
                how = "its checksum differs" if size == wanted.size else f"it has {size} bytes, not {wanted.size}"
                raise DimcError(f"it is damaged, or is of another build: {how}; copy both files again, or rebuild")
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)


def _copied(contents: Array, archive: mmap.mmap) -> Array:
    copy = aligned_bytes(contents.size)
    copy[:] = contents
    if hasattr(mmap, "MADV_DONTNEED"):  # Windows has none.
        archive.madvise(mmap.MADV_DONTNEED)
    return copy


def _crc32(file: BinaryIO, count: int, crc32: int = 0) -> int:
    with counting_bytes("checking weights", count) as advance:
        for start in range(0, count, _PIECE):
            crc32 = zlib.crc32(piece := file.read(min(_PIECE, count - start)), crc32)
            advance(len(piece))
    return crc32


@contextmanager
def _blaming(what: object) -> Iterator[None]:
    """Turn a failure within the block into an error that says that `what` cannot be loaded."""
    try:
        yield
    except OSError as error:
        raise DimcError(f"cannot load {what}: {error.strerror or error}") from None
    except DimcError as error:
        raise DimcError(f"cannot load {what}: {error}") from None
    except IREE_ERRORS as error:
        raise DimcError(f"cannot load {what}: {iree_message(error)}") from None


def open_artifact(path: StrPath) -> Opened:
    """Open an artifact and check it.

    This needs no device. The module is read, not mapped: overwriting a mapped file would crash its servers.
    """
    if not isinstance(path, str | os.PathLike):
        raise DimcError(f"expected the path of a .vmfb file, not {type(path).__name__}; save an artifact to load it")
    with _blaming(path), Path(path).open("rb") as file:
        (trailer, crc32) = Trailer.read(file)
        size = file.seek(0, 2)
        file.seek(0)
        contents = aligned_bytes(trailer.module_size)
        so_far = 0
        with counting_bytes("loading weights", contents.size) as advance:
            for start in range(0, contents.size, _PIECE):
                piece = contents[start : start + _PIECE].data
                advance(file.readinto(piece))
                so_far = zlib.crc32(piece, so_far)
        if _crc32(file, size - 4 - contents.size, so_far) != crc32:
            raise damaged()
        module, manifest = _read_module(trailer, contents)
        parameters = [replace(each, crc32=trailer.checksums.get(each.name, each.crc32)) for each in manifest.parameters]
        manifest = replace(manifest, parameters=parameters)
        inner = None
        if trailer.archive and trailer.archive.start is not None:
            inner = mmap.mmap(
                file.fileno(), trailer.archive.size, access=mmap.ACCESS_READ, offset=trailer.archive.start
            )
        return Opened(
            module, contents, manifest, trailer, crc32, Path(path), inner, *trailer.read_plan_and_assets(file)
        )


def _read_module(trailer: Trailer, contents: Array) -> tuple[Any, Manifest]:
    """Read an artifact's module. A portable module stays bytes, since only running it needs jaxlib."""
    if trailer.portable:
        return contents.tobytes(), Manifest.from_json(trailer.portable.manifest)
    trailer.check_runtime()
    module = rt.VmModule.wrap_buffer(rt.VmInstance(), contents)
    functions = filter(None, map(module.lookup_function, module.function_names))
    text = next(each.reflection[REFLECTION_KEY] for each in functions if REFLECTION_KEY in each.reflection)
    return module, Manifest.from_json(text)
