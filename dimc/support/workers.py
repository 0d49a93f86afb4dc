"""What `Batcher` and `Scheduler` share: the thread that calls the model, and how a failed batch is split."""

import atexit
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

_Item = TypeVar("_Item")


class WorkerThread:
    """A thread that starts at once and runs `work`.

    A thread that is inside a call would abort the process at its exit. So while `work` runs, an exit first calls
    `close`, which has to make `work` return and wait for that.
    """

    def __init__(self, name: str, work: Callable[[], None], close: Callable[[], None]) -> None:
        hook = partial(close)  # Equal to no other hook, so this thread cannot unregister its successor's.

        def run() -> None:
            try:
                work()
            finally:
                atexit.unregister(hook)

        self._thread = threading.Thread(target=run, name=name, daemon=True)
        atexit.register(hook)
        try:
            self._thread.start()
        except RuntimeError:
            atexit.unregister(hook)
            raise

    def join(self) -> None:
        """Wait for `work` to return, unless the caller is the thread itself, as a future's callback is."""
        if threading.current_thread() is not self._thread:
            self._thread.join()


def halves(batch: Sequence[_Item]) -> tuple[Sequence[_Item], Sequence[_Item]]:
    """Split a batch that has failed. Retrying each half in turn finds the bad request, and answers the others."""
    middle = len(batch) // 2
    return batch[:middle], batch[middle:]
