"""Keeps what IREE has compiled, so that an unchanged module is not compiled again.

An entry is one zip file, named by its key. It appears at once or not at all, and its checksums show any damage. A cache
that cannot be read or written only costs time.
"""

import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import platformdirs

from dimc.errors import DimcError
from dimc.support.files import replacing

_MOST_BYTES = 4 * 2**30


def _folder() -> Path:
    return Path(os.environ.get("DIMC_CACHE_DIR") or platformdirs.user_cache_path("dimc"))


def lookup(key: str) -> dict[str, bytes] | None:
    path = _folder() / f"{key}.dimc-cache"
    try:
        with zipfile.ZipFile(path) as entry:
            files = {name: entry.read(name) for name in entry.namelist()}
            if entry.comment != _file_count(files):
                return None
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile):
        return None
    with suppress(OSError):
        os.utime(path)
    return files


def store(key: str, files: Mapping[str, bytes]) -> None:
    if sum(map(len, files.values())) > _MOST_BYTES // 2:
        return
    with suppress(OSError, DimcError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(_folder() / f"{key}.dimc-cache", is_durable=False) as file, zipfile.ZipFile(file, "w") as entry:
            entry.comment = _file_count(files)
            for name, contents in files.items():
                entry.writestr(name, contents)
        _evict()


def link(alias: str, key: str, further: Mapping[str, bytes]) -> None:
    """Let `follow(alias)` find the files of `key`, and the further ones."""
    store(alias, {**further, "key": key.encode()})


def follow(alias: str) -> dict[str, bytes] | None:
    if not (entry := lookup(alias)) or not (files := lookup(entry.pop("key").decode())):
        return None
    return files | entry


def _file_count(files: Mapping[str, bytes]) -> bytes:
    """Return the comment of an entry, which says how many files it has.

    The checksums do not cover the zip file's directory, from which damage could drop a file.
    """
    return b"%d files" % len(files)


def _evict() -> None:
    """Remove the least recently used entries."""
    entries = {path: path.stat() for path in _folder().glob("*.dimc-cache")}
    total = 0
    for path in sorted(entries, key=lambda each: -entries[each].st_mtime_ns):
        total += entries[path].st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
