"""Which pages are in use, and which full pages are kept for later streams that begin alike."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable


class FreeList:
    """Hands out the lowest numbers from 1 on, so that a pool grows only when all of it is in use."""

    def __init__(self) -> None:
        self.end = 1
        self._free: list[int] = []

    @property
    def taken(self) -> int:
        return self.end - 1 - len(self._free)

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self.end += 1
        return self.end - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._free, number)


class PageStore:
    """Counts the references to each page.

    A page in the prefix cache outlives its references. Once `most` pages exist, the least recently used is evicted.
    """

    def __init__(self, most: float) -> None:
        self.most = most
        self.numbers = FreeList()
        self._users: dict[int, int] = {}
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()

    @property
    def in_use(self) -> int:
        return len(self._users)

    def can_allocate(self, pages: int) -> bool:
        return len(self._users) + pages <= self.most

    def take(self) -> int:
        """Allocate a page. The caller has checked that one is available."""
        if self.numbers.taken < self.most:
            page = self.numbers.take()
        else:
            page, _ = self._unused.popitem(last=False)
            del self._by_digest[self._digests.pop(page)]
        self._users[page] = 1
        return page

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_digest

    def share(self, digest: bytes) -> int | None:
        """Take a reference to the page with this digest, if there is one. It must not be written."""
        if page := self._by_digest.get(digest):
            self._unused.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Enter a full page into the prefix cache, under the digest of all that has gone into it."""
        if self._by_digest.setdefault(digest, page) == page:
            self._digests[page] = digest

    def give_back(self, pages: Iterable[int]) -> None:
        """Release pages. The first of them is the first to be evicted."""
        for page in pages:
            if users := self._users.pop(page) - 1:
                self._users[page] = users
            elif page in self._digests:
                self._unused[page] = None
            else:
                self.numbers.give_back(page)
