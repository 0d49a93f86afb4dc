"""Run-time checks and printing."""

import dimc.frontend as rf
from dimc.frontend.tensor import Tensor, apply
from dimc.ir import ops


def assert_(condition: Tensor | bool, message: str, *, stop: bool = True) -> None:
    """Refuse the call unless `condition` holds everywhere outside the padding; or without `stop`, print `message`."""
    holds = rf.convert_to_tensor(condition)
    while holds.dims:  # Reducing a ragged dim may bring in the dims that its lengths range over.
        holds = rf.reduce_all(holds, axis=holds.dims)
    holds = rf.cast(holds, "bool")
    if stop:
        apply(ops.Check(message), holds)
    else:
        rf.cond(holds, lambda: None, lambda: print(holds, message))


def print(tensor: Tensor, label: str = "") -> None:
    """Write `tensor` to standard error each time the function runs."""
    apply(ops.Print(label or str(tensor.type)), tensor)
