"""Adds RETURNN's members to dimc's classes, so that those need not know of them."""

from collections.abc import Callable
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def extends(base: type) -> Callable[[_Class], _Class]:
    """Copy the members of the decorated subclass to `base`."""

    def extend(extension: _Class) -> _Class:
        for name, member in vars(extension).items():
            if name not in ("__module__", "__doc__", "__annotations__", "__hash__"):
                setattr(base, name, member)
        return extension

    return extend
