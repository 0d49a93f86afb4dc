"""What a scheduler asks of a grammar that limits a request's tokens."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from dimc.format.dtypes import Array


@runtime_checkable
class Constraint(Protocol):
    """Says which tokens may come next in one request. One thread at a time calls it."""

    def fill_masks(self, masks: Array, draft: Sequence[int]) -> None:
        """Write a mask of the tokens that may come next, and a further mask after each token of the `draft`.

        A mask has a bit for each token, in int32 words. It runs beside the model's step, so it should release the GIL.
        """

    def forced(self) -> Sequence[int]:
        """The tokens that must come next, if there are any."""

    def accept(self, token: int) -> None:
        """Take note of the next token. An error ends the request."""
