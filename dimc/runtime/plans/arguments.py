"""Finds a call's bucket, and lays its arguments out in the arena. `dimc.format.buckets` has the convention."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from dimc.format.buckets import Convention, bucket
from dimc.format.dtypes import Array, stored_dtype
from dimc.runtime.plans.commands import Allocation, Handle, Pointer, Space, Upload, aligned
from dimc.runtime.plans.memory import DeviceBlock
from dimc.runtime.plans.queue import put_in_corner
from dimc.runtime.plans.results import ForeignInput, PlannedResult
from dimc.runtime.plans.traces import array_in

Given = Array | PlannedResult | ForeignInput

_SIZE_STRIDE = 64  # IREE expects each tensor at such a multiple of bytes.
_FEW_ROWS = 64
_bucket = lru_cache(4096)(bucket)


class CallBucket(NamedTuple):
    """The key under which a call's trace is kept.

    It has the capacities for the true sizes and for the longest and total lengths, the positions of the arguments that
    are on the device already, and each pool's block and shape.
    """

    capacities: tuple[int, ...]
    measures: tuple[int, ...]
    on_device: tuple[int, ...]
    pools: tuple[tuple[DeviceBlock, tuple[int, ...]], ...]


class EntryPoint:
    """A function of the host's code. `pools` are the positions of the arguments that it updates in place.

    One that samples has `sampled_outputs` results before its tokens. However small, those stay on the device until
    they are read.
    """

    def __init__(
        self,
        name: str,
        convention: Convention,
        dtypes: Sequence[str],
        pools: Sequence[int] = (),
        *,
        has_report: bool = True,
        sampled_outputs: int = 0,
    ) -> None:
        self.name = name
        self.convention = convention
        self.dtypes = dtypes
        self.pools = pools
        self.has_report = has_report
        self.sampled_outputs = sampled_outputs
        self.optional = sum(1 << position for position in convention.optional)
        holders = [
            (number, position, axis)
            for position, numbers in enumerate(convention.argument_axes)
            for axis, number in enumerate(numbers)
            if number is not None
        ]
        first = {number: (position, axis) for number, position, axis in reversed(holders)}
        self._sources = [first[number] for number in range(convention.size_count)]
        self.others = [position for position in range(len(dtypes)) if position not in pools]

    @classmethod
    def plain(cls, name: str, dtypes: Sequence[str], results: int) -> Self:
        """Describe an entry point that has no buckets and no report, such as those that save and restore state."""
        return cls(name, Convention((), 0, [()] * len(dtypes), [()] * results, ()), dtypes, has_report=False)

    def sizes(self, arguments: Sequence[Given]) -> list[int]:
        return [arguments[position].shape[axis] for position, axis in self._sources]

    def bucket(self, arguments: list[Given], sizes: Sequence[int], pools: Sequence[PlannedResult]) -> CallBucket:
        """Return the bucket of a call.

        An argument on the device brings its capacities. One that disagrees with another is fetched instead.
        """
        capacities = [*map(_bucket, sizes)]
        on_device = [at for at in self.others if type(arguments[at]) is PlannedResult]
        if on_device:
            self._adopt_capacities(arguments, capacities, on_device)
        on_device += [at for at in self.others if isinstance(arguments[at], ForeignInput)]
        measures: list[int] = []
        for position in self.convention.measured:
            lengths: Any = arguments[position]
            is_few = lengths.size <= _FEW_ROWS
            numbers = lengths.ravel().tolist() if is_few else ()
            longest = max(numbers, default=0) if is_few else int(lengths.max())
            total = sum(numbers) if is_few else int(lengths.sum(dtype=np.int64))
            # No buffer holds a longer row, so the call will be refused.
            longest = min(longest, max(sizes, default=0))
            measures += _bucket(longest), _bucket(min(total, longest * lengths.size))
        blocks = tuple([(each.block, each.shape) for each in pools if each.block])
        return CallBucket(tuple(capacities), tuple(measures), tuple(on_device), blocks)

    def _adopt_capacities(self, arguments: list[Given], capacities: list[int], on_device: list[int]) -> None:
        adopted: dict[int | None, int] = {}
        for position in [*on_device]:
            result = arguments[position]
            assert isinstance(result, PlannedResult)
            axes = [*zip(self.convention.argument_axes[position], result.capacities, result.shape, strict=True)]
            if all(capacity == (size if at is None else adopted.get(at, capacity)) for at, capacity, size in axes):
                adopted |= {number: capacity for number, capacity, _ in axes}
            else:
                arguments[position] = result.on_host()
                on_device.remove(position)
        capacities[:] = [adopted.get(number, capacity) for number, capacity in enumerate(capacities)]


class ArgumentLayout:
    """Where a call's arguments lie on the device.

    One upload brings the true sizes and most arguments to the arena's start. The `separate` ones follow.
    """

    def __init__(self, entry: EntryPoint, key: CallBucket, arguments: Sequence[Given], largest_staged: int) -> None:
        shapes = [
            with_sizes(numbers, each.shape, key.capacities)
            for numbers, each in zip(entry.convention.argument_axes, arguments, strict=True)
        ]
        unplaced = Pointer(Allocation(Space.ARENA, 0, 0))
        handles = [
            Handle(unplaced, shape, stored_dtype(dtype)) for shape, dtype in zip(shapes, entry.dtypes, strict=True)
        ]
        self.separate = [at for at in entry.others if at in key.on_device or handles[at].size > largest_staged]
        self._staged = [at for at in entry.others if at not in self.separate]
        self._count = len(key.capacities)
        offsets = {}
        end = _SIZE_STRIDE * self._count
        uploaded = end
        for position in (*self._staged, *self.separate):
            offsets[position] = end
            uploaded = end + handles[position].size if position in self._staged else uploaded
            end += aligned(handles[position].size)
        whole = Allocation(Space.ARENA, 0, aligned(end))
        pointers = {position: Pointer(whole, offset) for position, offset in offsets.items()}
        for position, (block, _) in zip(entry.pools, key.pools, strict=True):
            pointers[position] = Pointer(Allocation(Space.FIXED, block.address, block.size))
        self.handles = [each._replace(pointer=pointers[at]) for at, each in enumerate(handles)]
        measures = zip(key.measures[::2], key.measures[1::2], strict=True)
        self.further = [Handle(Pointer(whole), (*each, 0), "int32") for each in measures]
        self.further += [Handle(Pointer(whole, _SIZE_STRIDE * number), (), "int32") for number in range(self._count)]
        self.upload = Upload(Pointer(whole), uploaded)
        self._inbox: Array | None = None
        self._targets: list[tuple[int, Array]] = []
        self._sizes: Any = None

    def stage(self, inbox: Array, arguments: Sequence[Any], sizes: Sequence[int]) -> None:
        """Write what the upload takes. The padding keeps whatever it held."""
        if inbox is not self._inbox:
            self._targets = [
                (at, array_in(inbox, self.handles[at].pointer.offset, self.handles[at])) for at in self._staged
            ]
            self._sizes = inbox[: _SIZE_STRIDE * self._count].view(np.int32)[:: _SIZE_STRIDE // 4]
            self._inbox = inbox
        self._sizes[:] = sizes
        for position, target in self._targets:
            put_in_corner(target, arguments[position])


def with_sizes(numbers: Sequence[int | None], shape: tuple[int, ...], sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape, with the size of that number along each axis that has one."""
    if not numbers:
        return shape
    return tuple([size if number is None else sizes[number] for number, size in zip(numbers, shape, strict=True)])
