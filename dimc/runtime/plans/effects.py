"""What the host does between two graphs: printing a tensor, and a mesh's collectives, which pass through it."""

import sys

import numpy as np

from dimc.format.dtypes import Array
from dimc.runtime.plans.interpreter import HostRequest, PendingBytes
from dimc.runtime.plans.traces import TraceSegment, array_in, filled_by
from dimc.support.collectives import KINDS, Rank, mesh_axes


def carry_out(segment: TraceSegment, outbox: Array, rank: Rank | None) -> Array | None:
    """Do the printing or the collective that a segment ends with, and return a collective's result.

    A collective's boxes are the starts and sizes of its operand, and then those of its result.
    """
    request = segment.stretch.ending
    assert isinstance(request, HostRequest)
    if request.name == "print":
        label, tensor, staged = request.arguments
        contents = outbox[staged.offset :] if isinstance(staged, PendingBytes) else np.frombuffer(staged, np.uint8)
        print(f"=== {label} ===\n{array_in(contents, 0, tensor)}", file=sys.stderr)
    if not filled_by(request):
        return None
    padded, boxes = segment.arrays(outbox)
    assert rank
    *_, kind, axes = request.arguments
    held, wanted = boxes[: 4 * padded.ndim].reshape(2, 2, -1).astype(int)
    # A copy, since a peer may read it after this rank has gone on.
    array = np.array(padded[tuple(map(slice, held[1]))])
    if request.name == "all_reduce_into":
        return rank.all_reduce(KINDS[kind], mesh_axes(axes), array)
    return rank.exchange(KINDS[kind], mesh_axes(axes), array, held, wanted)
