"""How a function with caches is called: what it takes after its inputs, and gives after its outputs.

Each cache is a pool of timesteps that belongs to the caller. A call never overwrites a stream's existing timesteps,
and returns the pool. The first page and the first slot belong to no stream, and hold garbage.
"""

from collections.abc import Sequence
from dataclasses import dataclass

PAGE_SIZE = 16
# For each row: its timesteps so far, how many more its pages hold, the slot to read (0 at first), and the one to write.
BY_ROW = ("position", "room", "slot", "next_slot")
# What the pages of a function's first and second cache group are called, and the timesteps of their pools.
GROUP_NAMES = (("pages", "cached_frames"), ("window_pages", "window_frames"))
ADDED = "cache:added"  # The output that counts each row's new timesteps.
NO_ROOM = "a stream's pages have no room for its new frames"


@dataclass(frozen=True)
class CacheInfo:
    """The description of one cache.

    A paged cache has a timestep for each position of a stream. Any other has one timestep, the stream's slot.
    """

    dtype: str
    frame: Sequence[int]  # The shape of a timestep.
    is_paged: bool
    # How many earlier timesteps a paged cache reads, and how many a stream may get.
    keep: int | None = None
    max: int | None = None
    # The cache group: paged caches with the same number share their page numbers. An earlier artifact has one group.
    table: int = 0


def cache_groups(caches: Sequence[CacheInfo]) -> dict[int, int | None]:
    """Map each group's number, in order, to how many earlier timesteps its caches read. There is always a group."""
    keeps: dict[int, list[int | None]] = {}
    for cache in sorted((each for each in caches if each.is_paged), key=lambda each: each.table):
        keeps.setdefault(cache.table, []).append(cache.keep)
    return {table: None if None in own else max(filter(None, own), default=0) for table, own in keeps.items()} or {0: 0}
