"""Models that come through `torch.export`: MiniLM beside its family, and ELECTRA, which has none, beside PyTorch."""

import sys
from functools import partial
from pathlib import Path

import cudasim
import numpy as np
import torch
import transformers

import dimc
from benchmarks.options import Options
from benchmarks.simulated import has_simulator, recorded
from benchmarks.timing import Rows, median_milliseconds, report, workloads

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-4


class Hidden(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"hidden": self.model(ids).last_hidden_state}


def exported(model: torch.nn.Module, path: Path) -> Path:
    time = torch.export.Dim("time", max=512)
    program = torch.export.export(
        Hidden(model.eval()), (torch.ones(1, 9, dtype=torch.int64),), dynamic_shapes=[{1: time}]
    )
    torch.export.save(program, path)
    return path


def hidden(function: dimc.Model, rows: Rows) -> np.ndarray:
    return function(ids=rows)["hidden"]


def require_close(ours: Rows, theirs: Rows) -> None:
    if (distance := max(np.abs(a - np.asarray(b)).max() for a, b in zip(ours, theirs, strict=True))) > TOLERANCE:
        sys.exit(f"the results are {distance:.1e} apart")


def beside_its_family(options: Options) -> None:
    file = exported(
        transformers.AutoModel.from_pretrained(MINILM, use_kernels=False), options.folder / "minilm-exported.pt2"
    )
    sources = {"encode": f"hf:{MINILM}", "forward": file}
    family, imported = (dimc.load(options.built(each), threads=options.threads)[name] for name, each in sources.items())
    times = {}
    for name, rows in workloads().items():
        require_close(imported(ids=rows).rows("hidden"), family(ids=rows).rows("hidden"))
        times[name] = median_milliseconds(
            [partial(hidden, each, rows) for each in (family, imported)], options.rounds or 7
        )
    report(["its family"], times)
    if has_simulator():
        for name, source in sources.items():
            call = partial(hidden, dimc.load(options.built(source, target="cuda"))[name], rows[:4])
            log: cudasim.Log = [recorded(call) for _ in range(2)][-1]
            print(f"{'imported' if source == file else 'family'}: {len(log.launches)} launches on CUDA")


@torch.inference_mode()
def padded(model: torch.nn.Module, rows: Rows) -> torch.Tensor:
    ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
    return model(ids, attention_mask=ids != 0).last_hidden_state


@torch.inference_mode()
def row_by_row(model: torch.nn.Module, rows: Rows) -> list[torch.Tensor]:
    return [model(torch.from_numpy(row)[None]).last_hidden_state[0] for row in rows]


def beside_pytorch(options: Options) -> None:
    """ELECTRA-small's shape, with random weights."""
    torch.manual_seed(0)
    model = transformers.ElectraModel(transformers.ElectraConfig())
    file = exported(model, options.folder / "electra.pt2")
    function = dimc.load(options.built(file), threads=options.threads).forward
    *_, (name, rows) = workloads().items()
    require_close(function(ids=rows).rows("hidden"), row_by_row(model, rows))
    calls = [partial(padded, model, rows), partial(row_by_row, model, rows), partial(hidden, function, rows)]
    report(["PyTorch padded", "PyTorch row by row"], {name: median_milliseconds(calls, options.rounds or 7)})


def time(options: Options) -> None:
    torch.set_num_threads(options.threads)
    beside_its_family(options)
    beside_pytorch(options)
