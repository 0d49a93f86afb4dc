"""Checks random programs: compiled against the NumPy backend, and each row against itself alone.

With --stress, the programs are short, and get what ordinary ones rarely see: every dtype, rows of a million, skewed
batches and non-finite values. Their reference is plain NumPy in float64.

Programs are compiled in groups, each in a process of its own. A group that fails or crashes is tried again one program
at a time, and the seeds that still fail are listed. CUDA programs run on the simulator.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cudasim

GROUP = 20
CHECK = "from tests.support.random_programs import check_programs; check_programs({}, {!r}, **{})"
STRESS = "from tests.support.stress_programs import check_programs; check_programs({}, {!r})"
REASON = re.compile(r"^[ |]*(cudasim: .*|[\w.]*Error\b(?:.*\n){1,8})", re.MULTILINE)


def failures(seeds: range, target: str, options: dict[str, bool] | None) -> list[int]:
    """Without `options`, of stress programs."""
    command = [sys.executable, "-c", (STRESS if options is None else CHECK).format(seeds, target, options)]
    # The jobs fill the cores already.
    where = {"cwd": Path(__file__).parent.parent, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    finished = subprocess.run(command, capture_output=True, text=True, check=False, **where)
    if not finished.returncode:
        return []
    failed = [seed for seed in seeds if len(seeds) > 1 and failures(range(seed, seed + 1), target, options)]
    if not failed:
        reason = next(iter(REASON.findall(finished.stderr + "\n")), "").strip()
        print(f"seeds {list(seeds)} ended with status {finished.returncode}: {reason}\n", flush=True)
    return failed or list(seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu", choices=["cpu", "vulkan", "cuda", "xla"])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--gradients", action="store_true", help="check the programs' gradients instead")
    parser.add_argument("--sharded", action="store_true", help="give each group a random mesh and layout")
    parser.add_argument("--stress", action="store_true", help="check programs under extreme sizes, types and values")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.stress and (arguments.gradients or arguments.sharded):
        parser.error("--stress takes neither --gradients nor --sharded")
    if arguments.target == "cuda":
        cudasim.install()
    seeds = range(arguments.first, arguments.first + arguments.count)
    # The layouts that suit many programs at once are few.
    size = 4 if arguments.sharded else GROUP
    options = None if arguments.stress else {"gradients": arguments.gradients, "sharded": arguments.sharded}
    groups = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failed = [
            seed
            for found in pool.map(lambda group: failures(group, arguments.target, options), groups)
            for seed in found
        ]
    print(f"{len(seeds) - len(failed)} of {len(seeds)} programs hold on {arguments.target}; failing seeds: {failed}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
