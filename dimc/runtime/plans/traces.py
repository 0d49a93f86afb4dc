"""Remembers what the host's code did in a bucket, so that a later call only replays its graphs.

A trace is a graph of segments. Each ends where the host waits, and leads to the next by the sizes and flags that it
then reads. A loop closes a cycle, once its step comes back to an earlier state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dimc.format.dtypes import Array, numpy_dtype, stored_dtype
from dimc.runtime.plans.commands import Command, Download, Handle, Space, Upload, aligned
from dimc.runtime.plans.interpreter import HostInterpreter, HostProgram, HostRequest, HostState, Returned, Stretch
from dimc.runtime.plans.queue import Batch

_MOST_SEGMENTS = 2**10


def array_in(memory: Array, offset: int, handle: Handle) -> Array:
    """A tensor that lies in these bytes."""
    return memory[offset : offset + handle.size].view(numpy_dtype(stored_dtype(handle.dtype))).reshape(handle.shape)


@dataclass(eq=False)
class TraceSegment:
    """The commands between two waits for the device.

    `fetched` has the results or a collective's operands, each with its offset in the outbox if it is downloaded.
    """

    stretch: Stretch
    batch: Batch
    fetched: Sequence[tuple[Handle, int | None]]
    following: dict[bytes, "TraceSegment"] = field(default_factory=dict)
    _outbox: Array | None = None
    _arrays: Sequence[Any] = ()

    def arrays(self, outbox: Array) -> Sequence[Any]:
        """The fetched tensors. They are valid until the next segment runs."""
        if outbox is not self._outbox:
            self._arrays = [None if at is None else array_in(outbox, at, handle) for handle, at in self.fetched]
            self._outbox = outbox
        return self._arrays


class BucketTrace:
    """The segments that calls in one bucket have run.

    `is_fetched` says of a result, by its position and its handle, whether the last graph downloads it.

    Two downloads with no more than `widest_gap` bytes between them are one.
    """

    def __init__(
        self,
        program: HostProgram,
        start: HostState,
        upload: Upload,
        is_fetched: Callable[[int, Handle], bool],
        widest_gap: int,
    ) -> None:
        self._widest_gap = widest_gap
        self._program = program
        self._is_fetched = is_fetched
        self._known: dict[tuple[HostState, bytes, Upload | None], TraceSegment] = {}
        self.first = self._segment(start, b"", upload if upload.size else None, aligned(upload.target.allocation.size))

    @property
    def is_overgrown(self) -> bool:
        """Whether too many segments are known. Only a loop that prints what it computes meets this many states."""
        return len(self._known) > _MOST_SEGMENTS

    def after(self, segment: TraceSegment, outbox: Array) -> TraceSegment:
        answer = b"".join([outbox[offset : offset + size].tobytes() for offset, size in segment.stretch.answer])
        if answer not in segment.following:
            ending = segment.stretch.ending
            assert isinstance(ending, HostRequest)
            filled = filled_by(ending)
            key = segment.stretch.state, answer, Upload(filled.pointer, filled.size) if filled else None
            if key not in self._known:
                self._known[key] = self._segment(*key, segment.batch.arena_size)
            segment.following[answer] = self._known[key]
        return segment.following[answer]

    def _segment(self, state: HostState, answer: bytes, upload: Upload | None, arena_size: int) -> TraceSegment:
        stretch = HostInterpreter(self._program, state, answer).run()
        tensors: Sequence[Handle] = ()
        wanted = tensors
        match stretch.ending:
            case Returned(tensors):
                wanted = [each for position, each in enumerate(tensors) if self._is_fetched(position, each)]
            case HostRequest(_, arguments) if filled_by(stretch.ending):
                tensors = arguments[:2]
                wanted = tensors
        downloads, offsets = _downloads(wanted, aligned(stretch.outbox_size), self._widest_gap)
        commands: list[Command] = [*filter(None, [upload]), *stretch.commands, *downloads]
        outbox_size = max((each.offset + each.size for each in downloads), default=stretch.outbox_size)
        batch = Batch(commands, max(stretch.arena_size, arena_size), upload.size if upload else 0, outbox_size)
        return TraceSegment(stretch, batch, [(each, offsets.get(each)) for each in tensors])


def filled_by(request: HostRequest) -> Any:
    """The tensor into which a collective's result goes, or None."""
    return None if request.name in ("read", "print") else request.arguments[2]


def _downloads(handles: Sequence[Handle], start: int, widest_gap: int) -> tuple[list[Download], dict[Handle, int]]:
    downloads: list[Download] = []
    offsets = dict.fromkeys(handles, 0)
    for handle in sorted((each for each in offsets if each.size), key=lambda each: each.pointer):
        pointer = handle.pointer
        last = downloads[-1] if downloads else None
        if last and _are_near(last, handle, widest_gap):
            distance = pointer.position - last.source.position
            downloads[-1] = last._replace(size=max(last.size, distance + handle.size))
        else:
            downloads.append(Download(pointer, aligned(last.offset + last.size) if last else start, handle.size))
        offsets[handle] = downloads[-1].offset + pointer.position - downloads[-1].source.position
    return downloads, offsets


def _are_near(download: Download, handle: Handle, widest_gap: int) -> bool:
    spaces = {download.source.allocation.space, handle.pointer.allocation.space}
    return spaces == {Space.ARENA} and handle.pointer.position <= download.source.position + download.size + widest_gap
