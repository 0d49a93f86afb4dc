"""Placeholders for the parts of RETURNN that dimc lacks.

A config may import those for its datasets, logs and callbacks, which dimc never runs. So only a use is an error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from dimc.errors import DimcError

_are_calls_deferred = ContextVar("dimc_deferring_calls", default=False)


@contextmanager
def deferring_calls() -> Iterator[None]:
    """Defer the errors of calls that dimc cannot make.

    A call outside the frontend then gives a placeholder, which is an error only if the model needs it.
    """
    token = _are_calls_deferred.set(True)
    try:
        yield
    finally:
        _are_calls_deferred.reset(token)


class _Absent(type):
    """Stands in for a part of RETURNN that dimc lacks. Each is a class, so that a config can derive from it."""

    _path: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return absent(f"{cls._path}.{name}")

    def __call__(cls, *_: object, **__: object) -> type:
        if not _are_calls_deferred.get() or cls._path.startswith("returnn.frontend"):
            cls._refuse()
        return absent(cls._path)

    def _refuse(cls) -> NoReturn:
        raise DimcError(f"{cls._path} has no counterpart in dimc, which stands in for RETURNN's frontend alone")

    __bool__ = _refuse
    __float__ = _refuse
    __index__ = _refuse
    __iter__ = _refuse


def absent(path: str) -> type:
    return _Absent(path.rpartition(".")[2], (), {"_path": path})
