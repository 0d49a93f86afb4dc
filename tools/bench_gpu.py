"""Checks checkpoints of real shapes on a GPU, and times them beside PyTorch at its best. See docs/gpu-check.md."""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import bundle, running
from benchmarks.gpu.checkpoints import CHECKPOINTS
from benchmarks.gpu.settings import Job, Settings
from benchmarks.workloads import WORKLOADS

from dimc import DimcError

PROGRAMS = "programs"
ON_REQUEST = ("llama-8b", *WORKLOADS, PROGRAMS)
USUAL = [name for name in CHECKPOINTS if name not in ON_REQUEST]
PRECISIONS = ("float32", "float16", "bfloat16")
PEERS = ("compiled", "traced", "eager", "none")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"by default {', '.join(USUAL)}; on request {', '.join(ON_REQUEST)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    parser.add_argument("--target", choices=["cuda", "vulkan", "xla", "cpu"], default="cuda")
    parser.add_argument("--arch", help="as for dimc compile")
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="in place of each model's own")
    parser.add_argument("--peer", choices=PEERS, default=PEERS[0], help="how far PyTorch goes")
    parser.add_argument("--rounds", type=int, default=5, help="how often each side takes its turn")
    parser.add_argument("--keep", type=Path, help="a folder in which checkpoints and artifacts are kept and used again")
    parser.add_argument("--small", action="store_true", help="tiny models, short rows and few programs, for a trial")
    packing = parser.add_argument_group("for a machine without a network")
    packing.add_argument("--pack", type=Path, metavar="FILE", help="run nothing, and write a .tar.xz with IREE")
    packing.add_argument("--python", help="that machine's version of Python; by default 3.12")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in (*USUAL, *ON_REQUEST)]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join([*USUAL, *ON_REQUEST])}")
    if given.rounds < 1:
        parser.error("--rounds is at least 1")
    if given.pack and given.names:
        parser.error("--pack takes no NAME, since the other machine compiles the models")
    if given.python and not given.pack:
        parser.error("--python is an option of --pack")
    return given


def run(given: argparse.Namespace, folder: Path) -> None:
    settings = Settings(folder, given.target, given.arch, given.small, given.peer, given.rounds)
    jobs = [
        Job(name, precision, settings)
        for name in dict.fromkeys(given.names or USUAL)
        if name in CHECKPOINTS
        for precision in dict.fromkeys(given.precision or CHECKPOINTS[name].precisions)
    ]
    workloads = [name for name in dict.fromkeys(given.names) if name in WORKLOADS]
    if (jobs or workloads) and given.peer != "none" and not importlib.util.find_spec("torch"):
        raise DimcError("the peer needs PyTorch; install torch, or run dimc alone with --peer=none")
    folder.mkdir(parents=True, exist_ok=True)
    running.run(settings, jobs, workloads, PROGRAMS in given.names)


def main() -> None:
    given = arguments()
    try:
        if given.pack:
            bundle.pack(given.pack, given.python or "3.12")
            return
        with tempfile.TemporaryDirectory() as scratch:
            run(given, given.keep or Path(scratch))
    except (DimcError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
