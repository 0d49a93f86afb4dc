"""Which pages and slots each stream has. Nothing here touches a device."""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import BY_ROW, PAGE_FRAMES
from dimc.format.dtypes import Array

_MOST_FRAMES = 2**31 - 1


class CacheFullError(DimcError):
    """The streams would need more than their cache's budget. None has changed, and closing one makes room."""


class _FreeList:
    """Hands out the lowest numbers from 1 on, so that a pool grows only when all of it is in use."""

    def __init__(self) -> None:
        self.end = 1
        self._free: list[int] = []

    @property
    def in_use(self) -> int:
        return self.end - 1 - len(self._free)

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self.end += 1
        return self.end - 1

    def give_back(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            heapq.heappush(self._free, number)


@dataclass(eq=False)
class Lease:
    """What one stream has. It writes each of two slots in turn, so a call that fails leaves its value whole."""

    pair: int
    slot: int = 0
    position: int = 0
    first_page: int = 0
    pages: deque[int] = field(default_factory=deque)

    @property
    def next_slot(self) -> int:
        return self.slot ^ 1 if self.slot else 2 * self.pair

    @property
    def room(self) -> int:
        return min((self.first_page + len(self.pages)) * PAGE_FRAMES, _MOST_FRAMES) - self.position

    def missing_pages(self, frames: int) -> int:
        """For so many more frames. It is negative if there are pages to spare."""
        return pages_for(self.position + frames) - self.first_page - len(self.pages)


def pages_for(frames: int) -> int:
    return -(-frames // PAGE_FRAMES)


class PageTable:
    def __init__(self, most_pages: float, keep: int | None) -> None:
        """`keep` is how many of a stream's earlier frames are ever read."""
        self.most_pages = most_pages
        self.pages = _FreeList()
        self.pairs = _FreeList()
        self._keep = keep

    def lease(self) -> Lease:
        return Lease(self.pairs.take())

    def release(self, lease: Lease) -> None:
        self.pages.give_back(lease.pages)
        self.pairs.give_back([lease.pair])

    def has_room(self, pages: int) -> bool:
        return self.pages.in_use + pages <= self.most_pages

    def reserve(self, lease: Lease, frames: int) -> bool:
        """Make room for so many more frames, or else change nothing."""
        missing = lease.missing_pages(frames)
        if not self.has_room(missing) or lease.position + frames > _MOST_FRAMES:
            return False
        lease.pages.extend(self.pages.take() for _ in range(missing))
        return True

    def trim(self, lease: Lease) -> None:
        """Free the pages that hold no frame which can still be read."""
        self.pages.give_back([lease.pages.pop() for _ in range(-lease.missing_pages(0))])
        while self._keep is not None and (lease.first_page + 1) * PAGE_FRAMES <= lease.position - self._keep:
            self.pages.give_back([lease.pages.popleft()])
            lease.first_page += 1


def as_arguments(leases: Sequence[Lease]) -> list[Array]:
    """A stream's page number k stands in its row at column k modulo the width."""
    width = max((len(each.pages) for each in leases), default=0) or 1
    pages = np.zeros((len(leases), width), np.int32)
    for row, lease in zip(pages, leases, strict=True):
        row[np.arange(lease.first_page, lease.first_page + len(lease.pages)) % width] = lease.pages
    return [*(np.array([getattr(each, name) for each in leases], np.int32) for name in BY_ROW), pages]
