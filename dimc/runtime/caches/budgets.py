"""How many timesteps a function's caches may hold, if the caller does not say."""

import math
from typing import Protocol, runtime_checkable

from dimc.format.caches import PAGE_SIZE, cache_groups
from dimc.format.dtypes import stored_itemsize
from dimc.format.manifest import Signature
from dimc.runtime.caches.pages import pages_for
from dimc.runtime.calls.device_pools import PoolRunner

_DEFAULT_BYTES = 2**31
_SHARE_OF_FREE = 0.75  # The rest is for the temporaries of calls.
_MOST_ELEMENTS = 2**30  # The size limit of a pool on a GPU, where not every kernel has 64-bit offsets.
_PAGES_BESIDE_WINDOW = 3  # A window begins and ends within a page, and guessed tokens may take another.


@runtime_checkable
class MeasuredRunner(Protocol):
    def free_bytes(self) -> int: ...


def window_budget(signature: Signature, streams: float, call_timesteps: float) -> float:
    """Return the most timesteps that windowed caches need for `streams`, if a call adds `call_timesteps` in all."""
    _, *keeps = cache_groups(signature.caches).values()
    return sum(streams * (pages_for(keep or 0) + _PAGES_BESIDE_WINDOW) * PAGE_SIZE + call_timesteps for keep in keeps)


def default_budget(signature: Signature, runner: PoolRunner, useful: float, windows: float = math.inf) -> int:
    """Return the default budget of a cache, in timesteps.

    On a GPU it is as many as are `useful`, if that is finite, and no more than the free memory holds.

    The pools of a second cache group hold no more timesteps than `windows`.
    """
    paged = [each for each in signature.caches if each.is_paged]
    first, *_ = cache_groups(paged)
    sizes = [(each.table, math.prod(each.frame) * stored_itemsize(each.dtype)) for each in paged]
    timestep_bytes = max(sum(size for _, size in sizes), 2)
    window_bytes = sum(size for table, size in sizes if table != first)

    def timesteps_in(memory: float) -> int:
        alike = memory // timestep_bytes
        return int(alike if alike <= windows else (memory - windows * window_bytes) // (timestep_bytes - window_bytes))

    if not isinstance(runner, MeasuredRunner) or not paged:
        return timesteps_in(_DEFAULT_BYTES)
    limits = [
        useful if 0 < useful < math.inf else timesteps_in(_DEFAULT_BYTES),
        timesteps_in(runner.free_bytes() * _SHARE_OF_FREE),
    ]
    return max(int(min(*limits, *(_MOST_ELEMENTS // math.prod(each.frame) - 2 * PAGE_SIZE for each in paged))), 1)
