"""The calling convention of a GPU artifact's entry points for buckets. This is a stored format.

Each axis of its buffers has a capacity, and the true size along that axis is data. So all calls with the same
capacities make the same launches. It takes, in this order:

- the function's arguments, each padded to its capacities;
- for each of `measured`, a tensor without elements, whose shape is [longest, total, 0]: the capacities for the longest
  of those lengths, and for their sum;
- `size_count` true sizes, each an int32 scalar on the device;
- an int32 on the host, whose bit k is set if the caller does not want result k.

It returns the function's results, and then the report: an int32 vector of the status and of further sizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

LEAST_STEP_BITS = 4
STEPS_BITS = 3  # The step between buckets is an eighth of the next power of two, so a doubling has four.


def bucket(size: int) -> int:
    """The capacity for a size: powers of two up to 16, multiples of 16 up to 128, and then four to a doubling."""
    last = max(size, 1) - 1
    bits = last.bit_length()
    step = 1 << max(min(bits, LEAST_STEP_BITS), bits - STEPS_BITS)
    return last // step * step + step


def bucket_entry(function: str) -> str:
    return f"{function}.bucket"


@dataclass(frozen=True)
class Convention:
    """What one function's entry point for buckets takes and gives beside the function's own arguments and results.

    `measured` are the positions of arguments that hold lengths. The true sizes are numbered: first those that the call
    takes, and then those of the report. For each axis of each argument and result, `argument_axes` and `result_axes`
    have the number of its size, or None if it is never padded. A status of n stands for the nth of the `messages`.
    Only the results at the positions `optional` have work of their own that a caller can save.
    """

    measured: Sequence[int]
    size_count: int
    argument_axes: Sequence[Sequence[int | None]]
    result_axes: Sequence[Sequence[int | None]]
    messages: Sequence[str]
    optional: Sequence[int] = ()
