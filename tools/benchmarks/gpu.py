"""MiniLM on a GPU beside PyTorch eager. Building needs the compiler, and running only the runtime.

The weights are random numbers that repeat, so the artifacts pack small enough to carry. Both sides use float32 without
TF32, and each call takes its ids from the host and brings its results back.
"""

import lzma
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

import dimc
from benchmarks.options import EXAMPLES
from benchmarks.timing import Rows, median_milliseconds, report, workloads

TOLERANCE = 2e-4
PERIOD = 10007


def peer_model() -> torch.nn.Module:
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    model, generator = transformers.BertModel(transformers.BertConfig(**shape)), np.random.default_rng(0)
    for name, parameter in sorted(model.state_dict().items()):
        mean = 1 if name.endswith("LayerNorm.weight") else 0
        parameter.copy_(torch.from_numpy(np.resize(generator.normal(mean, 0.03, PERIOD), parameter.shape)))
    return model.eval()


def packed_path(folder: Path, target: str) -> Path:
    return folder / f"minilm.{target}.xz"


def build(folder: Path, target: str, arch: str | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        weights, artifact = Path(name) / "model.safetensors", Path(name) / "minilm.vmfb"
        safetensors.torch.save_file(peer_model().state_dict(), weights)
        dimc.compile(EXAMPLES / "minilm.py", target=target, arch=arch, weights=weights).save(artifact)
        packed_path(folder, target).write_bytes(lzma.compress(artifact.read_bytes(), preset=1))


def peer_call(model: torch.nn.Module, device: str, rows: Rows) -> Callable[[], np.ndarray]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(row).long() for row in rows], batch_first=True)
    mask = ids > 0
    return torch.inference_mode(lambda: model(ids.to(device), mask.to(device)).last_hidden_state.cpu().numpy())


def run(folder: Path, target: str, rounds: int) -> None:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(lzma.decompress(packed_path(folder, target).read_bytes()))
        model = dimc.load(file.name)
    device, where = ("cuda", torch.cuda.get_device_name()) if torch.cuda.is_available() else ("cpu", "the CPU")
    peer, times = peer_model().to(device), {}
    for name, rows in workloads().items():
        theirs = peer_call(peer, device, rows)
        for ours, expected in zip(model.encode(ids=rows).rows("hidden"), theirs(), strict=True):
            np.testing.assert_allclose(ours, expected[: len(ours)], rtol=0, atol=TOLERANCE, err_msg=name)
        times[name] = median_milliseconds([theirs, lambda rows=rows: dict(model.encode(ids=rows))], rounds)
    print(f"\n{target}, {rounds} rounds")
    report([f"PyTorch {torch.__version__} on {where}"], times)
