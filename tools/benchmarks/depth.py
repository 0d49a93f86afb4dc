"""How a checkpoint's compile time grows with its layers. They are small, so that writing weights takes no time."""

import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from benchmarks.gpu.checkpoints import CHECKPOINTS
from benchmarks.options import Options

DEPTHS = (20, 80)


def small_llama(options: Options, layers: int) -> Path:
    """Write a random Llama checkpoint with this many narrow layers, and return its folder."""
    small = CHECKPOINTS["llama-8b"].shrunk()
    folder = options.folder / f"llama-{layers}-layers"
    replace(small, config={**small.config, "num_hidden_layers": layers}).write(folder)
    return folder


def time(options: Options) -> None:
    def seconds(folder: Path) -> float:
        command = [sys.executable, "-m", "dimc", "compile", folder, "--no-cache", "-o", options.folder / "depth.vmfb"]
        start = perf_counter()
        subprocess.run(command, check=True)
        return perf_counter() - start

    folders = [small_llama(options, each) for each in DEPTHS]
    rounds = [[*map(seconds, folders)] for _ in range(options.rounds or 3)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for layers, each in zip(DEPTHS, times, strict=True):
        print(f"{layers} layers compile in {each:.1f} s ({each / times[0]:.2f}x)")
