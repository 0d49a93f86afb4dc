"""Divides a kernel's work among the workers that the device turns out to have.

This is factoring, a form of guided self-scheduling. The work is a range of units. In each round, half of what is left
is dealt out in one share for each worker. So a worker mostly runs long ranges, in which it can prefetch its own data,
and all finish together even if one is held up.
"""

from dataclasses import dataclass

from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import INDEX
from dimc.targets.cpu.kernels.kernel import Kernel
from dimc.targets.iree.lowering.functions import Lowering

_MOST_ROUNDS = 10
_WORKERS = '@"device.workers"'
_DECLARATION = f"""util.global private {_WORKERS} : index
util.initializer {{
%first = arith.constant 0 : index
%device = hal.devices.get %first : !hal.device
%known, %count = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i32 = 1 : i32
%workers = arith.index_cast %count : i32 to index
util.global.store %workers, {_WORKERS} : index
util.return
}}"""


@dataclass(frozen=True)
class WorkShare:
    """A workgroup's units, and the number of workgroups, which the host knows."""

    start: Ssa
    stop: Ssa
    workgroups: Ssa


def worker_count(low: Lowering) -> Ssa:
    low.module.declarations[_WORKERS] = _DECLARATION
    return low.code.invariant(f"util.global.load {_WORKERS} : index", INDEX)


def share_of(kernel: Kernel, units: Ssa, fewest: Size, finest: Size, found: Ssa | None = None) -> WorkShare:
    """Divide `units` of work, and return this workgroup's share.

    It takes `fewest` units to repay another worker, and a share of `finest` to repay another round. The host knows all
    three numbers, and none is 0. No share is empty, unless the kernel gives a smaller count of its own as `found`.
    """
    host = kernel.low.code
    workers = worker_count(kernel.low).min(units // fewest).max(1)
    smallest_shares = workers.compare("gt", 1).select(units // (workers * finest), 1)
    halvings = host.index(0)
    for power in range(1, _MOST_ROUNDS):
        halvings = smallest_shares.compare("ge", 2**power).select(host.index(power), halvings)

    total = found or kernel.size(units)
    width, last = map(kernel.size, (workers, halvings))
    round = kernel.workgroup(0) // width
    place = kernel.workgroup(0) % width
    left = total.call("arith.shrui", round)
    dealt = left - round.compare("lt", last).select(left // 2, 0)
    start, stop = (total - left + dealt * each // width for each in (place, place + 1))
    return WorkShare(start, stop, (halvings + 1) * workers)
