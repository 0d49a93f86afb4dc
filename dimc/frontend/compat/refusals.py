"""Code that needs a tensor's values in Python. Compiling it is an error that says what to write instead."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from dimc.errors import DimcError, blame_user_code
from dimc.ir.graph import Location

if TYPE_CHECKING:
    from dimc.format.dtypes import Array
    from dimc.frontend.core.tensor import Tensor

LOOPS = (
    "For a loop, write rf.while_loop(cond, body, initial) or rf.scan. For a search, there are rf.search.beam_search, "
    "rf.search.ctc_prefix_beam_search, rf.search.transducer_greedy, rf.search.transducer_beam_search and "
    "rf.search.shallow_fusion"
)
_NO_RAW_TENSOR = (
    "raw_tensor is None while compiling. Compute on the tensor itself, show it with rf.print, check it with "
    f"rf.assert_, and branch with rf.where or rf.cond. {LOOPS}"
)
# So many reads of a truth value on one line are a loop that waits for it, and that would never end.
_MOST_READS = 100


def refused(name: str, instead: str) -> Any:
    """A member whose every use is an error."""

    def refuse(*_: object) -> NoReturn:
        raise DimcError(f"{name} cannot be compiled; {instead}")

    return property(refuse, refuse)


def interpreted(tensor: Tensor, name: str, instead: str) -> Array:
    """The values that `dimc.interpret` has, as it has `raw_tensor`. In a loop's body they would be one step's."""
    array = tensor.raw_tensor if tensor._trace and tensor._trace.is_eager else None
    if array is None:
        raise DimcError(f"{name} needs values, so it cannot be compiled; {instead}")
    return array


class RawReads:
    """Where a function that is being compiled has read a `raw_tensor`, and so has got None."""

    def __init__(self) -> None:
        self.are_refused = False
        self._any = False
        self._conditions: Counter[Location | None] = Counter()

    def note(self, location: Location | None, *, is_condition: bool) -> None:
        if self.are_refused:
            raise DimcError(_NO_RAW_TENSOR)
        self._any = True
        if is_condition:
            self._conditions[location] += 1
        if self._conditions[location] > _MOST_READS:
            raise DimcError(f"this loop waits for a value, but {_NO_RAW_TENSOR}")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Add the likely cause to an error about None."""
        try:
            with blame_user_code():
                yield
        except DimcError as error:
            if self._any and "NoneType" in error.message:
                raise DimcError(f"{error.message}. {_NO_RAW_TENSOR}", where=error.where) from error
            raise
