"""An op for PyTorch's LSTM and GRU that can be exported with a dynamic length."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch


@torch.library.custom_op("dimc::recurrent", mutates_args=())
def recurrent(
    x: torch.Tensor,
    starts: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_bias: bool,
    layers: int,
    directions: int,
) -> list[torch.Tensor]:
    """The outputs and the last states for `x` of [time, row, feature]. An LSTM has two `starts`, and a GRU one."""
    options = (weights, has_bias, layers, 0.0, False, directions == 2, False)
    found = torch.ops.aten.lstm(x, starts, *options) if len(starts) == 2 else torch.ops.aten.gru(x, *starts, *options)
    return [each.contiguous() for each in found]


@recurrent.register_fake
def _results(
    x: torch.Tensor,
    starts: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_bias: bool,
    layers: int,
    directions: int,
) -> list[torch.Tensor]:
    return [x.new_empty(*x.shape[:2], directions * starts[0].shape[2]), *(x.new_empty(each.shape) for each in starts)]


def _through_op(
    x: torch.Tensor, start: Any, weights: Any, has_bias: bool, layers: int, *options: Any
) -> tuple[Any, ...]:
    _, _, is_bidirectional, is_batch_first = options
    starts = [start] if isinstance(start, torch.Tensor) else [*start]
    out, *ends = recurrent(
        x.transpose(0, 1) if is_batch_first else x, starts, weights, has_bias, layers, 1 + is_bidirectional
    )
    return out.transpose(0, 1) if is_batch_first else out, *ends


@contextmanager
def dynamic_recurrence() -> Iterator[None]:
    """Call `torch.export.export` inside this if the model has an `nn.LSTM` or an `nn.GRU`.

    PyTorch would otherwise unroll them, and so fix the length. Export in one thread, since all see the change.
    """
    functions = vars(torch._VF)
    functions.update(lstm=_through_op, gru=_through_op)
    try:
        yield
    finally:
        del functions["lstm"], functions["gru"]
