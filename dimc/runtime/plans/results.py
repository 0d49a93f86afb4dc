"""A call's results. A small one, or one that callers read, comes to the host with the call's graph.

Any other stays in the arena, and moves into a block of its own if it is still alive when the next call begins. One
that callers do not use may not have been computed at all, and the call is then repeated for it.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from dimc.format.dtypes import Array, numpy_dtype, stored_dtype, stored_itemsize
from dimc.runtime.plans.commands import Handle
from dimc.runtime.plans.memory import DeviceBlock
from dimc.runtime.plans.queue import CommandQueue

_PATIENCE = 4


class Demand:
    """Which results of one function its callers have read lately, and which they have passed on. Bit k is result k's.

    At first all count as used. A result drops out when callers have used others, but not it, for `_PATIENCE` calls.
    """

    def __init__(self, count: int, *, is_read: bool) -> None:
        self._count = count
        self.used = (1 << count) - 1
        self.read = self.used if is_read else 0
        self._credits = {(position, each): 1 for position in range(count) for each in {False, is_read}}
        self._noted: set[tuple[int, bool]] = set()
        self._settled: set[tuple[int, bool]] = set()
        self.is_guessed = True  # No caller has used a result yet.

    def note(self, position: int, *, is_read: bool) -> None:
        if position < self._count:  # Lengths follow the outputs.
            self._noted.add((position, is_read))

    def update(self) -> None:
        """Update the guess at which results are read, before each call."""
        noted = self._noted
        if not noted:
            return
        self._noted = set()
        self.is_guessed = False
        if noted == self._settled:
            return
        noted = {*noted}  # Another thread may still add to it.
        credits = {key: credit - 1 for key, credit in self._credits.items() if credit > 1}
        self._credits = credits | dict.fromkeys(noted, _PATIENCE)
        self._settled = noted if len(noted) == len(self._credits) else set()
        self.read = sum(1 << position for position, is_read in self._credits if is_read)
        self.used = sum({1 << position for position, _ in self._credits})


class PlannedResult:
    """One result of a call.

    It is an `array` on the host, or else lies on the device with these `capacities`, or else needs `redo`.
    """

    __slots__ = (
        "__weakref__",
        "array",
        "block",
        "call",
        "capacities",
        "demand",
        "dtype",
        "offset",
        "position",
        "redo",
        "shape",
        "store",
    )

    def __init__(
        self, store: "ResultStore", shape: tuple[int, ...], dtype: str, demand: Demand | None, position: int
    ) -> None:
        self.store = store
        self.shape = shape
        self.dtype = dtype
        self.demand = demand
        self.position = position
        self.array: Array | None = None
        self.capacities = shape
        self.offset = 0  # In the arena, unless it has a block.
        self.call: object = None  # While that is the store's `last_call`, the arena holds it even if the host does too.
        self.block: DeviceBlock | None = None
        self.redo: Callable[[int], Array] | None = None

    def __del__(self) -> None:
        if self.block:
            self.store.queue.memory.spare.append(self.block)

    @property
    def size(self) -> int:
        """The size on the device, in bytes."""
        return math.prod(self.capacities) * stored_itemsize(self.dtype)

    @property
    def is_on_device(self) -> bool:
        return self.array is None and self.redo is None

    def note(self, *, is_read: bool) -> None:
        if self.demand:
            self.demand.note(self.position, is_read=is_read)

    def on_host(self) -> Array:
        if redo := self.redo:
            self.array = redo(self.position)
            self.redo = None
        return self.store.read(self) if self.array is None else self.array


class ResultStore:
    """Keeps track of one model's results on the device. Any thread may read them, also while a call runs."""

    def __init__(self, context: AbstractContextManager[None], queue: CommandQueue) -> None:
        self.context = context
        self.queue = queue
        self.in_arena: list[weakref.ref[PlannedResult]] = []
        self.last_call = object()
        self._lock = threading.Lock()

    def _address(self, result: PlannedResult) -> int:
        return result.block.address if result.block else self.queue.arena.address + result.offset

    def vacate_arena(self) -> None:
        with self._lock:
            self.last_call = object()
            while self.in_arena:
                if result := self.in_arena[-1]():
                    block = self.queue.memory.reuse(max(result.size, 1))
                    self.queue.copy(self._address(result), block.address, result.size)
                    result.block = block
                self.in_arena.pop()

    def copy(self, result: PlannedResult, address: int, *, waits: bool) -> None:
        with self._lock:
            self.queue.copy(self._address(result), address, result.size)
            if waits:
                self.queue.wait()

    @contextmanager
    def holding(self, result: PlannedResult) -> Iterator[int | None]:
        """The result's address, which stays valid in this block. None if only the host has it."""
        with self._lock, self.context:
            yield self._address(result) if result.is_on_device or result.call is self.last_call else None

    def read(self, result: PlannedResult) -> Array:
        rows = (*result.shape[:1], *result.capacities[1:])
        with self._lock, self.context:
            padded = self.queue.read(self._address(result), rows, numpy_dtype(stored_dtype(result.dtype)))
        return padded if rows == result.shape else np.array(padded[tuple(map(slice, result.shape))])


class ForeignInput:
    """An input that another library holds on the GPU."""

    shape: tuple[int, ...]

    def on_host(self) -> Array:
        """Return the array on the host, in the type that it came in."""
        raise NotImplementedError

    def place(self, queue: Any, handle: Handle) -> bool:
        """Copy it into a corner of a tensor in the arena. Returns whether all of its numbers fit in that one's type."""
        raise NotImplementedError


class ResultReader:
    """A GPU, as `Result` and `DeviceArray` see it."""

    prefetch_bytes = 0

    def __init__(self, name: str) -> None:
        self.name = name

    def download(self, result: PlannedResult | ForeignInput, dtype: str) -> Array:
        if isinstance(result, PlannedResult):
            result.note(is_read=True)
        return result.on_host()

    def download_all(self, results: Sequence[PlannedResult], dtypes: Sequence[str]) -> list[Array]:
        return [*map(self.download, results, dtypes)]
