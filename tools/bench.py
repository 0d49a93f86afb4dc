"""Times MiniLM in dimc beside ONNX Runtime, after checking that the two agree.

Both run in float32 on the same number of threads, through their public Python calls. They take turns in short rounds,
so that a change in the machine's speed reaches both, and each figure is the median of all rounds. Use an idle machine.
"""

import argparse
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from rich import box
from rich.console import Console
from rich.table import Table

import dimc

EXAMPLE = Path(__file__).parent.parent / "examples" / "minilm.py"
TOLERANCE = 2e-4
# ONNX Runtime's threads spin for a while after a call, and would take a core from whoever is next.
PAUSE_SECONDS = 0.15
ROUND_SECONDS = 0.2

Rows = Sequence[np.ndarray]


def token_rows(lengths: Sequence[int]) -> Rows:
    generator = np.random.default_rng(0)
    return [generator.integers(1000, 30000, length, dtype=np.int32) for length in lengths]


def workloads() -> dict[str, Rows]:
    dense = {f"{rows}x{length}": [length] * rows for rows, length in [(1, 16), (1, 128), (8, 128), (1, 512)]}
    ragged = [128, *np.linspace(8, 103, 31).round().astype(int)]
    name = f"32 ragged rows, {sum(ragged) / (32 * 128):.0%} full"
    return {name: token_rows(lengths) for name, lengths in (dense | {name: ragged}).items()}


class Peer:
    def __init__(self, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def prepare(self, rows: Rows) -> Callable[[], np.ndarray]:
        """A call on the padded batch. Padding and pooling stay outside the peer's time, but are inside dimc's."""
        lengths = np.array([len(row) for row in rows])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate(rows)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        return lambda: self.session.run(None, feed)[0]

    def largest_difference(self, rows: Rows, result: dimc.Result) -> float:
        hidden = [padded[: len(row)] for padded, row in zip(self.prepare(rows)(), rows, strict=True)]
        means = np.stack([row.mean(axis=0) for row in hidden])
        expected = [*hidden, means / np.linalg.norm(means, axis=1, keepdims=True)]
        pairs = zip([*result.rows("hidden"), result["embedding"]], expected, strict=True)
        return float(np.max([np.abs(ours - theirs).max() for ours, theirs in pairs]))


def median_milliseconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            call()  # Refills the caches.
            deadline = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                samples[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(times) for name, times in samples.items()}


def compile_example(output: Path, target: str, arch: str | None) -> None:
    hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")  # Not part of the time.
    options = [f"--target={target}", *([f"--arch={arch}"] if arch else [])]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dimc", "compile", EXAMPLE, "-o", output, *options], check=True)
    print(f"compiled for {target} in {time.perf_counter() - start:.1f} s")


def check(model: dimc.Model, peer: Peer, batches: Mapping[str, Rows]) -> None:
    differences = {name: peer.largest_difference(rows, model.encode(ids=rows)) for name, rows in batches.items()}
    print(f"largest difference from ONNX Runtime in {len(batches)} batches: {np.max([*differences.values()]):.1e}")
    if failed := [name for name, difference in differences.items() if not difference <= TOLERANCE]:
        sys.exit(f"error: {', '.join(failed)} differ by more than {TOLERANCE}")


def sweep() -> dict[str, Rows]:
    """From 1 to 64 rows of 1 to 512 tokens: the corners, sizes around the kernels' blocks, and random batches."""
    generator = np.random.default_rng(1)
    batches = [[length] for length in (1, 2, 7, 31, 32, 33, 63, 64, 65, 95, 97, 127, 129, 511, 512)]
    batches += [[1] * 64, [512] * 64, [512, *[1] * 63]]
    batches += [generator.integers(1, 513, rows).tolist() for rows in (2, 3, 5, 17, 33, 64)]
    return {f"{len(lengths)} rows of up to {max(lengths)}": token_rows(lengths) for lengths in batches}


def benchmark(model: dimc.Model, peer: Peer, threads: int, rounds: int) -> None:
    print(f"{platform.machine()}, {threads} threads, ONNX Runtime {onnxruntime.__version__}, {rounds} rounds")
    table = Table("batch", "ONNX Runtime, ms", "dimc, ms", "speed-up", box=box.MARKDOWN)
    for name, rows in workloads().items():
        calls = {"peer": peer.prepare(rows), "dimc": lambda rows=rows: model.encode(ids=rows)}
        theirs, ours = median_milliseconds(calls, rounds).values()
        table.add_row(name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x")
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--arch", help="as for dimc compile")
    parser.add_argument("--check", choices=["cpu", "vulkan"], help="time nothing; compare results on this target")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder) / "minilm.vmfb"
        compile_example(artifact, arguments.check or "cpu", arguments.arch)
        model, peer = dimc.load(artifact, threads=arguments.threads), Peer(arguments.threads)
    if arguments.check:
        check(model, peer, sweep() if arguments.check == "cpu" else {"3 short rows": token_rows([9, 1, 20])})
    else:
        check(model, peer, workloads())
        benchmark(model, peer, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
