"""Lets a command that is terminated remove its unfinished and temporary files."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exit that unwinds this block.

    Not for a block that calls a model: Python handles a signal only once the call has returned.
    """
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
