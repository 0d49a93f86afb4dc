"""The memory of a function's caches. It stays on the device from call to call."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from dimc.format.dtypes import numpy_dtype
from dimc.format.manifest import Signature
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result, first_outputs, later_on_device


class PoolRunner(Protocol):
    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result: ...


class Pools(Protocol):
    """The device memory of a function's caches."""

    def fit(self, timesteps: Mapping[int, int], slots: int) -> None:
        """Grow each paged cache's pool to the `timesteps` of its cache group, and the other pools to `slots`."""

    def call(self, before: Sequence[Argument], after: Sequence[Argument]) -> Result:
        """Call the function with the pools between these arguments. The result does not have them."""


@runtime_checkable
class PoolMaker(Protocol):
    """A runner whose pools are no plain `DevicePools`."""

    def pools(self, signature: Signature, most_timesteps: Mapping[int, int]) -> Pools: ...


def open_pools(signature: Signature, runner: PoolRunner, most_timesteps: Mapping[int, int]) -> Pools:
    """Create the pools of a function's caches.

    `most_timesteps` has those of each cache group, unless there is no budget.
    """
    return runner.pools(signature, most_timesteps) if isinstance(runner, PoolMaker) else DevicePools(signature, runner)


class DevicePools:
    """The caches' pools on one device. They begin empty, and grow through the host."""

    def __init__(self, signature: Signature, runner: PoolRunner) -> None:
        self.arrays: list[Argument] = [np.zeros((0, *each.frame), numpy_dtype(each.dtype)) for each in signature.caches]
        self._signature = signature
        self._runner = runner

    def fit(self, timesteps: Mapping[int, int], slots: int) -> None:
        for number, cache in enumerate(self._signature.caches):
            if (missing := (timesteps[cache.table] if cache.is_paged else slots) - self.arrays[number].shape[0]) > 0:
                self.arrays[number] = self._padded(self.arrays[number], [(0, missing), *((0, 0) for _ in cache.frame)])

    def _padded(self, pool: Argument, extents: Sequence[tuple[int, int]]) -> Argument:
        return np.pad(np.asarray(pool), extents)

    def call(self, before: Sequence[Argument], after: Sequence[Argument]) -> Result:
        result = self._runner.run(self._signature.with_pools, [*before, *self.arrays, *after])
        others = len(result) - len(self.arrays)
        self.arrays = later_on_device(result, others, self.arrays)
        return first_outputs(result, others)  # Small pools would come along with any output.
