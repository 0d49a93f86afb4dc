#!/usr/bin/env python3
"""Sums a CUDASIM_LOG by kernel, with a rough ESTIMATE of the time on an H100 SXM. Nothing here is a measurement.

A launch is taken to cost 3 us, plus the largest of these times:
  issue    its PTX instructions, at 4 per cycle on each multiprocessor
  l1       the sectors that it requests, at 4 per cycle on each multiprocessor
  l2       the sectors that it stores, or loads and misses in a 128 KB cache per block, at 5.5 TB/s
  tensor   its tensor-core FLOPs, at 600 TFLOP/s (tf32: 300), which is about what large tiles reach
  latency  the instructions of its longest warp, at 4 cycles each
There are 132 multiprocessors at 1.755 GHz, and a grid with fewer blocks uses fewer. A copy or fill costs 3 us plus its
bytes at 25 GB/s across the bus or 1.5 TB/s within the device, and a wait by the host costs 10 us. Nothing overlaps.

Left out, all of which slow a real GPU: DRAM, the latency of loads, occupancy, spills, bank conflicts, instructions that
expand (division), page faults in managed memory, and the host's own work. Also left out: what ptxas optimises away.
"""

import argparse
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Event = dict[str, Any]

CYCLES_PER_US = 1755
MULTIPROCESSORS = 132
LAUNCH_US = 3
WAIT_US = 10
_COUNTS = ("warp_instructions", "fp32_flops", "tensor_flops", "load_sectors", "store_sectors")
_HOST_PLACES = {"host", "pinned", "write-combined", "registered"}
_HEADER = "   est. us bound   launches    M instr    M FLOPs   M tensor  M sectors sectors/FLOP  kernel"


@dataclass
class Log:
    """What the device did, in order. README.md lists the fields of each event."""

    events: list[Event]

    def of(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["event"] in kinds]

    @property
    def launches(self) -> list[Event]:
        return self.of("launch")

    @property
    def graphs(self) -> list[Event]:
        return self.of("graph")

    @property
    def transfers(self) -> list[Event]:
        return self.of("copy", "fill")

    @property
    def allocations(self) -> list[Event]:
        return self.of("allocate")

    @property
    def waits(self) -> int:
        return len(self.of("sync"))

    @property
    def estimated_kernel_ms(self) -> float:
        return sum(map(launch_us, self.launches)) / 1e3

    @property
    def estimated_ms(self) -> float:
        """With the transfers and the waits."""
        return self.estimated_kernel_ms + (sum(map(_transfer_us, self.transfers)) + self.waits * WAIT_US) / 1e3

    def report(self, top: int = 20) -> str:
        """A table of the `top` costliest kernels, and the totals."""
        kernels = defaultdict(list)
        for launch in self.launches:
            kernels[launch["kernel"]].append(launch)
        costliest = sorted(kernels, key=lambda name: -sum(map(launch_us, kernels[name])))[:top]
        lines = [_HEADER, *(_row(name, kernels[name], _main_bound(kernels[name])) for name in costliest)]
        lines.append(_row(f"all {len(kernels)} kernels", self.launches, ""))
        lines.append(
            f"{self.waits} waits by the host, {len(self.transfers)} copies and fills, "
            f"{len(self.allocations)} allocations"
        )
        if sampled := sum(launch["blocks_run"] < math.prod(launch["grid"]) for launch in self.launches):
            lines.append(f"The counts of {sampled} launches are scaled up from a sample.")
        lines.append(
            f"Estimate for an H100, not a measurement: {self.estimated_ms:.3g} ms, "
            f"of which kernels {self.estimated_kernel_ms:.3g} ms"
        )
        return "\n".join(lines)


def read_events(lines: Iterable[str]) -> list[Event]:
    return [json.loads(line) for line in lines]


def launch_us(launch: Event) -> float:
    return LAUNCH_US + max(_bounds(launch).values())


def needed_us(launch: Event) -> float:
    """What the launch would take if a whole GPU did only its arithmetic, and moved only the bytes that it uses."""
    loaded = min(32 * launch["load_sectors"] - launch["unused_load_bytes"], 32 * launch["missed_sectors"])
    stored = 32 * launch["store_sectors"] - launch["unused_store_bytes"]
    arithmetic = launch["fp32_flops"] / 59e6 + (launch["tensor_flops"] + launch["tf32_flops"]) / 600e6
    return LAUNCH_US + max((loaded + stored) / 5.5e6, arithmetic)


def _bounds(launch: Event) -> dict[str, float]:
    """In microseconds."""
    used = min(math.prod(launch["grid"]), MULTIPROCESSORS)
    return {
        "issue": launch["warp_instructions"] / (4 * used * CYCLES_PER_US),
        "l1": (launch["load_sectors"] + launch["store_sectors"]) / (4 * used * CYCLES_PER_US),
        "l2": (launch["missed_sectors"] + launch["store_sectors"]) * 32 / 5.5e6,
        "tensor": (launch["tensor_flops"] + launch["tf32_flops"]) / (600e6 * used / MULTIPROCESSORS),
        "latency": launch["longest_warp"] * 4 / CYCLES_PER_US,
    }


def _transfer_us(event: Event) -> float:
    crosses_bus = {event.get("from"), event.get("to")} & _HOST_PLACES
    return LAUNCH_US + event["bytes"] / (25e3 if crosses_bus else 1.5e6)


def _main_bound(launches: list[Event]) -> str:
    shares: dict[str, float] = defaultdict(float)
    for launch in launches:
        bound, time = max(_bounds(launch).items(), key=lambda pair: pair[1])
        shares[bound if time > LAUNCH_US else "launch"] += launch_us(launch)
    return max(shares, key=shares.__getitem__)


def _row(name: str, launches: list[Event], bound: str) -> str:
    total = Counter({key: sum(launch[key] for launch in launches) for key in _COUNTS})
    flops = total["fp32_flops"] + total["tensor_flops"]
    sectors = total["load_sectors"] + total["store_sectors"]
    counts = (total["warp_instructions"], total["fp32_flops"], total["tensor_flops"], sectors)
    figures = "".join(f"{count / 1e6:11.2f}" for count in counts)
    ratio = f"{sectors / flops:.2g}" if flops else "-"
    return f"{sum(map(launch_us, launches)):10.1f} {bound:8}{len(launches):8}{figures}{ratio:>13}  {name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=argparse.FileType())
    parser.add_argument("--top", type=int, default=20, help="how many kernels to list")
    arguments = parser.parse_args()
    print(Log(read_events(arguments.log)).report(arguments.top))


if __name__ == "__main__":
    main()
