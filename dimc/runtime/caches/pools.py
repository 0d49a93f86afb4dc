"""Calls a function for some streams, once their pages and the pools have room for what it adds."""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import ADDED, NO_ROOM, PAGE_SIZE, cache_groups
from dimc.format.dtypes import Array
from dimc.format.manifest import Signature
from dimc.format.sampling import TABLES
from dimc.runtime.caches.pages import BlockTable, CacheFullError, PageAllocator, as_arguments, doubled, pages_for
from dimc.runtime.calls.device_pools import PoolRunner, open_pools
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result, first_outputs

_FEWEST_PAGES = 16
_FEWEST_PAIRS = 4


class CachePools:
    """The caches of one function, with their pages. One thread at a time may use it."""

    def __init__(self, signature: Signature, runner: PoolRunner, budget: int | None, windows: float = math.inf) -> None:
        """Begin with empty pools. `budget` is the most timesteps of all streams together.

        The cache group of windows also holds no more than `windows`.
        """
        self._signature = signature
        self._is_on_gpu = getattr(runner, "is_on_gpu", False)
        self.is_paged = any(each.is_paged for each in signature.caches)
        keeps = cache_groups(signature.caches)
        budgets = [budget, int(min(budget, windows))] if budget else []
        most = dict(zip(keeps, map(pages_for, budgets), strict=False))
        self.allocator = PageAllocator([most.get(table, math.inf) for table in keeps], [*keeps.values()])
        self._stores = dict(zip(keeps, self.allocator.stores, strict=True))
        self._pools = open_pools(signature, runner, {table: (pages + 1) * PAGE_SIZE for table, pages in most.items()})
        self._sizes: tuple[dict[int, int], int] = {}, 0
        # The new timesteps for each position of a row's inputs. Only the function knows, so this is learnt.
        self._rate = 0.0

    def call(self, block_tables: Sequence[BlockTable], arguments: Sequence[Argument]) -> Result:
        """Call the function for some streams.

        Each row continues the stream of its block table. If the call fails, no stream has changed.
        """
        tables = [np.zeros((len(block_tables), fields), np.int32) for fields in TABLES.values()]
        try:
            result = self.extend(block_tables, arguments, tables)
        finally:
            for block_table in block_tables:
                self.allocator.trim(block_table)
        return first_outputs(result, result._signature.output_positions[ADDED])

    def extend(
        self, block_tables: Sequence[BlockTable], arguments: Sequence[Argument], tables: Sequence[Array]
    ) -> Result:
        """Call the function as `call` does, but free no page, and pass the `tables` of a function that samples."""
        sizes = _row_sizes(self._signature, arguments)
        rate = self._rate
        while True:
            is_full = not self._reserve(block_tables, sizes, rate)
            try:
                result = self.call_at(self.places(block_tables), arguments, tables)
                break
            except DimcError as error:
                if NO_ROOM not in error.message:
                    raise
                if is_full:
                    budget = self.allocator.pages.most * PAGE_SIZE
                    raise CacheFullError(
                        f"the streams need more than the cache's budget of {budget} timesteps"
                    ) from None
                rate = max(2 * rate, 2.0 ** -max(sizes).bit_length())
        added = result[ADDED].tolist()
        self._rate = (
            1.0 if added == sizes else max(timesteps / size for timesteps, size in zip(added, sizes, strict=True))
        )
        advance(block_tables, added)
        return result

    def places(self, block_tables: Sequence[BlockTable], ahead: int = 0) -> list[Array]:
        """Return the arguments that say where the streams lie, once each has `ahead` more timesteps."""
        # On a GPU, each new width of a table costs a graph, which takes as long to capture as dozens of steps.
        return as_arguments(block_tables, len(self._stores), ahead, rounds_up=self._is_on_gpu)

    def call_at(self, places: Sequence[Array], arguments: Sequence[Argument], tables: Sequence[Array]) -> Result:
        """Call the function for streams whose pages have been reserved. It is left to the caller to `advance` them."""
        self._fit()
        count = len(self._signature.inputs)
        before = [*arguments[:count], *places, *(tables if self._signature.samples else ())]
        return self._pools.call(before, arguments[count:])

    def _reserve(self, block_tables: Sequence[BlockTable], sizes: Sequence[int], rate: float) -> bool:
        """Reserve `rate` timesteps for each input element of the rows, and return whether that fits.

        If not, the rows get the highest rate that does, which may well be enough.
        """
        if all(rate * size <= block_table.room for block_table, size in zip(block_tables, sizes, strict=True)):
            return True
        longest = max(sizes)

        def shares(most: int) -> list[tuple[BlockTable, int]]:
            return [
                (block_table, -(-most * size // longest)) for block_table, size in zip(block_tables, sizes, strict=True)
            ]

        def is_too_many(most: int) -> bool:
            missing = sum(max(block_table.missing_pages(timesteps), 0) for block_table, timesteps in shares(most))
            return not self.allocator.can_allocate(missing)

        most = math.ceil(rate * longest)
        if is_full := is_too_many(most):
            most = bisect.bisect(range(most), False, key=is_too_many) - 1
        reserved = [self.allocator.reserve(block_table, timesteps) for block_table, timesteps in shares(most)]
        return all(reserved) and not is_full

    def _fit(self) -> None:
        """Grow the pools to hold all pages and slots that have been handed out."""
        timesteps = {
            table: int(min(doubled(store.numbers.end, _FEWEST_PAGES), store.most + 1)) * PAGE_SIZE
            for table, store in self._stores.items()
        }
        slots = doubled(self.allocator.pairs.end, _FEWEST_PAIRS) * 2
        if self._sizes != (timesteps, slots):
            self._pools.fit(timesteps, slots)
            self._sizes = timesteps, slots


def advance(block_tables: Sequence[BlockTable], added: Sequence[int]) -> None:
    """Move streams on by the timesteps that a call has added to each."""
    for block_table, timesteps in zip(block_tables, added, strict=True):
        block_table.position += timesteps
        block_table.slot = block_table.next_slot


def _row_sizes(signature: Signature, arguments: Sequence[Argument]) -> list[int]:
    """Each row's longest length, and at least 1."""
    batch = signature.inputs[0].dims[0]
    sizes = np.ones(arguments[0].shape[0], np.int64)
    for index, lengths in zip(signature.input_lengths, arguments[len(signature.inputs) :], strict=True):
        if list(signature.dims[index].over) == [batch]:
            sizes = np.maximum(sizes, lengths)
    return list(sizes.tolist())


def run_from_start(signature: Signature, runner: PoolRunner, arguments: Sequence[Argument]) -> Result:
    """Call a function that has caches, without streams.

    Each row is a stream that begins with this call, and ends with it.
    """
    pools = CachePools(signature, runner, None)
    return pools.call([pools.allocator.new_table() for _ in range(arguments[0].shape[0])], arguments)
