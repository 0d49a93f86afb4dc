"""A loaded artifact for a GPU. A call finds its bucket's trace, and replays the graphs of that."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from dimc.errors import DeviceError, DimcError, OutOfMemoryError
from dimc.format.buckets import Convention, bucket_entry
from dimc.format.dtypes import Array, numpy_dtype, stored_dtype
from dimc.format.launch_plan import LaunchPlan
from dimc.format.manifest import READ_STATE, WRITE_STATE, Signature
from dimc.runtime.artifact import Opened
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.state import no_state, unpacked
from dimc.runtime.calls.validation import check_values
from dimc.runtime.devices.device_array import DeviceArray, view_held_on
from dimc.runtime.devices.hal import never_empty
from dimc.runtime.plans.arguments import ArgumentLayout, CallBucket, EntryPoint, Given, with_sizes
from dimc.runtime.plans.commands import Handle, Space
from dimc.runtime.plans.effects import carry_out
from dimc.runtime.plans.interpreter import HostProgram, HostRequest, Refused
from dimc.runtime.plans.loading import initialize
from dimc.runtime.plans.queue import CommandQueue, put_in_corner
from dimc.runtime.plans.results import Demand, ForeignInput, PlannedResult, ResultReader, ResultStore
from dimc.runtime.plans.traces import BucketTrace, TraceSegment, array_in, filled_by
from dimc.runtime.sessions.session import entry_points
from dimc.support.cancellation import Turns, raise_if_cancelled
from dimc.support.collectives import Rank
from dimc.support.forks import OwningProcess

MOST_TRACES = 512
_SMALL_BYTES = 2**16  # A bus carries this in less time than a wait takes.
_WIDEST_GAP = 2**12
_LARGEST_FETCHED = 2**26
_LARGEST_REPEATED = 2**20  # Of the inputs that are kept, so that a call can be repeated for a result that it left out.

_sessions: "weakref.WeakSet[PlannedSession]" = weakref.WeakSet()


class GpuContext(Protocol):
    """A GPU, which is used only inside a `with` block of this."""

    name: str

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object, /) -> None: ...


def _reclaim(context: GpuContext) -> None:
    for session in [each for each in _sessions if each.context is context]:
        session.trim()


class PlannedSession(ABC):
    """A launch plan on a GPU.

    It runs one call at a time. On a mesh it is one `rank`. Models on one GPU share their `reader`, so that one can take
    another's results.
    """

    is_on_gpu = True
    overlaps_work = True  # It does a caller's work of `dimc.support.overlap` while the GPU is busy.

    def __init__(
        self, opened: Opened, context: GpuContext, reader: ResultReader, weights: Mapping[str, Array], rank: Rank | None
    ) -> None:
        manifest = opened.manifest
        plan = LaunchPlan.from_bytes(opened.launch_plan)
        self.parameters = manifest.parameters
        self.context = context
        self.device = reader
        self._rank = rank
        self._buffers = manifest.buffers()
        self._looping, self._packing = entry_points(opened)
        self._program = HostProgram(plan.functions, rank.coordinates if rank else ())
        self._entries = {each.name: _entry(each, plan.conventions[each.name]) for each in manifest.functions}
        self._demands = {each.name: Demand(len(each.outputs), is_read=not each.samples) for each in manifest.functions}
        self._traces: OrderedDict[tuple[Any, ...], tuple[ArgumentLayout, BucketTrace]] = OrderedDict()
        self._is_stateless = not any(each.mutable for each in manifest.parameters)
        self._lock = Turns()
        self._process = OwningProcess()
        with self.context:
            self._queue = self._open_queue(plan, functools.partial(_reclaim, self.context))
            self._results = ResultStore(self.context, self._queue)
            try:
                initialize(self._program, plan, self._queue, opened.contents, weights)
            except OutOfMemoryError:
                raise OutOfMemoryError(f"{self.context.name} cannot hold the artifact: it is out of memory") from None
        _sessions.add(self)

    @abstractmethod
    def _open_queue(self, plan: LaunchPlan, reclaim: Callable[[], None]) -> CommandQueue:
        """Open a command queue that is freed with this session."""

    def takes_packed_rows(self, signature: Signature) -> bool:
        return signature.name in self._packing

    def can_stop(self, signature: Signature) -> bool:
        return signature.name in self._looping

    def require_own_process(self) -> None:
        self._process.require()

    def trim(self) -> None:
        """Give back the memory that only later calls need, unless one is running."""
        with self._lock.if_free() as is_idle:
            if is_idle:
                self._queue.memory.trim(0)
                if not any(result() for result in self._results.in_arena):
                    self._results.vacate_arena()
                    self._queue.release_arena()

    def run(self, signature: Signature, arguments: Sequence[Argument], *, packed: bool = False) -> Result:
        name = signature.name
        given: list[Any] = [*arguments]
        for position in self._entries[name].others:
            if type(argument := given[position]) is DeviceArray:
                given[position] = self._held(argument)
        try:
            results = self._call(name, self._entries[name], given, self._demands[name])
        except _Overflow:  # That is allowed in padding, so the host checks the values.
            check_values(signature, arguments)
            pairs = zip(given, signature.numpy_dtypes, strict=True)
            given = [each.on_host().astype(to) if isinstance(each, ForeignInput) else each for each, to in pairs]
            results = self._call(name, self._entries[name], given, self._demands[name])
        return Result(signature, results, self, packed=packed)

    def _held(self, array: DeviceArray) -> Given:
        result: PlannedResult | ForeignInput | None = view_held_on(self.device, array)
        if not isinstance(result, PlannedResult):
            return result or np.asarray(array)
        result.note(is_read=False)
        return result if result.is_on_device else result.on_host()

    def _call(self, name: str, entry: EntryPoint, arguments: list[Any], demand: Demand | None) -> list[PlannedResult]:
        """Call an entry point. Without `demand`, every result is computed and comes to the host."""
        self._process.require()
        try:
            with self._lock, self.context:
                return self._execute(name, entry, arguments, demand)
        except OutOfMemoryError:
            raise OutOfMemoryError(f"{name} failed: {self.context.name} is out of memory") from None
        except _FailedCheck as check:
            raise DimcError(f"{name} failed: {check}") from None
        except DeviceError as error:
            raise DeviceError(f"{name} failed: {error}") from None

    def _execute(
        self, name: str, entry: EntryPoint, arguments: list[Any], demand: Demand | None
    ) -> list[PlannedResult]:
        """Find the call's bucket, upload its arguments, and replay that bucket's segments up to the results."""
        queue = self._queue
        self._results.vacate_arena()
        pools = self._pools(entry, arguments)
        if queue.memory.spare:
            queue.memory.trim(queue.arena.size)
        sizes = entry.sizes(arguments)
        bucket = entry.bucket(arguments, sizes, pools)
        read, skipped = self._read_and_skipped(entry, bucket, arguments, demand)
        layout, trace = self._trace(entry, bucket, arguments, read, skipped)
        segment = trace.first
        queue.reserve(segment.batch, keeps_arena=False)
        layout.stage(queue.inbox.bytes, arguments, sizes)
        for position in layout.separate:
            self._place(arguments[position], layout.handles[position])
        queue.replay(segment.batch)
        while isinstance(ending := segment.stretch.ending, HostRequest):
            if name in self._looping:
                raise_if_cancelled()
            segment = self._after(trace, segment, ending)
        if isinstance(ending, Refused):
            raise _FailedCheck(ending.message)
        redo = functools.partial(self._repeat, name, entry, [each.copy() for each in arguments]) if skipped else None
        return self._collect(entry, segment, ending.results, sizes, pools, demand, skipped, redo)

    def _pools(self, entry: EntryPoint, arguments: Sequence[Any]) -> list[PlannedResult]:
        """Return a call's pools. Each has a block of its own, whose address the graphs hold.

        There are two for each layer, so one that has its block already passes with few checks.
        """
        pools = []
        for position in entry.pools:
            pool: Any = view_held_on(self.device, arguments[position])
            if not (pool and pool.block and pool.store is self._results and pool.capacities == pool.shape):
                pool = self._uploaded_pool(np.asarray(arguments[position]), position, entry.dtypes[position])
            pools.append(pool)
        return pools

    def _uploaded_pool(self, contents: Array, position: int, dtype: str) -> PlannedResult:
        array = np.ascontiguousarray(contents, numpy_dtype(stored_dtype(dtype)))
        pool = PlannedResult(self._results, array.shape, dtype, None, position)
        pool.block = self._queue.memory.reuse(array.nbytes)
        self._queue.write(array, pool.block.address)
        return pool

    def _read_and_skipped(
        self, entry: EntryPoint, bucket: CallBucket, arguments: Sequence[Any], demand: Demand | None
    ) -> tuple[int, int]:
        """The results that come to the host whatever their size, and those that are left out, as bits."""
        if not demand:
            return -1, 0
        demand.update()
        if demand.is_guessed and any(isinstance(arguments[at], ForeignInput) for at in bucket.on_device):
            return 0, 0  # Whoever brings tensors on the GPU is likely to leave the results there.
        skipped = entry.optional & ~demand.used
        may_skip = skipped and self._is_stateless and not bucket.on_device
        return demand.read, skipped if may_skip and sum([each.nbytes for each in arguments]) <= _LARGEST_REPEATED else 0

    def _repeat(self, name: str, entry: EntryPoint, arguments: Sequence[Array], position: int) -> Array:
        return self._call(name, entry, [*arguments], None)[position].on_host()

    def _trace(
        self, entry: EntryPoint, bucket: CallBucket, arguments: Sequence[Given], read: int, skipped: int
    ) -> tuple[ArgumentLayout, BucketTrace]:
        """Return the trace of this bucket and these wanted results, from the cache or anew."""
        key = entry.name, bucket, read, skipped
        if (found := self._traces.get(key)) and not found[1].is_overgrown:
            self._traces.move_to_end(key)
            return found

        def is_fetched(position: int, handle: Handle) -> bool:
            is_read = read >> position & 1 and handle.size <= _LARGEST_FETCHED
            is_cheap = handle.size <= _SMALL_BYTES and position >= entry.sampled_outputs
            return handle.pointer.allocation.space is Space.ARENA and bool(is_read or is_cheap)

        layout = ArgumentLayout(entry, bucket, arguments, self._queue.largest_staged)
        further = [*layout.further, skipped] if entry.has_report else []
        start = self._program.start(entry.name, [*layout.handles, *further])
        widest_gap = 0 if entry.sampled_outputs else _WIDEST_GAP
        self._traces[key] = layout, BucketTrace(self._program, start, layout.upload, is_fetched, widest_gap)
        if len(self._traces) > MOST_TRACES:
            self._traces.popitem(last=False)
        return self._traces[key]

    def _place(self, argument: Given, handle: Handle) -> None:
        if isinstance(argument, PlannedResult):
            is_foreign = argument.store is not self._results
            if is_foreign:  # Its queue knows nothing of this one.
                self._queue.wait()
            argument.store.copy(argument, handle.pointer.address(self._queue.arena.address), waits=is_foreign)
        elif not isinstance(argument, ForeignInput):
            self._queue.upload(argument, handle)
        elif not argument.place(self._queue, handle):
            raise _Overflow

    def _after(self, trace: BucketTrace, segment: TraceSegment, request: HostRequest) -> TraceSegment:
        """Do the host's part, and run the next segment."""
        queue = self._queue
        outbox = queue.outbox.bytes
        result = carry_out(segment, outbox, self._rank)
        following = trace.after(segment, outbox)
        queue.reserve(following.batch, keeps_arena=True)
        if result is not None:
            put_in_corner(array_in(queue.inbox.bytes, 0, filled_by(request)), result)
        queue.replay(following.batch)
        return following

    def _collect(
        self,
        entry: EntryPoint,
        segment: TraceSegment,
        handles: Sequence[Handle],
        sizes: list[int],
        pools: Sequence[PlannedResult],
        demand: Demand | None,
        skipped: int,
        redo: Any,
    ) -> list[PlannedResult]:
        """Raise any failed check, and make results of the last segment's outputs."""
        arrays = segment.arrays(self._queue.outbox.bytes)
        if entry.has_report:
            status, *reported = arrays[-1].tolist()
            if status:
                raise _FailedCheck(entry.convention.messages[status - 1])
            sizes += reported
        in_place = {pool.block.address: pool for pool in pools if pool.block}
        results = []
        for position, (numbers, handle) in enumerate(zip(entry.convention.result_axes, handles, strict=False)):
            if handle.pointer.allocation.space is Space.FIXED:
                results.append(in_place[handle.pointer.position])
                continue
            shape = with_sizes(numbers, handle.shape, sizes)
            result = PlannedResult(self._results, shape, handle.dtype, demand, position)
            if skipped >> position & 1:
                result.redo = redo
                results.append(result)
                continue
            result.capacities = handle.shape
            result.offset = handle.pointer.position
            result.call = self._results.last_call
            if (array := arrays[position]) is not None:
                result.array = (array if shape == array.shape else array[tuple(map(slice, shape))]).copy()
            else:
                self._results.in_arena.append(weakref.ref(result))
            results.append(result)
        return results

    def read(self) -> dict[str, Array]:
        if self._is_stateless:
            raise no_state()
        results = self._call("saving the state", EntryPoint.plain(READ_STATE, [], len(self._buffers)), [], None)
        contents = {name: result.on_host() for name, result in zip(self._buffers, results, strict=True)}
        return {each.name: unpacked(each, contents[each.buffer]) for each in self.parameters}

    def write(self, values: Mapping[str, Array]) -> None:
        if mutable := [each for each in self._buffers.values() if each.mutable]:
            arrays = [never_empty(values[each.name]) for each in mutable]
            entry = EntryPoint.plain(WRITE_STATE, [each.dtype for each in mutable], 0)
            self._call("restoring the state", entry, arrays, None)


class _Overflow(Exception):
    """A borrowed integer does not fit in its input's type."""


class _FailedCheck(Exception):
    """A check of the artifact's own has failed."""


def _entry(signature: Signature, convention: Convention) -> EntryPoint:
    full = signature.with_pools
    pools = range(len(full.inputs) - len(signature.caches), len(full.inputs))
    sampled = len(signature.outputs) if signature.samples else 0
    return EntryPoint(bucket_entry(signature.name), convention, full.dtypes, pools, sampled_outputs=sampled)
