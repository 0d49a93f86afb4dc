"""An op for PyTorch's recurrent layers that can be exported with a dynamic length."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@torch.library.custom_op("dimc::recurrent", mutates_args=())
def recurrent(
    x: torch.Tensor,
    starts: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_bias: bool,
    layers: int,
    directions: int,
    kind: str,
) -> list[torch.Tensor]:
    """The outputs and the last states for `x` of [time, row, feature]. `kind` is the name of PyTorch's own op."""
    options = (weights, has_bias, layers, 0.0, False, directions == 2, False)
    found = getattr(torch.ops.aten, kind)(x, starts if kind == "lstm" else starts[0], *options)
    return [each.contiguous() for each in found]


@recurrent.register_fake
def _results(
    x: torch.Tensor,
    starts: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_bias: bool,
    layers: int,
    directions: int,
    kind: str,
) -> list[torch.Tensor]:
    return [x.new_empty(*x.shape[:2], directions * starts[0].shape[2]), *(x.new_empty(each.shape) for each in starts)]


def _through_op(
    kind: str, x: torch.Tensor, start: Any, weights: Any, has_bias: bool, layers: int, *options: Any
) -> tuple[Any, ...]:
    _, _, is_bidirectional, is_batch_first = options
    starts = [start] if isinstance(start, torch.Tensor) else [*start]
    out, *ends = recurrent(
        x.transpose(0, 1) if is_batch_first else x, starts, weights, has_bias, layers, 1 + is_bidirectional, kind
    )
    return out.transpose(0, 1) if is_batch_first else out, *ends


@contextmanager
def dynamic_recurrence() -> Iterator[None]:
    """Call `torch.export.export` inside this if the model has an `nn.LSTM`, an `nn.GRU` or an `nn.RNN`.

    PyTorch would otherwise unroll them, and so fix the length. Export in one thread, since all see the change.
    """
    functions = vars(torch._VF)
    functions.update({kind: partial(_through_op, kind) for kind in _KINDS})
    try:
        yield
    finally:
        for kind in _KINDS:
            del functions[kind]
