"""Which pages and slots each stream has. Nothing here touches a device."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import PAGE_FRAMES
from dimc.format.dtypes import Array
from dimc.runtime.caches.page_store import FreeList, PageStore

_MOST_FRAMES = 2**31 - 1


class CacheFullError(DimcError):
    """The streams would need more than their cache's budget. None has changed, and closing one makes room."""


@dataclass(eq=False, slots=True)
class Lease:
    """What one stream has. It writes each of two slots in turn, so a call that fails leaves its value whole."""

    pair: int
    slot: int = 0
    position: int = 0
    first_page: int = 0
    pages: array[int] = field(default_factory=lambda: array("i"))

    @property
    def next_slot(self) -> int:
        return self.slot ^ 1 if self.slot else 2 * self.pair

    @property
    def room(self) -> int:
        return (self.first_page + len(self.pages)) * PAGE_FRAMES - self.position

    def missing_pages(self, frames: int) -> int:
        """For so many more frames. It is negative if there are pages to spare."""
        return -((self.room - frames) // PAGE_FRAMES)

    def ahead(self, frames: int) -> Lease:
        """The same pages, for another row of a call. That row sees what this one and those between them write."""
        return Lease(self.pair, self.slot, self.position + frames, self.first_page, self.pages)


def pages_for(frames: int) -> int:
    return -(-frames // PAGE_FRAMES)


class PageTable:
    def __init__(self, most_pages: float, keep: int | None) -> None:
        """`keep` is how many of a stream's earlier frames are ever read."""
        self.pages = PageStore(most_pages)
        self.pairs = FreeList()
        self._keep = keep

    def lease(self) -> Lease:
        return Lease(self.pairs.take())

    def release(self, lease: Lease) -> None:
        self.pages.give_back(reversed(lease.pages))  # A page is of no use without those before it.
        self.pairs.give_back(lease.pair)

    def reserve(self, lease: Lease, frames: int) -> bool:
        """Make room for so many more frames, or else change nothing."""
        if frames <= lease.room:
            return True
        missing = lease.missing_pages(frames)
        if not self.pages.has_room(missing) or pages_for(lease.position + frames) * PAGE_FRAMES > _MOST_FRAMES:
            return False
        lease.pages.extend(self.pages.take() for _ in range(missing))
        return True

    def adopt(self, lease: Lease, digest: bytes) -> bool:
        """Go on by the full page with this digest, if there is one. It replaces a page that the stream has begun."""
        if not self.pages.has_room(1) or not (page := self.pages.share(digest)):
            return False
        if lease.position % PAGE_FRAMES:
            self.pages.give_back([lease.pages.pop()])
        lease.pages.append(page)
        lease.position = (lease.first_page + len(lease.pages)) * PAGE_FRAMES
        self.trim(lease)
        return True

    def trim(self, lease: Lease) -> None:
        """Free the pages that hold no frame which can still be read."""
        while lease.room >= PAGE_FRAMES:
            self.pages.give_back([lease.pages.pop()])
        while self._keep is not None and (lease.first_page + 1) * PAGE_FRAMES <= lease.position - self._keep:
            self.pages.give_back([lease.pages.pop(0)])
            lease.first_page += 1


def as_arguments(leases: Sequence[Lease]) -> list[Array]:
    """Those of `BY_ROW`, and the pages. A stream's page number k stands in its row at column k modulo the width."""
    width = max([len(each.pages) for each in leases], default=0) or 1
    lines = bytearray().join([each.pages.tobytes().ljust(4 * width, b"\0") for each in leases])
    pages = np.frombuffer(lines, np.int32).reshape(-1, width)
    for row, lease in enumerate(leases):
        if lease.first_page:
            pages[row] = np.roll(pages[row], lease.first_page)
    by_row = [each.position for each in leases], [each.room for each in leases]
    slots = [each.slot for each in leases], [each.next_slot for each in leases]
    return [*(np.array(each, np.int32) for each in (*by_row, *slots)), pages]
