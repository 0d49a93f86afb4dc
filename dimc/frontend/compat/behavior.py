"""The defaults that RETURNN has changed from one behaviour version to another. Outside a config, the latest apply."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Behavior:
    """The choices that RETURNN's behaviour versions differ in. A comment with "Else" says what false means."""

    # Else strided "same" padding depends on a row's length, as in TensorFlow.
    has_consistent_same_padding: bool = True
    # Else the decoder by default neither shares nor scales its embedding, and has no dropout on its input.
    has_standard_decoder: bool = True
    broadcasts_dropout: bool = True
    broadcasts_attention_dropout: bool = False
    # Whether a batch norm that does not mask tracks the unbiased variance, as RETURNN's does through PyTorch.
    has_unbiased_variance: bool = False
    # What RETURNN's batch norms do by default. Here that only decides which variance they track.
    masks_batch_norm: bool = True
    masks_conformer_norm: bool = True
    distributes_batch_norm: bool = False


_LATEST = Behavior()
_current = ContextVar("dimc_behavior", default=_LATEST)


def current_behavior() -> Behavior:
    return _current.get()


@contextmanager
def behaving(behavior: Behavior) -> Iterator[None]:
    token = _current.set(behavior)
    try:
        yield
    finally:
        _current.reset(token)
