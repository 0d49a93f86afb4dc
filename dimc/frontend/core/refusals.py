"""Code that needs a tensor's values in Python. Compiling it is an error that says what to write instead."""

from __future__ import annotations

import dis
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from dimc.errors import DimcError

if TYPE_CHECKING:
    from dimc.format.dtypes import Array
    from dimc.frontend.core.tensor import Tensor

LOOPS = (
    "For a loop, write rf.while_loop(cond, body, initial) or rf.scan. For a search, there are rf.search.beam_search, "
    "rf.search.ctc_prefix_beam_search, rf.search.transducer_greedy, rf.search.transducer_beam_search and "
    "rf.search.shallow_fusion"
)


def refused(name: str, instead: str) -> Any:
    """A member whose every use is an error."""

    def refuse(*_: object) -> NoReturn:
        raise DimcError(f"{name} cannot be compiled; {instead}")

    return property(refuse, refuse)


def interpreted(tensor: Tensor, name: str, instead: str) -> Array:
    """Return a tensor's values under `dimc.interpret`.

    While compiling, and inside a loop or a branch, raise an error that says what to write `instead`.
    """
    array = tensor._array() if tensor._trace and tensor._trace.is_eager else None
    if array is None:
        raise DimcError(f"{name} needs values, so it cannot be compiled; {instead}")
    return array


def missing_raw_tensor(reader: FrameType, *, may_be_none: bool) -> None:
    """Refuse a read of a `raw_tensor` that has no values, unless the reader only asks whether it is None.

    Any other use of None, such as `if x.raw_tensor:` or `x.raw_tensor == 0`, could take the wrong branch in silence.
    """
    if may_be_none and _tests_for_none(reader):
        return
    guard = " Code for dimc.interpret alone goes under `if x.raw_tensor is not None:`." if may_be_none else ""
    raise DimcError(
        "raw_tensor has no values while compiling. Compute on the tensor itself, show it with rf.print, check it with "
        f"rf.assert_, and branch with rf.where or rf.cond.{guard} {LOOPS}"
    )


def _tests_for_none(frame: FrameType) -> bool:
    """Whether the frame goes on with `is None` or `is not None`, which no object can overload."""
    instructions = dis.get_instructions(frame.f_code)
    following = (each for each in instructions if each.offset > frame.f_lasti and each.opname != "EXTENDED_ARG")
    first = next(following)
    if first.opname.endswith(("IF_NONE", "IF_NOT_NONE")):
        return True
    return first.argrepr == "None" and next(following).opname == "IS_OP"
