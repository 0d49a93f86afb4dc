"""Which pages and slots each stream has. Nothing here touches a device."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import PAGE_FRAMES
from dimc.format.dtypes import Array
from dimc.runtime.caches.page_store import FreeList, PageStore

_MOST_FRAMES = 2**31 - 1


class CacheFullError(DimcError):
    """The streams would need more than their cache's budget. None has changed, and closing one makes room."""


@dataclass(eq=False, slots=True)
class PageRun:
    """The pages that a stream has in one table, from its page number `first` on."""

    first: int = 0
    pages: array[int] = field(default_factory=lambda: array("i"))


@dataclass(eq=False, slots=True)
class Lease:
    """What one stream has. It writes each of two slots in turn, so a call that fails leaves its value whole."""

    pair: int
    runs: Sequence[PageRun]  # One for each page table.
    slot: int = 0
    position: int = 0

    @property
    def next_slot(self) -> int:
        return self.slot ^ 1 if self.slot else 2 * self.pair

    @property
    def room(self) -> int:
        run = self.runs[0]
        return (run.first + len(run.pages)) * PAGE_FRAMES - self.position

    def missing_pages(self, frames: int) -> int:
        """For so many more frames. It is negative if there are pages to spare."""
        return -((self.room - frames) // PAGE_FRAMES)

    def ahead(self, frames: int) -> Lease:
        """The same pages, for another row of a call. That row sees what this one and those between them write."""
        return Lease(self.pair, self.runs, self.slot, self.position + frames)


def pages_for(frames: int) -> int:
    return -(-frames // PAGE_FRAMES)


class PageTable:
    """Hands out the pages of each of a function's tables, each from a store of its own.

    A stream has pages up to the same position in all. But in a table of windows, it has only the last ones.
    """

    def __init__(self, most_pages: Sequence[float], keeps: Sequence[int | None]) -> None:
        """`keeps` says for each table how many of a stream's earlier frames are ever read."""
        self.stores = [*map(PageStore, most_pages)]
        self.pages = self.stores[0]  # The budget counts these.
        self.pairs = FreeList()
        self._keeps = keeps

    def lease(self) -> Lease:
        return Lease(self.pairs.take(), [PageRun() for _ in self.stores])

    def release(self, lease: Lease) -> None:
        for store, run in zip(self.stores, lease.runs, strict=True):
            store.give_back(reversed(run.pages))  # A page is of no use without those before it.
        self.pairs.give_back(lease.pair)

    def has_room(self, pages: int) -> bool:
        return all(store.has_room(pages) for store in self.stores)

    def reserve(self, lease: Lease, frames: int) -> bool:
        """Make room for so many more frames, or else change nothing."""
        if frames <= lease.room:
            return True
        missing = lease.missing_pages(frames)
        if not self.has_room(missing) or pages_for(lease.position + frames) * PAGE_FRAMES > _MOST_FRAMES:
            return False
        for store, run in zip(self.stores, lease.runs, strict=True):
            run.pages.extend(store.take() for _ in range(missing))
        return True

    def publish(self, lease: Lease, page: int, digest: bytes) -> None:
        """Name the stream's page of this number, which is full."""
        for store, run in zip(self.stores, lease.runs, strict=True):
            store.publish(run.pages[page - run.first], digest)

    def adopt(self, lease: Lease, digest: Callable[[int], bytes], most: int) -> None:
        """Go on by published pages, until the stream has `most`. The first replaces a page that it has begun."""
        begun = lease.position // PAGE_FRAMES
        reach = self._reach(begun, digest, most)
        # A later stream needs all of the first table's pages to get this far, so each of those counts as used.
        firsts = [0, *(_first_read(reach * PAGE_FRAMES, keep) for keep in self._keeps[1:])]
        for number in range(begun, reach):
            if lease.position % PAGE_FRAMES:
                self._drop_last_page(lease)
            for store, run, first in zip(self.stores, lease.runs, firsts, strict=True):
                if number >= first and (page := store.share(digest(number))):
                    run.pages.append(page)
                else:  # The window will have passed it.
                    store.give_back(run.pages)
                    del run.pages[:]
                    run.first = number + 1
            lease.position = (number + 1) * PAGE_FRAMES
            self.trim(lease)

    def _reach(self, begun: int, digest: Callable[[int], bytes], most: int) -> int:
        """The most pages after which a stream finds all that it reads: every earlier page, and those of its window."""
        reach = begun
        passed = 0  # So far, a window must have moved on.
        for number in takewhile(lambda each: digest(each) in self.pages, range(begun, most)):
            end = number + 1
            firsts = [_first_read(end * PAGE_FRAMES, keep) for keep in self._keeps]
            # A page is taken before the one that it pushes out of the window is freed.
            counts = (end - max(first - 1, begun) for first in firsts)
            if not all(map(PageStore.has_room, self.stores, counts)):
                break
            passed = passed if digest(number) in self.stores[-1] else end
            reach = end if passed <= firsts[-1] else reach
        return reach

    def trim(self, lease: Lease) -> None:
        """Free the pages that hold no frame which can still be read."""
        while lease.room >= PAGE_FRAMES:
            self._drop_last_page(lease)
        for store, run, keep in zip(self.stores, lease.runs, self._keeps, strict=True):
            while run.first < _first_read(lease.position, keep):
                store.give_back([run.pages.pop(0)])
                run.first += 1

    def _drop_last_page(self, lease: Lease) -> None:
        for store, run in zip(self.stores, lease.runs, strict=True):
            store.give_back([run.pages.pop()])


def _first_read(position: int, keep: int | None) -> int:
    """The number of the first page that a call at this position reads."""
    return 0 if keep is None else max(position - keep, 0) // PAGE_FRAMES


def as_arguments(leases: Sequence[Lease], tables: int) -> list[Array]:
    """Those of `BY_ROW`, and the pages of each table."""
    by_row = [each.position for each in leases], [each.room for each in leases]
    slots = [each.slot for each in leases], [each.next_slot for each in leases]
    rings = [_rings([each.runs[table] for each in leases]) for table in range(tables)]
    return [*(np.array(each, np.int32) for each in (*by_row, *slots)), *rings]


def _rings(runs: Sequence[PageRun]) -> Array:
    """A stream's page number k stands in its row at column k modulo the width."""
    width = max([len(each.pages) for each in runs], default=0) or 1
    lines = bytearray().join([each.pages.tobytes().ljust(4 * width, b"\0") for each in runs])
    pages = np.frombuffer(lines, np.int32).reshape(-1, width)
    for row, run in enumerate(runs):
        if run.first:
            pages[row] = np.roll(pages[row], run.first)
    return pages
