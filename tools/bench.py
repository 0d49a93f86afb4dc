"""Times dimc beside its peers, after checking that they agree. Use an idle machine.

All run on the same number of threads, through their public Python calls. Each figure is a median.
`simulated` and `cliffs` time nothing: they print the counts and estimates of the CUDA simulator.
`host` times the host's part of a decode step there.
"""

import argparse
import importlib
import platform
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks.options import Options
from benchmarks.workloads import WORKLOADS

from dimc.support.host import cpu_features

DOT_PRODUCT_FEATURES = ["AVX2", "AVXVNNI", "AVX512BW", "AVX512VNNI", "AVX512BF16", "AMXBF16", "ASIMDDP"]
BENCHMARKS = [
    "minilm",
    "distilbert",
    "conformer",
    "whisper",
    "smollm",
    "sampling",
    "experts",
    "t5",
    "wav2vec2",
    "resnet",
    "imported",
    "narrow.encoder",
    "narrow.decoder",
    "narrow.speech",
    "narrow.fp8",
    "training",
    "sharding",
    "serving",
    "embeddings",
    "streaming",
    "scheduler",
    "agents",
    "subtitles",
    "scaling",
    "depth",
    "skewed",
    "int8",
    "simulated",
    "cliffs",
    "host",
]


def counts(text: str) -> list[int]:
    return [*map(int, text.split(","))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--threads", type=counts, default=[2], metavar="N,...", help="everything is timed with each")
    parser.add_argument("--rounds", type=int, help="how often each side takes its turn")
    parser.add_argument("--arch", help="as for dimc compile")
    parser.add_argument("--quantize", choices=["int8", "w8a8", "int4"], help="for the decoders, on both sides")
    parser.add_argument("--check", choices=["cpu", "vulkan"], help="time nothing; compare results on this target")
    parser.add_argument("--keep", type=Path, help="a folder in which artifacts are kept, and used again")
    simulated = parser.add_argument_group("on the simulator")
    simulated.add_argument("--work", choices=["minilm", *WORKLOADS], action="append", default=[], help="by default all")
    simulated.add_argument("--kernels", type=int, default=0, metavar="N", help="list each one's N costliest kernels")
    simulated.add_argument("--layers", type=int, help="in place of a model's own number")
    simulated.add_argument("--steps", type=int, help="in place of a loop's own number")
    simulated.add_argument("--source", action="append", default=[], metavar="FILE", help="for cliffs; by default all")
    given = parser.parse_args()
    if unknown := set(given.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark of {', '.join(unknown)}")
    extensions = [name for name in DOT_PRODUCT_FEATURES if name in cpu_features()]
    print(f"{platform.machine()} with {', '.join(extensions) or 'no dot products'}")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := given.keep or Path(scratch)).mkdir(exist_ok=True)
        options = Options(folder, given.check or "cpu", given.arch, given.quantize, given.threads[0], given.rounds)
        options = replace(options, work=given.work, kernels=given.kernels, layers=given.layers, steps=given.steps)
        options = replace(options, sources=given.source)
        for name, threads in product(given.names or BENCHMARKS, given.threads):
            if run := getattr(importlib.import_module(f"benchmarks.{name}"), "check" if given.check else "time", None):
                print(f"\n{name}, {threads} threads", flush=True)
                run(replace(options, threads=threads))


if __name__ == "__main__":
    main()
