"""Which pages and slots each stream has. Nothing here touches a device."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import PAGE_SIZE
from dimc.format.dtypes import Array
from dimc.runtime.caches.page_store import FreeList, PageStore

_MOST_TIMESTEPS = 2**31 - 1
_LEAST_ROUNDED_WIDTH = 16


class CacheFullError(DimcError):
    """The streams would need more than their cache's budget. None has changed, and closing one makes room."""


@dataclass(eq=False, slots=True)
class PageRun:
    """The pages that a stream has in one cache group, from its page number `first` on."""

    first: int = 0
    pages: array[int] = field(default_factory=lambda: array("i"))


@dataclass(eq=False, slots=True)
class BlockTable:
    """The pages, the position and the slots of one stream.

    A cache that is not paged has a `pair` of slots for it. Calls write them in turn, so one that fails loses nothing.
    """

    pair: int
    runs: Sequence[PageRun]  # One for each cache group.
    slot: int = 0
    position: int = 0

    @property
    def next_slot(self) -> int:
        return self.slot ^ 1 if self.slot else 2 * self.pair

    @property
    def room(self) -> int:
        run = self.runs[0]
        return (run.first + len(run.pages)) * PAGE_SIZE - self.position

    def missing_pages(self, timesteps: int) -> int:
        """Return how many pages the stream lacks for `timesteps` more.

        It is negative if there are pages to spare.
        """
        return -((self.room - timesteps) // PAGE_SIZE)

    def ahead(self, timesteps: int) -> BlockTable:
        """Return a table of the same pages that is `timesteps` further on, for another row of the same call.

        That row sees what this one and those between them write.
        """
        return BlockTable(self.pair, self.runs, self.slot, self.position + timesteps)


def pages_for(timesteps: int) -> int:
    return -(-timesteps // PAGE_SIZE)


class PageAllocator:
    """Hands out the pages of each of a function's cache groups, each from a store of its own.

    A stream's pages reach the same position in every group. In a group with a sliding window, it keeps only the last.
    """

    def __init__(self, most_pages: Sequence[float], keeps: Sequence[int | None]) -> None:
        """Begin with no page in use.

        `keeps` says for each group how many of a stream's earlier timesteps are ever read.
        """
        self.stores = [*map(PageStore, most_pages)]
        self.pages = self.stores[0]  # The budget counts these.
        self.pairs = FreeList()
        self._keeps = keeps
        self._windows = [(group, keep) for group, keep in enumerate(keeps) if keep is not None]

    def new_table(self) -> BlockTable:
        return BlockTable(self.pairs.take(), [PageRun() for _ in self.stores])

    def release(self, block_table: BlockTable) -> None:
        for store, run in zip(self.stores, block_table.runs, strict=True):
            store.give_back(reversed(run.pages))  # A page is of no use without those before it.
        self.pairs.give_back(block_table.pair)

    def can_allocate(self, pages: int) -> bool:
        return all(store.can_allocate(pages) for store in self.stores)

    def reserve(self, block_table: BlockTable, timesteps: int) -> bool:
        """Make room for `timesteps` more, or else change nothing."""
        if timesteps <= block_table.room:
            return True
        missing = block_table.missing_pages(timesteps)
        if not self.can_allocate(missing) or pages_for(block_table.position + timesteps) * PAGE_SIZE > _MOST_TIMESTEPS:
            return False
        for store, run in zip(self.stores, block_table.runs, strict=True):
            run.pages.extend(store.take() for _ in range(missing))
        return True

    def publish(self, block_table: BlockTable, page: int, digest: bytes) -> None:
        """Enter a stream's full page into the prefix cache. `page` is its number in the stream."""
        for store, run in zip(self.stores, block_table.runs, strict=True):
            store.publish(run.pages[page - run.first], digest)

    def adopt(self, block_table: BlockTable, digest: Callable[[int], bytes], most: int) -> None:
        """Extend a stream by pages from the prefix cache, until it has `most`.

        The first replaces a page that it has begun.
        """
        begun = block_table.position // PAGE_SIZE
        reach = self._reach(begun, digest, most)
        # A later stream needs all of the first group's pages to get this far, so each of those counts as used.
        firsts = [0, *(_first_read(reach * PAGE_SIZE, keep) for keep in self._keeps[1:])]
        for number in range(begun, reach):
            if block_table.position % PAGE_SIZE:
                self._drop_last_page(block_table)
            for store, run, first in zip(self.stores, block_table.runs, firsts, strict=True):
                if number >= first and (page := store.share(digest(number))):
                    run.pages.append(page)
                else:  # The window will have passed it.
                    store.give_back(run.pages)
                    del run.pages[:]
                    run.first = number + 1
            block_table.position = (number + 1) * PAGE_SIZE
            self.trim(block_table)

    def _reach(self, begun: int, digest: Callable[[int], bytes], most: int) -> int:
        """Return how many pages a stream can skip by the prefix cache.

        It must find all that it reads from there on: every earlier page in the first group, and those of its window.
        """
        reach = begun
        passed = 0  # The window must begin at this page or later, since the one before is not cached for it.
        for number in takewhile(lambda each: digest(each) in self.pages, range(begun, most)):
            end = number + 1
            firsts = [_first_read(end * PAGE_SIZE, keep) for keep in self._keeps]
            # A page is taken before the one that it pushes out of the window is freed.
            counts = (end - max(first - 1, begun) for first in firsts)
            if not all(map(PageStore.can_allocate, self.stores, counts)):
                break
            passed = passed if digest(number) in self.stores[-1] else end
            reach = end if passed <= firsts[-1] else reach
        return reach

    def trim(self, block_table: BlockTable, in_flight: int = 0) -> None:
        """Free the pages that hold no timestep which can still be read, nor one of the next that are `in_flight`."""
        while block_table.room - in_flight >= PAGE_SIZE:
            self._drop_last_page(block_table)
        for group, keep in self._windows:
            run = block_table.runs[group]
            while run.first < _first_read(block_table.position, keep):
                self.stores[group].give_back([run.pages.pop(0)])
                run.first += 1

    def _drop_last_page(self, block_table: BlockTable) -> None:
        for store, run in zip(self.stores, block_table.runs, strict=True):
            store.give_back([run.pages.pop()])


def _first_read(position: int, keep: int | None) -> int:
    """The number of the first page that a call at this position reads."""
    return 0 if keep is None else max(position - keep, 0) // PAGE_SIZE


def as_arguments(block_tables: Sequence[BlockTable], groups: int, ahead: int, *, rounds_up: bool) -> list[Array]:
    """Return the arguments of `BY_ROW` and the pages of each cache group, for streams that are `ahead` further on.

    With `rounds_up`, the tables of pages come in few widths.
    """
    positions, rooms, slots, next_slots = (
        np.array([*map(attrgetter(name), block_tables)], np.int32) for name in ("position", "room", "slot", "next_slot")
    )
    rings = [_rings([each.runs[group] for each in block_tables], rounds_up) for group in range(groups)]
    return [positions + ahead, rooms - ahead, slots, next_slots, *rings]


def _rings(runs: Sequence[PageRun], rounds_up: bool) -> Array:
    """Lay out the streams' pages as one table.

    A stream's page number k stands in its row at column k modulo the width.
    """
    width = max([len(each.pages) for each in runs], default=0) or 1
    width = doubled(width, _LEAST_ROUNDED_WIDTH) if rounds_up else width
    lines = bytearray().join([each.pages.tobytes().ljust(4 * width, b"\0") for each in runs])
    pages = np.frombuffer(lines, np.int32).reshape(-1, width)
    for row, run in enumerate(runs):
        if run.first:
            pages[row] = np.roll(pages[row], run.first)
    return pages


def doubled(needed: int, least: int) -> int:
    """Round up to a power of two, and to no less than `least`."""
    return max(1 << (needed - 1).bit_length(), least)
