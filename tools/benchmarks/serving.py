"""The batcher beside direct calls, the fixed costs of a call and of a start, and a long run from many threads."""

import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

import dimc
import dimc.frontend as rf
from benchmarks.options import Options
from benchmarks.timing import Rows, median_milliseconds, process_kibibytes, token_rows

CLIENTS = 32
REQUESTS = 10
CALLS = 100_000
batch = rf.Dim(name="batch")
feat = rf.Dim(8, name="feat")
steps = rf.Dim(name="steps", over=batch)
layer = rf.Linear(feat, feat)
WEIGHTS = {"weight": np.random.default_rng(0).normal(size=(8, 8)), "bias": np.ones(8)}


@dimc.export({"x": dimc.Spec([batch, feat], "float32")}, model=layer)
def trivial(x: rf.Tensor) -> rf.Tensor:
    return x + 1


@dimc.export({"x": dimc.Spec([batch, steps, feat], "float32")}, model=layer)
def pooled(x: rf.Tensor) -> rf.Tensor:
    return rf.reduce_sum(rf.tanh(layer(x)), axis=steps)


def seconds(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def check(options: Options) -> None:
    model = dimc.load(options.compile(pooled, weights=WEIGHTS), threads=options.threads)

    def client(seed: int) -> None:
        generator = np.random.default_rng(seed)
        for _ in range(CALLS // 80):
            rows = [
                generator.standard_normal((n, 8), np.float32)
                for n in generator.integers(0, 60, generator.integers(1, 6))
            ]
            expected = [np.tanh(row @ WEIGHTS["weight"] + 1).sum(0) for row in rows]
            if np.abs((batcher if seed % 2 else model.pooled)(x=rows)["output"] - expected).max() > 1e-3:
                sys.exit("error: a result is wrong")

    sizes = []
    with dimc.Batcher(model.pooled, max_delay=0) as batcher, ThreadPoolExecutor(8) as pool:
        for first in range(0, 80, 8):
            list(pool.map(client, range(first, first + 8)))
            sizes.append(process_kibibytes("VmRSS") / 1024)
    print(f"{CALLS} calls from 8 threads were right; MB after each tenth: {' '.join(f'{each:.1f}' for each in sizes)}")


def time(options: Options) -> None:
    small = dimc.load(options.compile(trivial, weights=WEIGHTS), threads=options.threads)
    x = np.ones((2, 8), np.float32)
    call = statistics.median(seconds(lambda: small.trivial(x=x)["output"]) for _ in range(20_000))
    script = f"import dimc; dimc.load({str(options.example('minilm'))!r}).encode(ids=[[101, 7592, 102]])['embedding']"
    start = statistics.median(
        seconds(lambda: subprocess.run([sys.executable, "-c", script], check=True)) for _ in range(5)
    )
    print(f"a trivial call takes {call * 1e6:.0f} µs; a fresh process loads MiniLM and answers in {start:.2f} s")

    model = dimc.load(options.example("minilm"), threads=options.threads)
    generator = np.random.default_rng(0)
    sentences = [token_rows(generator.integers(8, 40, REQUESTS)) for _ in range(CLIENTS)]
    latencies: list[float] = []

    def direct() -> None:
        for rows in zip(*sentences, strict=True):
            dict(model.encode(ids=rows))

    def client(rows: Rows) -> None:
        latencies.extend(seconds(lambda row=row: dict(batcher(ids=[row]))) for row in rows)

    with dimc.Batcher(model.encode) as batcher, ThreadPoolExecutor(CLIENTS) as pool:
        theirs, ours = median_milliseconds([direct, lambda: list(pool.map(client, sentences))], options.rounds or 5)
    tokens = sum(map(len, itertools.chain(*sentences)))
    (median, slowest) = np.percentile(latencies, [50, 99]) * 1000
    print(f"direct calls of {CLIENTS} sentences: {tokens / theirs * 1000:.0f} tokens/s")
    print(f"{CLIENTS} clients of the batcher: {tokens / ours * 1000:.0f} tokens/s ({theirs / ours:.0%})", end=", ")
    print(f"median latency {median:.0f} ms, 99th percentile {slowest:.0f} ms")
