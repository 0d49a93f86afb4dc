"""Calls a function with the pools of its caches, which stay on the device and double when they are full."""

import bisect
import math
from collections.abc import Callable, Sequence

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import ADDED, NO_ROOM, PAGE_FRAMES
from dimc.format.dtypes import numpy_dtype, stored_itemsize
from dimc.format.manifest import Signature
from dimc.runtime.caches.pages import CacheFullError, Lease, PageTable, as_arguments, pages_for
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result, first_outputs, later_on_device

Run = Callable[[Signature, Sequence[Argument]], Result]
_DEFAULT_BYTES = 2**31
_FEWEST_PAGES = 16
_FEWEST_PAIRS = 4


def default_budget(signature: Signature) -> int:
    """In frames."""
    frame_bytes = sum(math.prod(each.frame) * stored_itemsize(each.dtype) for each in signature.caches if each.is_paged)
    return _DEFAULT_BYTES // max(frame_bytes, 2)


class CachePools:
    """One thread at a time may use it."""

    def __init__(self, signature: Signature, run: Run, budget: int | None) -> None:
        """`budget` is the most frames of all streams together."""
        self._signature = signature
        self._run = run
        keeps = [each.keep for each in signature.caches if each.is_paged]
        self.is_paged = bool(keeps)
        keep = None if None in keeps else max(filter(None, keeps), default=0)
        self.table = PageTable(math.inf if budget is None else pages_for(budget), keep)
        self._pools: list[Argument] = [np.zeros((0, *each.frame), numpy_dtype(each.dtype)) for each in signature.caches]
        # The new frames for each position of a row's inputs. Only the function knows, so this is learnt.
        self._rate = 0.0

    def call(self, leases: Sequence[Lease], arguments: Sequence[Argument]) -> Result:
        """Each row continues the stream of its lease. If the call fails, no stream has changed."""
        try:
            return self._call_with_room(leases, arguments)
        finally:
            for lease in leases:
                self.table.trim(lease)

    def _call_with_room(self, leases: Sequence[Lease], arguments: Sequence[Argument]) -> Result:
        sizes = _row_sizes(self._signature, arguments)
        rate = self._rate
        while True:
            is_full = not self._reserve(leases, sizes, rate)
            try:
                result, added = self._call(leases, arguments)
            except DimcError as error:
                if NO_ROOM not in error.message:
                    raise
                if is_full:
                    budget = self.table.most_pages * PAGE_FRAMES
                    raise CacheFullError(f"the streams need more than the cache's budget of {budget} frames") from None
                rate = max(2 * rate, 2.0 ** -max(sizes).bit_length())
            else:
                self._rate = max((frames / size for frames, size in zip(added, sizes, strict=True)), default=rate)
                return result

    def _reserve(self, leases: Sequence[Lease], sizes: Sequence[int], rate: float) -> bool:
        """Whether the rate fits. If not, the rows get the highest one that does, which may well be enough."""
        longest = max(sizes, default=1)

        def shares(most: int) -> list[tuple[Lease, int]]:
            return [(lease, -(-most * size // longest)) for lease, size in zip(leases, sizes, strict=True)]

        def is_too_many(most: int) -> bool:
            return not self.table.has_room(sum(max(lease.missing_pages(frames), 0) for lease, frames in shares(most)))

        most = math.ceil(rate * longest)
        if is_full := is_too_many(most):
            most = bisect.bisect(range(most), False, key=is_too_many) - 1
        reserved = [self.table.reserve(lease, frames) for lease, frames in shares(most)]
        return all(reserved) and not is_full

    def _call(self, leases: Sequence[Lease], arguments: Sequence[Argument]) -> tuple[Result, list[int]]:
        self._fit()
        signature = self._signature.with_pools
        count = len(self._signature.inputs)
        result = self._run(signature, [*arguments[:count], *as_arguments(leases), *self._pools, *arguments[count:]])
        others = len(result) - len(self._pools)
        self._pools = [*later_on_device(result, others)]
        result = first_outputs(result, others)  # Small pools would come along with any output.
        added = result[ADDED].tolist()
        for lease, frames in zip(leases, added, strict=True):
            lease.position += frames
            lease.slot = lease.next_slot
        return first_outputs(result, others - 1), added

    def _fit(self) -> None:
        table = self.table
        frames = int(min(_doubled(table.pages.end, _FEWEST_PAGES), table.most_pages + 1)) * PAGE_FRAMES
        slots = _doubled(table.pairs.end, _FEWEST_PAIRS) * 2
        for number, cache in enumerate(self._signature.caches):
            pool = self._pools[number]
            if (missing := (frames if cache.is_paged else slots) - pool.shape[0]) > 0:
                self._pools[number] = np.pad(np.asarray(pool), [(0, missing), *((0, 0) for _ in cache.frame)])


def _doubled(needed: int, least: int) -> int:
    return max(1 << (needed - 1).bit_length(), least)


def _row_sizes(signature: Signature, arguments: Sequence[Argument]) -> list[int]:
    """Each row's longest length, and at least 1."""
    batch = signature.inputs[0].dims[0]
    sizes = np.ones(arguments[0].shape[0], np.int64)
    for index, lengths in zip(signature.input_lengths, arguments[len(signature.inputs) :], strict=True):
        if list(signature.dims[index].over) == [batch]:
            sizes = np.maximum(sizes, lengths)
    return list(sizes.tolist())


def run_from_start(signature: Signature, run: Run, arguments: Sequence[Argument]) -> Result:
    """Each row is a stream that begins with this call, and ends with it."""
    pools = CachePools(signature, run, None)
    return pools.call([pools.table.lease() for _ in range(arguments[0].shape[0])], arguments)
