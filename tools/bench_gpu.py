"""Times MiniLM on a GPU beside PyTorch eager, after checking that the two agree.

    python tools/bench_gpu.py build FOLDER      # here, with the compiler
    python tools/bench_gpu.py run FOLDER        # there, with the runtime, PyTorch and transformers

The weights are random numbers that repeat, so the artifacts pack small enough to carry. Both sides use float32 without
TF32, and each call takes its ids from the host and brings its results back.
"""

import argparse
import lzma
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from benchmarks.timing import Rows, median_milliseconds, report, workloads

import dimc

EXAMPLE = Path(__file__).parent.parent / "examples" / "minilm.py"
TOLERANCE = 2e-4
PERIOD = 10007


def peer_model() -> torch.nn.Module:
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    model, generator = transformers.BertModel(transformers.BertConfig(**shape)), np.random.default_rng(0)
    for name, parameter in sorted(model.state_dict().items()):
        mean = 1 if name.endswith("LayerNorm.weight") else 0
        parameter.copy_(torch.from_numpy(np.resize(generator.normal(mean, 0.03, PERIOD), parameter.shape)))
    return model.eval()


def build(folder: Path, targets: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        weights, artifact = Path(name) / "model.safetensors", Path(name) / "minilm.vmfb"
        safetensors.torch.save_file(peer_model().state_dict(), weights)
        for target in targets:
            dimc.compile(EXAMPLE, target=target, weights=weights).save(artifact)
            (folder / f"minilm.{target}.xz").write_bytes(lzma.compress(artifact.read_bytes(), preset=1))


def peer_call(model: torch.nn.Module, rows: Rows) -> Callable[[], np.ndarray]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(row).long() for row in rows], batch_first=True)
    mask = ids > 0
    return torch.inference_mode(lambda: model(ids.cuda(), mask.cuda()).last_hidden_state.cpu().numpy())


def run(folder: Path, target: str, rounds: int) -> None:
    peer, times = peer_model().cuda(), {}
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(lzma.decompress((folder / f"minilm.{target}.xz").read_bytes()))
        model = dimc.load(file.name)
    print(f"{target} on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {rounds} rounds")
    for name, rows in workloads().items():
        theirs = peer_call(peer, rows)
        for ours, expected in zip(model.encode(ids=rows).rows("hidden"), theirs(), strict=True):
            np.testing.assert_allclose(ours, expected[: len(ours)], rtol=0, atol=TOLERANCE, err_msg=name)
        times[name] = median_milliseconds([theirs, lambda rows=rows: model.encode(ids=rows)], rounds)
    report(["PyTorch"], times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", default="cuda,vulkan", type=lambda text: text.split(","))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.action == "build":
        build(arguments.folder, arguments.targets)
    else:
        for target in arguments.targets:
            run(arguments.folder, target, arguments.rounds)


if __name__ == "__main__":
    main()
