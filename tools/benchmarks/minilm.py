"""MiniLM beside ONNX Runtime."""

import sys
from collections.abc import Callable, Mapping

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import dimc
from benchmarks.timing import Rows, median_milliseconds, report, token_rows, workloads

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 2e-4
ROUNDS = 15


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


def compare(model: dimc.Model, peer: Peer, batches: Mapping[str, Rows]) -> None:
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


def check(model: dimc.Model, thorough: bool) -> None:
    compare(model, Peer(threads=2), sweep() if thorough else {"3 short rows": token_rows([9, 1, 20])})


def time(model: dimc.Model, threads: int, rounds: int) -> None:
    compare(model, peer := Peer(threads), workloads())
    times = {
        name: median_milliseconds([peer.prepare(rows), lambda rows=rows: model.encode(ids=rows)], rounds)
        for name, rows in workloads().items()
    }
    report(f"ONNX Runtime {onnxruntime.__version__}", times)
