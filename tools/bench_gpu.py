"""Checks dimc's results on a GPU, and then times an encoder and a decoder beside PyTorch eager and torch.compile.

python tools/bench_gpu.py build FOLDER   # with the compiler
python FOLDER                            # with the GPU and PyTorch; the same as: bench_gpu.py run FOLDER
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.gpu.contents import INDEX, PARTS, PRECISIONS

from dimc import DimcError

TARGETS = ("cuda", "vulkan", "xla")
USUAL_TARGETS = TARGETS[:2]  # For xla, the other machine needs JAX too.
COMPILE_MODES = ("reduce-overhead", "max-autotune", "default", "trace-only", "none")


def some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [each for each in text.split(",") if each not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return [*dict.fromkeys(text.split(","))]

    return parse


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", type=some_of(TARGETS), help="by default cuda,vulkan, or all that were built")
    parser.add_argument("--only", type=some_of(PARTS), default=PARTS, help=f"some of {','.join(PARTS)}")
    parser.add_argument("--precisions", type=some_of(PRECISIONS), help="by default float32,float16, or all built")
    building = parser.add_argument_group("build")
    building.add_argument("--arch", help="as for dimc compile, with one target")
    building.add_argument("--small", action="store_true", help="one layer, short rows and few programs, for a trial")
    building.add_argument("--wheels", metavar="PYTHON", help="add IREE's runtime for this Python version, such as 3.12")
    running = parser.add_argument_group("run")
    running.add_argument("--rounds", type=int, default=5, help="how often each side takes its turn")
    running.add_argument("--compile-mode", choices=COMPILE_MODES, default=COMPILE_MODES[0], help="of torch.compile")
    running.add_argument("--tf32", action="store_true", help="let PyTorch round float32 operands to TF32")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds is at least 1")
    if given.action == "run" and (given.arch or given.small or given.wheels):
        parser.error("--arch, --small and --wheels are options of build")
    if given.arch and len(given.targets or USUAL_TARGETS) > 1:
        parser.error("--arch needs --targets with one target")
    return given


def build(given: argparse.Namespace) -> None:
    from benchmarks.gpu import building

    if given.wheels:
        building.add_wheels(given.folder, given.wheels)
    for target in given.targets or USUAL_TARGETS:
        building.build(given.folder, target, given.arch, given.only, given.precisions or PRECISIONS[:2], given.small)
    building.check_size(given.folder)


def run(given: argparse.Namespace) -> None:
    targets = given.targets or [each for each in TARGETS if (given.folder / each / INDEX).exists()]
    if not targets:
        raise DimcError(f"{given.folder} is no bundle; make one with bench_gpu.py build")
    from benchmarks.gpu import running

    settings = running.Settings(
        given.only, given.precisions or PRECISIONS, given.rounds, given.compile_mode, given.tf32
    )
    running.run_all(given.folder, targets, settings)


def main() -> None:
    given = arguments()
    try:
        (build if given.action == "build" else run)(given)
    except DimcError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
