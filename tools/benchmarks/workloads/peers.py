"""The workloads in PyTorch eager, on its default device. Each call starts from the host's memory and ends there."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks.conformer import Recogniser
from benchmarks.encoders import torch_step
from benchmarks.workloads.networks import encoder_sizes
from benchmarks.workloads.operations import TOP
from benchmarks.workloads.workload import Case, Scale

Call = Callable[[], np.ndarray]


def _conformer(case: Case, _: Scale) -> Call:
    model = Recogniser(case.weights)
    clips = case.arguments["audio"]
    lengths = np.array([*map(len, clips)])
    audio = np.stack([np.pad(clip, (0, lengths.max() - len(clip))) for clip in clips])
    return lambda: model(torch.as_tensor(audio), torch.as_tensor(lengths))


def _adamw(case: Case, scale: Scale) -> Call:
    step = partial(torch_step(encoder_sizes(scale), torch.get_num_threads()), case.arguments["ids"])
    return lambda: np.array(step())


def _ctc(case: Case, _: Scale) -> Call:
    rows, frames, classes = case.arguments["logits"].shape

    def call() -> np.ndarray:
        logits = torch.as_tensor(case.arguments["logits"]).requires_grad_()
        targets = torch.as_tensor(case.arguments["targets"]).long()
        lengths = ([frames] * rows, [targets.shape[1]] * rows)
        functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), targets, *lengths, classes - 1, "sum").backward()
        return logits.grad.cpu().numpy()

    return call


def _cumsum(case: Case, _: Scale) -> Call:
    return lambda: torch.as_tensor(case.arguments["x"]).cumsum(1).cpu().numpy()


def _top_k(case: Case, _: Scale) -> Call:
    return lambda: torch.as_tensor(case.arguments["x"]).topk(TOP).values.cpu().numpy()


def _lstm(case: Case, _: Scale) -> Call:
    x = case.arguments["x"]
    model = torch.nn.LSTM(x.shape[2], x.shape[2], batch_first=True).requires_grad_(False)
    ours = {"weight_ih_l0": "ff_weight", "weight_hh_l0": "rec_weight", "bias_ih_l0": "bias"}
    weights = {name: torch.as_tensor(case.weights[own]) for name, own in ours.items()}
    model.load_state_dict(weights | {"bias_hh_l0": torch.zeros_like(model.bias_hh_l0)})
    return lambda: model(torch.as_tensor(x))[0].cpu().numpy()


def _resnet(case: Case, _: Scale) -> Call:
    """In float16 with the channels last, which is cuDNN's fastest layout."""
    weights = {name: torch.as_tensor(each).half() for name, each in case.weights.items()}
    weights |= {name: each.to(memory_format=torch.channels_last) for name, each in weights.items() if each.ndim == 4}
    blocks = [name.partition(".layer.")[0] for name in weights if name.endswith("layer.0.convolution.filter")]

    def convolution(name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        taps = weights[f"{name}.convolution.filter"]
        norm = (
            weights[f"{name}.normalization.{each}"] for each in ("running_mean", "running_variance", "gamma", "beta")
        )
        return functional.batch_norm(functional.conv2d(x, taps, None, stride, taps.shape[2] // 2), *norm)

    def call() -> np.ndarray:
        x = torch.as_tensor(case.arguments["images"]).to(torch.float16, memory_format=torch.channels_last)
        x = functional.max_pool2d(convolution("embedder", x, 2).relu_(), 3, 2, 1)
        for block in blocks:
            is_first = block.endswith(".0")
            stride = 2 if is_first and block != blocks[0] else 1
            residual = convolution(f"{block}.shortcut", x, stride) if is_first else x
            x = convolution(f"{block}.layer.1", convolution(f"{block}.layer.0", x).relu_(), stride).relu_()
            x = (convolution(f"{block}.layer.2", x) + residual).relu_()
        return (x.mean((2, 3)) @ weights["classifier.weight"] + weights["classifier.bias"]).float().cpu().numpy()

    return call


PEERS = {
    "conformer": _conformer,
    "adamw": _adamw,
    "ctc": _ctc,
    "cumsum": _cumsum,
    "top-k": _top_k,
    "lstm": _lstm,
    "resnet": _resnet,
}
