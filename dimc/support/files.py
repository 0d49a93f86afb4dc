"""Writing files so that a failure leaves no part of one behind."""

import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dimc.errors import DimcError

_DRAFT = ".dimc-{}.tmp"
_SCRATCH = "dimc-scratch-"
_DESCRIPTORS = Path("/proc/self/fd")
_TOKEN_BYTES = 8
_ABANDONED_AFTER_SECONDS = 24 * 3600


def require_distinct(output: Path, inputs: Iterable[str | Path | None]) -> None:
    if any(path and os.path.realpath(path) == os.path.realpath(output) for path in inputs):
        raise DimcError(f"the output {output} would overwrite an input")


@contextmanager
def replacing(path: str | os.PathLike[str], *, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once the block has ended without an error.

    Until then an older file stays whole.

    Unless it `is_durable`, a power cut may damage it.
    """
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # A device or a pipe is written to, never replaced.
            with target.open("wb") as file:
                yield file
            return
        target = target.resolve()
        _remove_abandoned(target.parent.glob(_DRAFT.format("[0-9a-f]" * (2 * _TOKEN_BYTES))), Path.unlink)
        draft = target.with_name(_DRAFT.format(secrets.token_hex(_TOKEN_BYTES)))
        nameless = _open_nameless(target.parent)
        try:
            with nameless or draft.open("xb") as file:
                with suppress(OSError):  # There may be no older file, or no permissions on this file system.
                    shutil.copymode(target, _link_to(file) if nameless else draft)
                yield file
                file.flush()
                if is_durable:
                    os.fsync(file.fileno())
                if nameless:  # Only with a descriptor does Python ask the system to follow the link.
                    os.link(_link_to(file), draft, src_dir_fd=file.fileno())
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise DimcError(f"cannot write {path}: {error.strerror}") from None


def _open_nameless(folder: Path) -> BinaryIO | None:
    """Open a file that vanishes if the process is killed. Linux has those, on most local file systems."""
    if sys.platform == "linux" and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _link_to(file: BinaryIO) -> Path:
    return _DESCRIPTORS / str(file.fileno())


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a temporary folder, and remove those that killed processes have left."""
    _remove_abandoned(Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"), shutil.rmtree)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH) as name:
        yield Path(name)


def _remove_abandoned(paths: Iterable[Path], remove: Callable[[Path], object]) -> None:
    """Remove the temporary files that are old. A recent one may belong to a process that still runs."""
    for path in paths:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                remove(path)
