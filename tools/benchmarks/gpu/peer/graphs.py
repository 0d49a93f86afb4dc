"""Makes one CUDA graph of a call's copies and kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

# Leaves a function as it is, or compiles it.
Wrapper = Callable[..., Callable[..., Any]]


@dataclass(frozen=True)
class Launches:
    """`run` reads `ids`. It gives the answer that goes to the host, and the values by which that is checked."""

    ids: torch.Tensor
    run: Callable[[], tuple[torch.Tensor, torch.Tensor]]


def as_it_is(function: Callable[..., Any], **_: object) -> Callable[..., Any]:
    return function


class Replay:
    """A call that copies the ids from pinned memory, runs the launches, and copies the answer back.

    It keeps the launches, since a graph does not keep its buffers alive. On the CPU there is no graph.
    """

    def __init__(self, launches: Launches) -> None:
        self._launches = launches
        self._source = launches.ids.cpu().clone()
        self._answer, self.values = launches.run()
        self._target = torch.zeros_like(self._answer, device="cpu")
        self._graph = None
        if launches.ids.is_cuda:
            self._source = self._source.pin_memory()
            self._target = self._target.pin_memory()
            self._graph = _captured(self._everything)

    def __call__(self) -> torch.Tensor:
        if self._graph is None:
            self._everything()
        else:
            self._graph.replay()
            torch.cuda.synchronize()
        return self._target

    def _everything(self) -> None:
        self._launches.ids.copy_(self._source, non_blocking=True)
        self._answer, self.values = self._launches.run()
        self._target.copy_(self._answer, non_blocking=True)


def _captured(enqueue: Callable[[], None]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        enqueue()  # The libraries make their workspaces for each stream, which they cannot do in a capture.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            enqueue()
        finally:
            graph.capture_end()
    return graph
