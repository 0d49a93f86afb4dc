"""The Conformer example beside the same network in PyTorch eager, on a padded batch. The weights are random."""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch.nn import functional

import dimc
from benchmarks.options import EXAMPLES, Options
from benchmarks.timing import Rows, median_milliseconds, report, report_memory
from benchmarks.workloads.workload import Weights, random_weights

TOLERANCE = 1e-3
WIDTH = 256
HEADS = 4


def clips() -> Rows:
    generator = np.random.default_rng(0)
    return [generator.standard_normal(int(16000 * seconds), np.float32) for seconds in np.linspace(2, 15, 8)]


def saved_weights(folder: Path) -> Path:
    weights = random_weights(runpy.run_path(str(EXAMPLES / "conformer.py"))["model"])
    safetensors.numpy.save_file(weights, path := folder / "conformer.safetensors")
    return path


class Recogniser:
    def __init__(self, weights: Weights) -> None:
        self.weights = {name.removeprefix("encoder."): torch.tensor(each) for name, each in weights.items()}
        self.layers = [name.partition(".final")[0] for name in self.weights if name.endswith("final_layer_norm.bias")]
        self.layers.sort(key=lambda name: int(name.split(".")[1]))
        corners = 700 * np.expm1(np.linspace(0, np.log1p(8000 / 700), 82)) * 512 / 16000
        bank = [np.interp(np.arange(257), corners[first : first + 3], [0, 1, 0]) for first in range(80)]
        self.bank = torch.tensor(np.transpose(bank), dtype=torch.float32)

    def own(self, name: str, *kinds: str) -> list[torch.Tensor | None]:
        return [self.weights.get(f"{name}.{kind}") for kind in kinds]

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.own(name, "weight", "bias")
        return functional.linear(x, weight.T, bias)

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, [WIDTH], *self.own(f"{name}_layer_norm", "scale", "bias"), eps=1e-6)

    def feed_forward(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return x + 0.5 * self.linear(
            f"{name}.linear_out", functional.silu(self.linear(f"{name}.linear_ff", self.norm(name, x)))
        )

    def attention(self, name: str, x: torch.Tensor, waves: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """With PyTorch's fused attention, which takes the scores by distance as its mask."""
        q, k, v = self.linear(f"{name}.qkv", x).unflatten(2, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        (u, w) = self.own(name, "pos_bias_u", "pos_bias_v")
        steps = x.shape[1]
        keys = self.linear(f"{name}.linear_pos", waves).unflatten(1, (HEADS, -1)).permute(1, 2, 0)
        scores = ((q + w[:, None]) * q.shape[-1] ** -0.5) @ keys
        shifted = scores.as_strided((*q.shape[:3], steps), (*scores.stride()[:2], 2 * steps - 2, 1), steps - 1)
        out = functional.scaled_dot_product_attention(q + u[:, None], k, v, shifted + hidden)
        return self.linear(f"{name}.proj", out.transpose(1, 2).flatten(2))

    def convolution(self, name: str, x: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        x = (functional.glu(self.linear(f"{name}.positionwise_conv1", x)) * is_real[..., None]).transpose(1, 2)
        x = functional.conv1d(
            functional.pad(x, (15, 16)), *self.own(f"{name}.depthwise_conv", "filter", "bias"), groups=WIDTH
        )
        x = functional.batch_norm(
            x, *self.own(f"{name}.norm", "running_mean", "running_variance", "gamma", "beta"), eps=1e-3
        )
        return self.linear(f"{name}.positionwise_conv2", functional.silu(x).transpose(1, 2))

    @torch.inference_mode()
    def __call__(self, audio: torch.Tensor, lengths: torch.Tensor) -> np.ndarray:
        spectrum = torch.fft.rfft(audio.unfold(1, 400, 160) * torch.hann_window(400), 512)
        x = ((spectrum.real**2 + spectrum.imag**2) @ self.bank).clamp(min=1e-10).log10()[:, None]
        lengths = (lengths - 400) // 160 + 1
        for layer in range(2):
            x = x * (torch.arange(x.shape[2]) < lengths[:, None])[:, None, :, None]
            x = functional.conv2d(x, *self.own(f"input_layer.conv_layers.{layer}", "filter", "bias"), 2, 1).relu()
            lengths = (lengths + 1) // 2
        x = self.linear("input_projection", x.permute(0, 2, 3, 1).flatten(2))
        is_real = torch.arange(steps := x.shape[1]) < lengths[:, None]
        hidden = torch.where(is_real, 0.0, -torch.inf)[:, None, None]
        angles = torch.arange(1 - steps, steps)[:, None] * 1e4 ** -(torch.arange(WIDTH // 2) / (WIDTH // 2))
        waves = torch.cat([angles.sin(), angles.cos()], 1)
        for layer in self.layers:
            x = self.feed_forward(f"{layer}.ffn1", x)
            x = x + self.attention(f"{layer}.self_att", self.norm(f"{layer}.self_att", x), waves, hidden)
            x = x + self.convolution(f"{layer}.conv_block", self.norm(f"{layer}.conv", x), is_real)
            x = self.norm(f"{layer}.final", self.feed_forward(f"{layer}.ffn2", x))
        return (self.linear("logits", x).log_softmax(-1) * is_real[..., None]).cpu().numpy()


def theirs(weights: Path, threads: int) -> Callable[[], Rows]:
    torch.set_num_threads(threads)
    audio = torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, clips())], batch_first=True)
    return partial(Recogniser(safetensors.numpy.load_file(weights)), audio, torch.tensor([*map(len, clips())]))


def ours(artifact: Path, threads: int) -> Callable[[], Rows]:
    model = dimc.load(artifact, threads=threads)
    audio = clips()
    return lambda: model.recognize(audio=audio).rows("log_probs")


def sides(options: Options) -> dict[str, Callable[[], Callable[[], Rows]]]:
    weights = saved_weights(options.folder)
    artifact = options.example("conformer", weights=str(weights))
    return {
        f"PyTorch {torch.__version__}": partial(theirs, weights, options.threads),
        "dimc": partial(ours, artifact, options.threads),
    }


def check(options: Options) -> None:
    expected, got = (prepare()() for prepare in sides(options).values())
    difference = np.max([np.abs(a[: len(b)] - b).max() for a, b in zip(expected, got, strict=True)])
    print(f"largest difference from PyTorch's log-probabilities: {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit(f"error: they differ by more than {TOLERANCE}")


def time(options: Options) -> None:
    check(options)
    report_memory(both := sides(options))
    times = median_milliseconds([prepare() for prepare in both.values()], options.rounds or 5)
    report([*both][:1], {"8 clips of 2 to 15 s": times})
