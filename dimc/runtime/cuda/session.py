"""A loaded CUDA artifact."""

import functools
import weakref
from collections.abc import Callable, Mapping

from cuda.bindings import driver as cu

from dimc.errors import OutOfMemoryError
from dimc.format.dtypes import Array
from dimc.format.launch_plan import LaunchPlan
from dimc.format.manifest import Signature
from dimc.runtime.artifact import Opened
from dimc.runtime.calls.device_pools import DevicePools
from dimc.runtime.cuda.driver import CudaContext, checked, open_context
from dimc.runtime.cuda.exporting import ExportingReader
from dimc.runtime.cuda.queue import CudaQueue
from dimc.runtime.devices.device_array import DeviceArray
from dimc.runtime.plans.results import PlannedResult
from dimc.runtime.plans.session import PlannedSession
from dimc.support.collectives import Rank

_reader = functools.cache(ExportingReader)


class CudaSession(PlannedSession):
    """A launch plan on a CUDA device. Ranks on one host have different places."""

    context: CudaContext

    def __init__(
        self, opened: Opened, device: str | None, weights: Mapping[str, Array], rank: Rank | None = None, place: int = 0
    ) -> None:
        context = open_context(opened.manifest.target, device, place)
        super().__init__(opened, context, _reader(context), weights, rank)

    def _open_queue(self, plan: LaunchPlan, reclaim: Callable[[], None]) -> CudaQueue:
        queue = CudaQueue(self.context, plan, reclaim)
        weakref.finalize(self, self.context.release, queue.close).atexit = False
        return queue

    def free_bytes(self) -> int:
        with self.context:
            return int(checked(cu.cuMemGetInfo()[:2]))

    def pools(self, signature: Signature, most_timesteps: Mapping[int, int]) -> DevicePools:
        """Create the caches' pools.

        Those of paged caches are allocated once, since the graphs hold their addresses. They begin as garbage.
        """
        pools = DevicePools(signature, self)
        for number, cache in enumerate(signature.caches):
            if cache.is_paged and most_timesteps:
                pools.arrays[number] = self._new_pool((most_timesteps[cache.table], *cache.frame), cache.dtype)
        return pools

    def _new_pool(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        pool = PlannedResult(self._results, shape, dtype, None, 0)
        try:
            with self._lock, self.context:
                pool.block = self._queue.memory.allocate(pool.size)
        except OutOfMemoryError:
            raise OutOfMemoryError(f"{self.context.name} cannot hold a cache of {shape[0]} tokens") from None
        return DeviceArray(pool, self, dtype, {})
