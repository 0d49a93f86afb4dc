"""An encoder that was not used for tuning, beside ONNX Runtime."""

from pathlib import Path

import torch
import transformers

import dimc
from benchmarks import distilbert_model
from benchmarks.minilm import compare, ours
from benchmarks.onnx_peers import ONNX_RUNTIME, onnx_runtime, padded_call
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report, token_rows, workloads


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(distilbert_model.REPOSITORY, attn_implementation="eager")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(ids, (1.0 - mask[:, None, None].float()) * -1e30).last_hidden_state


def exported(folder: Path) -> Path:
    ids = torch.ones((2, 8), dtype=torch.int64)
    names = ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "time"} for name in names}
    if not (path := folder / "distilbert.onnx").exists():
        torch.onnx.export(Encoder().eval(), (ids, ids), path, input_names=names, dynamic_axes=axes, dynamo=False)
    return path


def check(options: Options) -> None:
    model = dimc.load(options.example(Path(distilbert_model.__file__)))
    compare(model, {"3 short rows": token_rows([9, 1, 20])}, exported(options.folder))


def time(options: Options) -> None:
    model = dimc.load(options.example(Path(distilbert_model.__file__)), threads=options.threads)
    onnx = exported(options.folder)
    compare(model, workloads(), onnx)
    peer = onnx_runtime(onnx, options.threads)
    rounds = options.rounds or 3
    times = {
        name: median_milliseconds([padded_call(peer, rows), ours(model, rows)], rounds)
        for name, rows in workloads().items()
    }
    report([ONNX_RUNTIME], times)
