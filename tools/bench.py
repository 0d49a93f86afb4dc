"""Times the examples and a training step beside their peers, after checking that the two agree. Use an idle machine.

All run in float32 on the same number of threads, through their public Python calls. Each figure is a median.
"""

import argparse
import importlib
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

import dimc

EXAMPLES = Path(__file__).parent.parent / "examples"
MODELS = ["minilm", "smollm", "whisper", "training"]


def compile_example(name: str, output: Path, target: str, arch: str | None) -> None:
    options = [f"--target={target}", *([f"--arch={arch}"] if arch else [])]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "dimc", "compile", EXAMPLES / f"{name}.py", "-o", output, *options], check=True
    )
    print(f"{name}: compiled for {target} in {time.perf_counter() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="how often each side takes its turn")
    parser.add_argument("--arch", help="as for dimc compile")
    parser.add_argument("--check", choices=["cpu", "vulkan"], help="time nothing; compare results on this target")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no benchmark of {', '.join(unknown)}")
    print(f"{platform.machine()}, {arguments.threads} threads")
    for name in arguments.models or MODELS:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        rounds = arguments.rounds or benchmark.ROUNDS
        if name == "training":
            if arguments.check:
                benchmark.check(arguments.check, arguments.arch)
            else:
                benchmark.time(arguments.threads, rounds, arguments.arch)
            continue
        hf_hub_download(benchmark.REPOSITORY, "model.safetensors")  # Not part of the time.
        with tempfile.TemporaryDirectory() as folder:
            compile_example(name, Path(folder) / "model.vmfb", arguments.check or "cpu", arguments.arch)
            model = dimc.load(Path(folder) / "model.vmfb", threads=arguments.threads)
        if arguments.check:
            benchmark.check(model, thorough=arguments.check == "cpu")
        else:
            benchmark.time(model, arguments.threads, rounds)


if __name__ == "__main__":
    main()
