"""A text encoder in ONNX Runtime and in OpenVINO."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.timing import Rows

sys.modules["openvino_telemetry"] = None  # Else importing OpenVINO would report its use over the network.
import openvino  # noqa: E402

Peer = Callable[[Mapping[str, np.ndarray]], np.ndarray]
ONNX_RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"
OPEN_VINO = f"OpenVINO {openvino.__version__.partition('-')[0]}"


def onnx_runtime(path: Path, threads: int) -> Peer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda feed: session.run(None, {name: feed[name] for name in names})[0]


def open_vino(path: Path, threads: int, precision: str | None = "f32") -> Peer:
    """Without a precision, it takes bfloat16 if the CPU has instructions for it."""
    options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    if precision:
        options["INFERENCE_PRECISION_HINT"] = precision
    compiled = openvino.Core().compile_model(str(path), "CPU", options)
    request = compiled.create_infer_request()
    names = [each.any_name for each in compiled.inputs]
    return lambda feed: request.infer({name: feed[name] for name in names})[0]


PEERS = {ONNX_RUNTIME: onnx_runtime, OPEN_VINO: open_vino}


def padded_call(peer: Peer, rows: Rows) -> Callable[[], np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    ids = np.zeros_like(mask)
    ids[mask == 1] = np.concatenate(rows)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return lambda: peer(feed)


def row_by_row_call(peer: Peer, rows: Rows) -> Callable[[], list[np.ndarray]]:
    calls = [padded_call(peer, [row]) for row in rows]
    return lambda: [call() for call in calls]
