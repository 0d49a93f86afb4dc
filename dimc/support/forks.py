"""Detects the use of an object in a forked process, which inherits neither its threads nor its devices."""

import os

from dimc.errors import DimcError


class OwningProcess:
    """The process that made this object."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_current(self) -> bool:
        return os.getpid() == self._pid

    def require(self, what: str = "a loaded model", remedy: str = "call dimc.load") -> None:
        if not self.is_current:
            raise DimcError(f"{what} does not survive a fork; {remedy} in the child process")
