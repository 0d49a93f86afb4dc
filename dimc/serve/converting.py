"""Reads and writes JSON where it keeps no other request waiting.

Parsing JSON holds the GIL, so a large body needs a process. The pools of anyio and of the standard library hold it
too, while they copy whole messages. Here `pickle` uses the pipes itself, so large bytes and arrays need no copy.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar, cast

import anyio.to_thread

T = TypeVar("T")
_Answer = tuple[Any, Exception | None]  # A result, or what was raised instead.
_THREAD_BYTES = 2**16
_PROCESS_BYTES = 2**20


class _Worker:
    """A process that calls functions until its input ends."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the server, which lets running requests finish.
        )

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Answer:
        try:
            _send((function, arguments), cast(IO[bytes], self.process.stdin))
            result, error = pickle.load(cast(IO[bytes], self.process.stdout))
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            self.process.kill()
            self.process.communicate()
            raise MemoryError from None  # Either nobody waits any more, or the kernel has ended the process.
        return result, error


_idle: list[_Worker] = []
_running = anyio.CapacityLimiter(os.cpu_count() or 2)


async def converting(json_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that reads or writes about `json_bytes` of JSON."""
    if json_bytes > _PROCESS_BYTES:
        async with _running:
            return await _in_process(function, arguments)
    if json_bytes > _THREAD_BYTES:
        return await anyio.to_thread.run_sync(function, *arguments)
    return function(*arguments)


async def _in_process(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    _idle[:] = [worker for worker in _idle if worker.process.poll() is None]
    worker = _idle.pop() if _idle else _Worker()
    try:
        result, error = await anyio.to_thread.run_sync(worker.call, function, arguments, abandon_on_cancel=True)
    except BaseException:
        worker.process.kill()
        raise
    _idle.append(worker)
    if error:
        raise error
    return cast(T, result)


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _answer_next_call() -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    answer: _Answer
    try:
        answer = function(*arguments), None
    except Exception as error:
        answer = None, error
    _send(answer, sys.stdout.buffer)


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The server has ended.
        while True:
            _answer_next_call()
