"""`dimc.Streams`: calls a function with caches on sequences that come in pieces."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, Self

from dimc.errors import DimcError
from dimc.format.caches import PAGE_SIZE
from dimc.runtime.caches.budgets import default_budget, window_budget
from dimc.runtime.caches.pages import BlockTable
from dimc.runtime.caches.pools import CachePools
from dimc.runtime.calls.inputs import prepare_arguments
from dimc.runtime.calls.result import Result
from dimc.runtime.function import Function
from dimc.support.cancellation import Turns, raise_if_cancelled


def pools_of(
    function: Function, cache_tokens: int | None, streams: float = math.inf, call_timesteps: float = math.inf
) -> CachePools:
    """Open the pools of a function.

    `streams` is how many are open at most, and `call_timesteps` how many timesteps a call adds to all of them.
    """
    if not isinstance(function, Function):
        raise DimcError(f"expected one function of a model, such as model.step, not {function!r}")
    signature = function._signature
    if not signature.caches:
        raise DimcError(f"{signature.name} keeps nothing between calls; export it with caches=")
    if cache_tokens is not None and (not isinstance(cache_tokens, Integral) or not 0 < cache_tokens <= 2**30):
        raise DimcError(f"cache_tokens is an integer from 1 to {2**30}, or None, not {cache_tokens!r}")
    runner = function._dimc_state
    windows = window_budget(signature, streams, call_timesteps)
    budget = cache_tokens or default_budget(signature, runner, streams * signature.longest_stream, windows)
    return CachePools(signature, runner, int(budget), windows)


class Stream:
    """What `Streams.open` gives. Its state is freed when it is closed or dropped, or its `with` block ends."""

    def __init__(self, owner: "Streams", block_table: BlockTable) -> None:
        self._owner = owner
        self._block_table = block_table
        # A finalizer may interrupt a call, so it only queues the pages for release.
        self._closing = weakref.finalize(self, owner._closed.append, block_table)

    @property
    def position(self) -> int:
        """How many timesteps its paged caches have got."""
        return self._block_table.position

    def close(self) -> None:
        """Free its pages and its slots."""
        self._closing()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Streams:
    """Calls a function that was exported with `caches`, on any of the streams that share those.

    `cache_tokens` is the most timesteps that the paged caches hold for all streams together. By default it is as many
    as fit in 2 GiB. A CUDA build takes that memory at once, and any other as the streams need it.
    """

    def __init__(self, function: Function, *, cache_tokens: int | None = None) -> None:
        self._pools = pools_of(function, cache_tokens)
        self._function = function
        self._closed: deque[BlockTable] = deque()
        self._lock = Turns()

    @property
    def cached_tokens(self) -> int:
        """The timesteps of all pages that are in use."""
        with self._lock:
            self._release_closed()
            return self._pools.allocator.pages.in_use * PAGE_SIZE

    def open(self) -> Stream:
        """Open a stream that has seen nothing yet."""
        with self._lock:
            self._release_closed()
            return Stream(self, self._pools.allocator.new_table())

    def __call__(self, streams: Sequence[Stream], /, **inputs: Any) -> Result:
        """Call the function for these streams.

        Row i of the inputs continues `streams[i]`. A call that fails changes no stream.
        """
        raise_if_cancelled()
        signature = self._function._signature
        arguments = prepare_arguments(signature, inputs)
        with self._lock:
            self._release_closed()
            block_tables = self._block_tables(streams)
            if len(block_tables) != (rows := arguments[0].shape[0]):
                raise DimcError(
                    f"{signature.inputs[0].name} has {rows} rows, but there are {len(block_tables)} streams"
                )
            return self._function._guarded(partial(self._pools.call, block_tables), signature, arguments)

    def _block_tables(self, streams: Sequence[Stream]) -> list[BlockTable]:
        if not isinstance(streams, Sequence) or not all(isinstance(each, Stream) for each in streams):
            raise DimcError("a call takes a list of streams, one for each row; open() makes one")
        if not all(each._owner is self and each._closing.alive for each in streams):
            raise DimcError("a stream is closed, or was opened by another dimc.Streams")
        if len({*streams}) < len(streams):
            raise DimcError("a stream continues in one row of a call, and this one is in two")
        return [each._block_table for each in streams]

    def _release_closed(self) -> None:
        while self._closed:
            self._pools.allocator.release(self._closed.popleft())
