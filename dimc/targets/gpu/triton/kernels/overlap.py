"""Programmatic dependent launch, by which a kernel starts on Hopper while the one before it still runs.

Every block waits before it writes, or reads what a kernel may have written. So once a kernel has ended, all before it
have too.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def start_long(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def start_short(OVERLAPS: tl.constexpr) -> None:
    """Begin a short kernel.

    The next kernel starts at once, so that a linear layer can prefetch its weight across this one.
    """
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Prefetch `size` bytes, a multiple of 16, into L2. Only one thread of the block does."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [start.to(tl.int64), size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
