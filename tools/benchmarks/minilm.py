"""MiniLM beside ONNX Runtime and OpenVINO."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import dimc
from benchmarks.onnx_peers import ONNX_RUNTIME, PEERS, padded_call, row_by_row_call
from benchmarks.options import Options
from benchmarks.timing import Rows, median_milliseconds, report, report_memory, token_rows, workloads

TOLERANCE = 2e-4


def exported() -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def compare(model: dimc.Model, batches: Mapping[str, Rows], onnx: Path) -> None:
    peer = PEERS[ONNX_RUNTIME](onnx, 2)
    differences = {}
    for name, rows in batches.items():
        result = model.encode(ids=rows)
        hidden = padded_call(peer, rows)()
        expected = [padded[: len(row)] for padded, row in zip(hidden, rows, strict=True)]
        means = np.stack([row.mean(axis=0) for row in expected])
        expected.append(means / np.linalg.norm(means, axis=1, keepdims=True))
        pairs = zip([*result.rows("hidden"), result["embedding"]], expected, strict=True)
        differences[name] = np.max([np.abs(ours - theirs).max() for ours, theirs in pairs])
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


def check(options: Options) -> None:
    batches = sweep() if options.target == "cpu" else {"3 short rows": token_rows([9, 1, 20])}
    compare(dimc.load(options.example("minilm")), batches, exported())


def ours(model: dimc.Model, rows: Rows) -> Callable[[], object]:
    """Padding and pooling are inside dimc's time, and outside the peers'."""
    return lambda: dict(model.encode(ids=rows))


def every_workload(side: str, path: Path, threads: int) -> Callable[[], object]:
    model = dimc.load(path, threads=threads) if side == "dimc" else PEERS[side](path, threads)
    calls = [(ours if side == "dimc" else padded_call)(model, rows) for rows in workloads().values()]
    return lambda: [call() is None for call in calls]


def time(options: Options) -> None:
    artifact = options.example("minilm")
    rounds = options.rounds or 10
    paths = dict.fromkeys(PEERS, exported()) | {"dimc": artifact}
    report_memory({side: partial(every_workload, side, path, options.threads) for side, path in paths.items()})
    model = dimc.load(artifact, threads=options.threads)
    peers = [load(exported(), options.threads) for load in PEERS.values()]
    compare(model, workloads(), exported())
    work = [(name, rows, padded_call) for name, rows in workloads().items()]
    work.append(("the same, peers row by row", work[-1][1], row_by_row_call))
    times = {
        name: median_milliseconds([*(call(peer, rows) for peer in peers), ours(model, rows)], rounds)
        for name, rows, call in work
    }
    report([*PEERS], times)
