"""`dimc.Generation`: what a request's caller sees of it."""

from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple, Self

from dimc.support.cancellation import outcome_of


class NewToken(NamedTuple):
    """A new token, and the text that has become certain with it. The last piece also says why it is the last."""

    token: int
    text: str
    finish_reason: str | None


class Generation:
    """One request. Iterating over it, with `for` or `async for`, gives each new `token` with its `text` as it comes.

    A caller that stops iterating or waiting gives it up.
    """

    def __init__(self) -> None:
        self._pieces: list[NewToken] = []
        self._is_cancelled = False
        self._changed = _pending()
        self._ended = _pending()

    @property
    def tokens(self) -> list[int]:
        """Those so far, with any end token."""
        return [each.token for each in self._pieces]

    @property
    def text(self) -> str:
        """That so far, without any end token or stop string."""
        return "".join(each.text for each in self._pieces)

    @property
    def finish_reason(self) -> str | None:
        """None until it has ended, and then "stop" or "length"."""
        return self._pieces[-1].finish_reason if self._pieces else None

    def cancel(self) -> None:
        """Give it up, unless it has ended. Whoever waits for it gets a `dimc.CancelledError`."""
        self._is_cancelled = True

    def wait(self) -> Self:
        """Itself, once it has ended."""
        with self._cancelling():
            outcome_of(self._ended)
        return self

    def __iter__(self) -> Iterator[NewToken]:
        with self._cancelling():
            for each in self._updates():
                if isinstance(each, NewToken):
                    yield each
                else:
                    outcome_of(each)

    async def __aiter__(self) -> AsyncIterator[NewToken]:
        import asyncio  # It takes long to import, and whoever awaits this has done so.

        with self._cancelling():
            for each in self._updates():
                if isinstance(each, NewToken):
                    yield each
                else:
                    await asyncio.wrap_future(each)

    def _updates(self) -> Iterator[NewToken | Future[None]]:
        """Each piece, and what to wait for where the next has not come yet."""
        count = 0
        while True:
            changed = self._changed  # Taken first, so that no change goes unseen.
            has_ended = self._ended.done()
            if count < len(self._pieces):
                yield self._pieces[count]
                count += 1
            elif has_ended:
                return self._ended.result()
            else:
                yield changed

    @contextmanager
    def _cancelling(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.cancel()

    def _add(self, piece: NewToken) -> None:
        self._pieces.append(piece)
        if piece.finish_reason:
            self._ended.set_result(None)
        self._notify()

    def _fail(self, error: Exception) -> None:
        self._ended.set_exception(error)
        self._notify()

    def _notify(self) -> None:
        changed = self._changed
        self._changed = _pending()
        changed.set_result(None)


def _pending() -> Future[None]:
    """A future that a cancelled task cannot cancel."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
