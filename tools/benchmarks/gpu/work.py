"""One row of a table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimc import DimcError

Call = Callable[[], Any]


@dataclass(frozen=True)
class Work:
    """Each call starts from the host's memory and ends there.

    dimc's time is that of `call`, less that of any `lead_in`, divided by `steps`.
    """

    name: str
    call: Call
    # How far each side's answer lies from the reference.
    our_error: Callable[[], float]
    error_of: Callable[[np.ndarray], float]
    peer_arguments: tuple[Any, ...]
    lead_in: Call | None = None
    steps: int = 1

    @property
    def calls(self) -> list[Call]:
        return [self.call, self.lead_in] if self.lead_in else [self.call]

    def time_from(self, medians: Sequence[float]) -> float:
        """Of the medians of `calls`."""
        return (medians[0] - sum(medians[1:])) / self.steps


def within(tolerance: float, error: float, side: str) -> float:
    if not error <= tolerance:
        raise DimcError(f"{side} is off by {error:.1e}, so it is not timed")
    return error


def random_rows(lengths: Sequence[int], vocabulary: int) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    return [generator.integers(0, vocabulary, length, np.int32) for length in lengths]


def difference(got: np.ndarray, wanted: np.ndarray) -> float:
    """The largest, as a share of the wanted values' root mean square. A NaN stays one."""
    if got.shape != wanted.shape:
        return np.inf
    return float(np.abs(got - wanted).max() / np.sqrt(np.square(wanted).mean()))
