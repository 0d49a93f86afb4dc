"""What the encoder and the decoder have in common: PyTorch's side, and one row of a table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Weights = Mapping[str, torch.Tensor]
RecordedCall = Callable[[], Any]
# Leaves a function as it is, or compiles it.
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Work:
    """Each call starts from the host's memory and ends there, so its time includes all that the device did."""

    name: str
    ours: RecordedCall
    theirs: Callable[[Wrapper], RecordedCall]
    # How far each side's whole answer lies from that of PyTorch in float32.
    our_error: Callable[[], float]
    error_of: Callable[[Any], float]
    divisor: int = 1


def torch_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def static(tensor: torch.Tensor) -> torch.Tensor:
    """A CUDA graph uses such a tensor in place, as it does a module's parameter. Any other it copies in each call."""
    torch._dynamo.mark_static_address(tensor)
    return tensor


def on_device(weights: Mapping[str, np.ndarray], precision: str) -> dict[str, torch.Tensor]:
    dtype = getattr(torch, precision)
    return {name: static(torch.from_numpy(each).to(torch_device(), dtype)) for name, each in weights.items()}


def joined(weights: Weights, layer: str, names: list[str], kind: str = "weight") -> torch.Tensor:
    """Of linear layers that share an input, as one in PyTorch's layout."""
    return static(torch.cat([weights[f"{layer}.{name}.{kind}"].t() for name in names]).contiguous())


def layer_names(weights: Weights) -> list[str]:
    count = len({name.split(".")[1] for name in weights if name.startswith("layers.")})
    return [f"layers.{number}" for number in range(count)]


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if torch.cuda.is_available() else tensor


def upload(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch_device(), non_blocking=True)
