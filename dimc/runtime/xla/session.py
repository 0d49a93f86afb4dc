"""A loaded artifact of the xla target. It holds the parameters, and compiles each function for the shapes it meets."""

import functools
import itertools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dimc.errors import DeviceError, DimcError, OutOfMemoryError
from dimc.format import portable
from dimc.format.dtypes import Array, numpy_dtype, stored_dtype
from dimc.format.manifest import ParameterInfo, Signature, TensorInfo
from dimc.format.mesh import put_shard, shard_of, shard_shape
from dimc.runtime.artifact import Opened, StrPath
from dimc.runtime.calls.device_pools import DevicePools
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.state import no_state, unpacked
from dimc.runtime.devices.device_array import DeviceArray, view_held_on
from dimc.runtime.xla.buffers import PaddedBuffer, XlaDevice, bucket, padded
from dimc.support import xla
from dimc.support.cancellation import Turns, raise_if_cancelled, watching
from dimc.support.forks import OwningProcess
from dimc.support.logs import logged

_MOST_EXECUTABLES = 256
_GROWTH_FACTOR = 4

_log = logging.getLogger(__name__)


class XlaSession:
    """A loaded artifact on XLA's devices."""

    computes_padding = True

    def __init__(self, opened: Opened, device: str | None, weights: StrPath | None) -> None:
        assert opened.trailer.portable
        manifest = opened.manifest
        self.parameters = manifest.parameters
        self._ranks = [*np.ndindex(*manifest.mesh.sizes)] if manifest.mesh else [()]
        self.device = XlaDevice(device, len(self._ranks))
        self._functions = xla.deserialized(opened.module, opened.trailer.portable.version)
        self._pool_counts = {each.name: len(each.caches) for each in manifest.functions}
        self._stop_flag = memoryview(bytearray(1))
        self._executable = functools.lru_cache(_MOST_EXECUTABLES)(
            functools.partial(_compile, self.device.replicas, self._functions, self._stop_flag)
        )
        self._lock = Turns()
        self._process = OwningProcess()
        stored = opened.weights(self._ranks, weights)
        self._values = {
            portable.PARAMETER + info.name: self._place(info, [_first_value(info, own) for own in stored])
            for info in self.parameters
        }

    def _place(self, info: ParameterInfo, shards: Sequence[Array]) -> xla.Placed:
        dtype = numpy_dtype(info.dtype)
        return self.device.replicas.place([padded(np.asarray(each, dtype), _capacities(info)) for each in shards])

    def can_stop(self, signature: Signature) -> bool:
        return self._functions[signature.name].has_loop and self.device.replicas.can_poll

    def pools(self, signature: Signature, most_timesteps: Mapping[int, int]) -> DevicePools:
        return _ReplicaPools(signature, self)

    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result:
        self._process.require()
        try:
            with self._lock, watching(self._stop_flag):
                return Result(signature, self._run(signature, arguments), self)
        except (xla.XlaError, MemoryError) as error:
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
                raise OutOfMemoryError(f"{signature.name} failed: {self.device.name} is out of memory") from None
            raise DeviceError(f"{signature.name} failed: {error}") from None

    def _run(self, signature: Signature, arguments: Sequence[Argument]) -> list[PaddedBuffer]:
        """Pad the arguments to their buckets, and run the function until its loops have steps enough."""
        function = self._functions[signature.name]
        # A cache's pools are the last inputs and the last outputs, and are updated in place.
        behind = range(1, self._pool_counts[signature.name] + 1)
        pools = {len(signature.inputs) - each: len(signature.outputs) - each for each in behind}
        buffers = [
            self._buffer(argument, argument.shape if at in pools else _buckets(signature, info, argument.shape))
            for at, (info, argument) in enumerate(zip(signature.arguments, arguments, strict=True))
        ]
        step_capacity = portable.FIRST_STEP_CAPACITY
        results, failure = self._execute(signature.name, buffers, pools, step_capacity)
        while failure == portable.OUT_OF_STEPS:
            step_capacity *= _GROWTH_FACTOR
            results, failure = self._execute(signature.name, buffers, pools, step_capacity)
        if failure is not None:
            raise DimcError(f"{signature.name} failed: {failure}")
        count = len(signature.results)
        for name, result in zip(function.results[count:], results[count:], strict=False):
            if name.startswith(portable.PRINTED):
                label = name.removeprefix(portable.PRINTED)
                print(f"=== {label} ===\n{self.device.download(result, '')}", file=sys.stderr)
            else:
                self._values[name] = result.placed
        return results[:count]

    def _buffer(self, argument: Argument, capacities: tuple[int, ...]) -> PaddedBuffer:
        capacities = tuple(max(each, 1) for each in capacities)
        held: PaddedBuffer | None = view_held_on(self.device, argument)
        if held and held.placed.shape == capacities:
            return held
        return self.device.upload(np.asarray(argument), capacities)

    def _execute(
        self, name: str, buffers: Sequence[PaddedBuffer], pools: Mapping[int, int], step_capacity: int
    ) -> tuple[list[PaddedBuffer], str | None]:
        """The results before the shapes and the status, and the message of any check that failed."""
        function = self._functions[name]
        replicas = self.device.replicas
        given = {
            portable.SHAPES: np.array([size for each in buffers for size in each.shape] or [0], np.int32),
            portable.STEP_CAPACITY: np.zeros(step_capacity, bool),
        }
        further = function.arguments[len(buffers) :]
        arguments = [each.placed for each in buffers]
        arguments += [self.device.place(given[each]) if each in given else self._values[each] for each in further]
        executable = self._executable(name, tuple(each.shape for each in arguments), tuple(pools.items()))
        *results, shapes, status = replicas.execute(executable, arguments)
        for argument, result in pools.items():  # The caller of a call that fails keeps the pools that it gave.
            buffers[argument].placed = results[result]
        number = max(int(replicas.fetch(status, rank)) for rank in range(len(replicas)))
        if function.has_loop:  # One that was stopped has left garbage.
            raise_if_cancelled()
        sizes = iter(replicas.fetch(shapes).tolist())
        shaped = [PaddedBuffer(each, tuple(itertools.islice(sizes, each.ndim))) for each in results]
        return shaped, function.checks[number - 1] if number else None

    def read(self) -> dict[str, Array]:
        if not any(info.mutable for info in self.parameters):
            raise no_state()
        with self._lock:
            return {info.name: self._whole(info) for info in self.parameters}

    def _whole(self, info: ParameterInfo) -> Array:
        placed = self._values[portable.PARAMETER + info.name]
        if not any(info.cuts):
            return unpacked(info, self.device.replicas.fetch(placed))
        whole = np.empty(info.shape, numpy_dtype(info.dtype))
        for rank, coordinates in enumerate(self._ranks):
            put_shard(whole, unpacked(info, self.device.replicas.fetch(placed, rank)), info.cuts, coordinates)
        return whole

    def write(self, values: Mapping[str, Array]) -> None:
        with self._lock:
            for info in (info for info in self.parameters if info.mutable):
                shards = [shard_of(values[info.name], info.cuts, coordinates) for coordinates in self._ranks]
                self._values[portable.PARAMETER + info.name] = self._place(info, shards)


class _ReplicaPools(DevicePools):
    """The caches' pools on XLA's replicas. Each rank has its own part of a pool."""

    _runner: XlaSession

    def _padded(self, pool: Argument, extents: Sequence[tuple[int, int]]) -> Argument:
        replicas = self._runner.device.replicas
        if not (held := view_held_on(self._runner.device, pool)):
            return super()._padded(pool, extents)
        parts = [np.pad(replicas.fetch(held.placed, rank), extents) for rank in range(len(replicas))]
        return DeviceArray(PaddedBuffer(replicas.place(parts), parts[0].shape), self._runner, pool.dtype.name, {})


def _compile(
    replicas: xla.Replicas,
    functions: Mapping[str, xla.PortableFunction],
    stop_flag: memoryview,
    name: str,
    shapes: Sequence[Sequence[int]],
    pools: Sequence[tuple[int, int]],
) -> Any:
    function = functions[name]
    may_go_on = (lambda: not stop_flag[0]) if function.has_loop and replicas.can_poll else None
    with logged(_log, f"compiling {name} with XLA"):
        return replicas.compile(function.refined(shapes, dict(pools)), may_go_on)


def _buckets(signature: Signature, tensor: TensorInfo, shape: Sequence[int]) -> tuple[int, ...]:
    dims = [signature.dims[index] for index in tensor.dims]
    return tuple(bucket(size, dim.max) if dim.size is None else size for dim, size in zip(dims, shape, strict=True))


def _capacities(info: ParameterInfo) -> list[int]:
    return [max(size, 1) for size in shard_shape(info.shape, info.cuts)]


def _first_value(info: ParameterInfo, stored: Mapping[str, Array]) -> Array:
    """Return a parameter's initial value. State that begins at zero is not stored."""
    dtype = numpy_dtype(stored_dtype(info.dtype))
    if info.buffer not in stored:
        return np.zeros(_capacities(info), dtype)
    return stored[info.buffer].view(dtype).reshape(_capacities(info))
