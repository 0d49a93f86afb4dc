"""`bench.py --gpu` for several targets at once: `build` them here, and `run` them where the GPU is."""

import argparse
from pathlib import Path

from benchmarks import gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", default="cuda,vulkan", type=lambda text: text.split(","))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for target in given.targets:
        if given.action == "build":
            gpu.build(given.folder, target)
        else:
            gpu.run(given.folder, target, given.rounds)


if __name__ == "__main__":
    main()
