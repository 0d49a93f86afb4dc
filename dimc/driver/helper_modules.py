"""Lets a model file import the modules beside it, as they are now, however often one process compiles it."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dimc.support.imports import importing_sources, is_users

# The modules that only a model file's folder makes importable.
_private: set[str] = set()
# For each folder, the user's modules that its model files may have used, each with the checksum of its source.
_checksums: dict[str, dict[str, int | None]] = {}


@contextmanager
def importing_from(folder: str) -> Iterator[None]:
    """Put the folder on the path. A module that the process can import itself is read again only after a change."""
    _forget_stale(folder)
    imported = set(sys.modules)
    is_shared = any(Path(each).resolve() == Path(folder) for each in sys.path)
    sys.path.insert(0, folder)
    try:
        with importing_sources():
            yield
    finally:
        sys.path.remove(folder)
        new = sys.modules.keys() - imported
        beside = {name for name in [*sys.modules] if _lies_in(name, folder)}
        if not is_shared:
            _private.update(new & beside)
        watched = [name for name in (new | beside) - _private if _is_helper(name)]
        _checksums[folder] = {name: _checksum(name) for name in watched} | _checksums.get(folder, {})


def _forget_stale(folder: str) -> None:
    """Forget the modules that another model file has imported.

    Two model files may each have a `config.py` beside them, and Python would give the second the first one's.
    """
    while _private:
        sys.modules.pop(_private.pop(), None)
    checksums = _checksums.get(folder, {})
    changed = [name for name, checksum in checksums.items() if name in sys.modules and _checksum(name) != checksum]
    for name in changed:
        with suppress(OSError, AttributeError, TypeError):  # Bytecode misses a second change within one second.
            Path(sys.modules[name].__cached__).unlink()
    if changed:  # The others may hold values of the changed ones.
        for name in _checksums.pop(folder):
            sys.modules.pop(name, None)


def _is_helper(name: str) -> bool:
    module = sys.modules.get(name)
    return name != "__main__" and is_users(module) and getattr(module, "__spec__", None) is not None


def _checksum(name: str) -> int | None:
    with suppress(OSError):
        return zlib.crc32(Path(getattr(sys.modules[name], "__file__", None) or "").read_bytes())
    return None


def _lies_in(name: str, folder: str) -> bool:
    """Whether the module, or its package, stands in the folder itself. An environment below it does not count."""
    spec = getattr(sys.modules.get(name.partition(".")[0]), "__dict__", {}).get("__spec__")
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(str(Path(place).parent) == folder for place in places or ())
