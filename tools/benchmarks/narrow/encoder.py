"""MiniLM, and DistilBERT which was not used for tuning, beside ONNX Runtime, OpenVINO and PyTorch."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

import dimc
from benchmarks import distilbert, distilbert_model, minilm
from benchmarks.narrow import texts
from benchmarks.onnx_peers import ONNX_RUNTIME, OPEN_VINO, Peer, onnx_runtime, open_vino, padded_call, row_by_row_call
from benchmarks.options import Options
from benchmarks.timing import Rows, median_milliseconds, report, token_rows, workloads

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SHAPES = [(1, 21), (1, 119), (7, 133), (1, 497)]
_LEAST_COSINE = {"w8a8": 0.995, "bfloat16": 0.9999}


def in_int8(exported: Path, path: Path, heads: int, width: int) -> Path:
    """Fused by the transformer optimiser, and then quantised dynamically."""
    if not path.exists():
        fused = path.with_suffix(".fused.onnx")
        optimize_model(str(exported), "bert", heads, width, opt_level=0).save_model_to_file(str(fused))
        types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(fused, path, weight_type=QuantType.QInt8, extra_options=types)
    return path


def pytorch(repository: str, threads: int) -> dict[str, Peer]:
    """PyTorch eager in bfloat16, or in float32 on a CPU for which it has no fast kernels of that type."""
    torch.set_num_threads(threads)
    dtype = "bfloat16" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else "float32"
    model = transformers.AutoModel.from_pretrained(repository, dtype=dtype, use_kernels=False)

    @torch.inference_mode()
    def call(feed: Mapping[str, np.ndarray]) -> np.ndarray:
        ids, mask = (torch.from_numpy(feed[name]) for name in ("input_ids", "attention_mask"))
        return model(ids, attention_mask=mask).last_hidden_state.float().numpy()

    return {f"PyTorch in {dtype}": call}


def least_cosine(embeddings: Sequence[np.ndarray], exact: np.ndarray) -> float:
    return float(((embeddings * exact).sum(1) / np.linalg.norm(embeddings, axis=1)).min())


def compare(options: Options, source: str | Path, mode: str, peers: Mapping[str, Peer], sentences: Rows) -> None:
    changes = {"quantize": None, "precision": mode} if mode == "bfloat16" else {"quantize": mode}
    model = dimc.load(options.example(source, **changes), threads=options.threads)
    in_float32 = dimc.load(options.example(source, quantize=None), threads=options.threads)
    exact = in_float32.encode(ids=sentences)["embedding"]
    cosines = {"dimc": least_cosine(model.encode(ids=sentences)["embedding"], exact)}
    for name, peer in peers.items():
        cosines[name] = least_cosine([each[0].mean(0) for each in row_by_row_call(peer, sentences)()], exact)
    figures = ", ".join(f"{name} {cosine:.5f}" for name, cosine in cosines.items())
    print(f"{Path(source).stem} in {mode}, least cosine to float32 of {len(sentences)} paragraphs: {figures}")
    if not cosines["dimc"] >= _LEAST_COSINE[mode]:
        sys.exit(f"error: that is less than {_LEAST_COSINE[mode]}")
    *_, (ragged_name, ragged) = workloads().items()
    work = {f"{rows}x{length}": token_rows([length] * rows) for rows, length in _SHAPES} | {ragged_name: ragged}
    times = {}
    gains = []
    for name, rows in work.items():
        calls = [call(peer, rows) for peer in peers.values() for call in (padded_call, row_by_row_call)]
        calls += [minilm.ours(each, rows) for each in (model, in_float32)]
        *times[name], wide = median_milliseconds(calls, options.rounds or 4)
        gains.append(f"{wide / times[name][-1]:.2f}x")
    report([each for name in peers for each in (name, "row by row")], times)
    print(f"speed-up over dimc in float32: {', '.join(gains)}")


def time(options: Options) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MINILM)
    sentences = [*map(np.array, tokenizer(texts.paragraphs()[::6], truncation=True).input_ids)]
    for source, repository, exported, width in [
        ("minilm", _MINILM, minilm.exported(), 384),
        (Path(distilbert_model.__file__), distilbert_model.REPOSITORY, distilbert.exported(options.folder), 768),
    ]:
        quantized = in_int8(exported, options.folder / f"{Path(source).stem}-int8.onnx", 12, width)
        compare(
            options, source, "w8a8", {f"{ONNX_RUNTIME} in int8": onnx_runtime(quantized, options.threads)}, sentences
        )
        if not options.quantize:
            peers = {f"{OPEN_VINO} as it comes": open_vino(exported, options.threads, precision=None)}
            compare(options, source, "bfloat16", peers | pytorch(repository, options.threads), sentences)
