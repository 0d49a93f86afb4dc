"""`dimc.Generation`: what a request's caller sees of it."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple, Self

from dimc.runtime.generation.logprobs import Logprobs
from dimc.runtime.generation.text import Speller
from dimc.support.cancellation import outcome_of


class NewToken(NamedTuple):
    """A new token, and the text that has become certain with it. The last piece also says why it is the last."""

    token: int
    text: str
    finish_reason: str | None


class Generation:
    """One request. Iterating over it, with `for` or `async for`, gives each new `token` with its `text` as it comes.

    A caller that stops iterating or waiting gives it up. `cached_tokens` of its prompt came from earlier requests.
    If they were asked for, `logprobs` has an entry for each new token, and `prompt_logprobs` one for each of the
    prompt's but the first. Both are there before that token is.
    """

    def __init__(self, speller: Speller) -> None:
        self.cached_tokens = 0
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self._chosen: list[tuple[int, str | None]] = []
        self._speller = speller
        self._spelling = threading.Lock()
        self._pieces: list[NewToken] = []
        self._finish_reason: str | None = None
        self._is_cancelled = False
        self._waiters: deque[Future[None]] = deque()
        self._ended = _pending()

    @classmethod
    def _of(cls, tokens: Sequence[int], finish_reason: str, speller: Speller) -> Self:
        """Make a finished generation of tokens that were found elsewhere. A stop string may cut them short."""
        generation = cls(speller)
        for count, token in enumerate(tokens, 1):
            if generation._add(token, finish_reason if count == len(tokens) else None):
                break
        generation._end(None)
        return generation

    @property
    def tokens(self) -> list[int]:
        """The tokens so far, with any end token."""
        return [token for token, _ in self._chosen]

    @property
    def text(self) -> str:
        """The text so far, without any end token or stop string."""
        return "".join(each.text for each in self._spelled())

    @property
    def finish_reason(self) -> str | None:
        """Why it has ended, as "stop" or "length", or None until then."""
        return self._finish_reason

    def cancel(self) -> None:
        """Give it up, unless it has ended. Whoever waits for it gets a `dimc.CancelledError`."""
        self._is_cancelled = True

    def wait(self) -> Self:
        """Wait for the generation to end, and return it."""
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
        """Yield each new token, or a future to wait for while the next has not come yet."""
        count = 0
        while True:
            has_ended = self._ended.done()
            if count < len(self._chosen):
                yield self._spelled()[count]
                count += 1
            elif has_ended:
                return self._ended.result()
            else:
                self._waiters.append(changed := _pending())
                if count == len(self._chosen) and not self._ended.done():  # Else it may have missed its wake-up.
                    yield changed

    def _spelled(self) -> list[NewToken]:
        """Detokenize the tokens so far. That is left to the reader, so that no step waits for a tokenizer."""
        with self._spelling:
            for token, reason in self._chosen[len(self._pieces) :]:
                self._pieces.append(NewToken(token, *self._speller.spell(token, reason)))
        return self._pieces

    @contextmanager
    def _cancelling(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.cancel()

    def _add(self, token: int, finish_reason: str | None) -> bool:
        """Append a token, and return whether it is the last."""
        self._chosen.append((token, finish_reason))
        self._finish_reason = self._spelled()[-1].finish_reason if self._speller.has_stops else finish_reason
        return self._finish_reason is not None

    def _end(self, error: Exception | None) -> None:
        if error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)
        self._notify()

    def _notify(self) -> None:
        while self._waiters:
            self._waiters.popleft().set_result(None)


def _pending() -> Future[None]:
    """A future that a cancelled task cannot cancel."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
