"""Stopping calls. After each step of a loop, an artifact reads a flag in host memory, which any thread may set."""

import contextvars
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Self, TypeVar

from dimc.errors import DimcError

T = TypeVar("T")
_POLL_SECONDS = 0.02

_scopes: contextvars.ContextVar[tuple["Cancellation", ...]] = contextvars.ContextVar("dimc_cancellations", default=())
_lock = threading.RLock()  # A signal handler may cancel while its thread holds this.


class CancelledError(DimcError):
    """A call was stopped. It has changed no parameter, and the model can be called again."""


class Cancellation:
    """Stops the calls that are made in its `with` block: when `cancel` is called, or `timeout` seconds after entering.

    A running call stops after the present step of its loop. One that reaches its end first returns its result.
    """

    def __init__(self, timeout: float | None = None) -> None:
        if timeout is not None and (not isinstance(timeout, int | float) or not 0 <= timeout < math.inf):
            raise DimcError(f"timeout is a number of seconds from 0 on, or None, not {timeout!r}")
        self._timeout = timeout
        self._timers: list[threading.Timer] = []
        self._reason: str | None = None
        self._flags: list[memoryview] = []

    @property
    def cancelled(self) -> bool:
        """Whether `cancel` has been called, or the time has run out."""
        return self._reason is not None

    def cancel(self) -> None:
        """Stop the running call and refuse later ones. Any thread may call this."""
        self._stop("the call was cancelled")

    def __enter__(self) -> Self:
        _scopes.set((*_scopes.get(), self))
        reason = f"the call did not end within its timeout of {self._timeout} s"
        if self._timeout == 0:
            self._stop(reason)
        elif self._timeout and not self._timers:
            self._timers.append(threading.Timer(min(self._timeout, threading.TIMEOUT_MAX), self._stop, [reason]))
            self._timers[0].daemon = True
            self._timers[0].start()
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])
        if self not in _scopes.get() and self._timers:
            self._timers.pop().cancel()

    def _stop(self, reason: str) -> None:
        with _lock:
            self._reason = self._reason or reason
            for flag in self._flags:
                flag[0] = 1


def raise_if_cancelled() -> None:
    for scope in _scopes.get():
        if scope._reason:
            raise CancelledError(scope._reason) from None


@contextmanager
def watching(flag: memoryview) -> Iterator[None]:
    """Let a cancellation set this stop flag, for the length of a call whose loops read it."""
    scopes = _scopes.get()
    try:
        with _lock:
            for scope in scopes:
                scope._flags.append(flag)
        raise_if_cancelled()
        yield
    except Exception:
        raise_if_cancelled()
        raise
    finally:
        with _lock:
            for scope in scopes:
                scope._flags = [each for each in scope._flags if each is not flag]
            flag[0] = 0


class Turns:
    """A lock for which a cancelled call stops waiting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        while not self._lock.acquire(timeout=_POLL_SECONDS if _scopes.get() else -1):
            raise_if_cancelled()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """Take the lock if it is free, without waiting, and yield whether that worked."""
        is_taken = self._lock.acquire(blocking=False)
        try:
            yield is_taken
        finally:
            if is_taken:
                self._lock.release()


def outcome_of(future: Future[T]) -> T:
    """Wait for a future's result, unless the caller is cancelled first."""
    while _scopes.get() and not wait([future], _POLL_SECONDS).done:
        raise_if_cancelled()
    return future.result()


def shielded(call: Callable[[], T]) -> T:
    """Make a call that nothing stops."""
    context = contextvars.copy_context()
    context.run(_scopes.set, ())
    return context.run(call)


def interruptible(call: Callable[[], T]) -> T:
    """Make a call that Ctrl-C stops. Python handles signals on the main thread, and never while that is inside IREE."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    cancellation = Cancellation()
    outcome: Future[T] = Future()
    run = contextvars.copy_context().run
    worker = threading.Thread(target=run, args=[_work, call, cancellation, outcome], name="dimc-call", daemon=True)
    try:
        worker.start()
        while not wait([outcome], _POLL_SECONDS).done:  # The signal may reach another thread, and wake no one.
            pass
    except BaseException:
        cancellation.cancel()
        if worker.ident:
            wait([outcome])
        raise
    try:
        return outcome.result()
    finally:
        del outcome  # An error's traceback leads here, and the cycle would keep the call's inputs.


def _work(call: Callable[[], T], cancellation: Cancellation, outcome: Future[T]) -> None:
    try:
        with cancellation:
            outcome.set_result(call())
    except BaseException as error:
        outcome.set_exception(error)
        del outcome
