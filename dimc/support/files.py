"""Writing files so that a failure leaves no part of one behind."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dimc.errors import DimcError


def require_distinct(output: Path, inputs: Iterable[str | Path | None]) -> None:
    if any(path and os.path.realpath(path) == os.path.realpath(output) for path in inputs):
        raise DimcError(f"the output {output} would overwrite an input")


@contextmanager
def replacing(path: str | os.PathLike[str], *, is_durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended well. Until then an older file stays whole.

    Unless it `is_durable`, a power cut may damage it.
    """
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # A device or a pipe is written to, never replaced.
            with target.open("wb") as file:
                yield file
            return
        target = target.resolve()
        draft = target.with_name(f".dimc-{secrets.token_hex(8)}.tmp")
        try:
            with draft.open("xb") as file:
                with suppress(OSError):  # There may be no older file, or no permissions on this file system.
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                if is_durable:
                    os.fsync(file.fileno())
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise DimcError(f"cannot write {path}: {error.strerror}") from None
