"""Lets a caller do work of its own between a call's launch on a GPU and the wait for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_pending: ContextVar[Callable[[], None] | None] = ContextVar("dimc_overlapped_work", default=None)


@contextmanager
def overlapping(work: Callable[[], None]) -> Iterator[None]:
    """Do `work` once: while a GPU is busy with a call in this block, or else at the block's end."""
    _pending.set(work)
    try:
        yield
    finally:
        do_overlapped_work()


def do_overlapped_work() -> None:
    if work := _pending.get():
        _pending.set(None)
        work()
