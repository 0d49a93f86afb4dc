"""Run-time checks and printing."""

import dimc.frontend as rf
from dimc.frontend.tensor import Tensor, apply
from dimc.ir import ops


def assert_(condition: Tensor | bool, message: str) -> None:
    """Refuse the call with a `DimcError` unless `condition` holds for every element outside the padding."""
    holds = rf.convert_to_tensor(condition)
    while holds.dims:  # Reducing a ragged dim may bring in the dims that its lengths range over.
        holds = rf.reduce_all(holds, axis=holds.dims)
    apply(ops.Check(message), rf.cast(holds, "bool"))


def print(tensor: Tensor, label: str = "") -> None:
    """Write `tensor` to standard error each time the function runs."""
    apply(ops.Print(label or str(tensor.type)), tensor)
