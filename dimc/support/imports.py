"""Importing a user's own modules, which may change while the process lives."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from dimc.errors import is_library


def is_users(module: ModuleType | None) -> bool:
    """Whether the module belongs neither to dimc nor to a library, which may not survive a second import."""
    fields = getattr(module, "__dict__", {})
    place = fields.get("__file__") or next(iter(fields.get("__path__") or ()), None)
    return isinstance(place, str) and not is_library(place) and fields["__name__"].partition(".")[0] != "dimc"


@contextmanager
def importing_sources() -> Iterator[None]:
    """Find new files, and write no bytecode, which would hide an edit that keeps a file's size and second."""
    importlib.invalidate_caches()
    before = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
