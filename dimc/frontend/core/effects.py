"""Run-time checks and printing."""

import dimc.frontend as rf
from dimc.frontend.core.active_rows import over_active_rows
from dimc.frontend.core.tensor import Tensor, apply
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops


def assert_(condition: Tensor | bool, message: str, *, stop: bool = True) -> None:
    """Refuse the call unless `condition` holds everywhere outside the padding; or without `stop`, print `message`.

    In a scan, the rows that have finished count as padding.
    """
    holds = over_active_rows(rf.convert_to_tensor(condition))
    for is_active in current_trace().active_rows:
        if holds.dims_set & is_active.dims_set:
            holds = rf.combine_bc(rf.cast(holds, "bool"), "or", ~is_active)
    require(holds, message, stop=stop)


def require(holds: Tensor, message: str, *, stop: bool = True) -> None:
    """Assert a condition in all rows, even those that a scan has finished, as is needed where it bounds a buffer."""
    while holds.dims:  # Reducing a ragged dim may bring in the dims that its lengths range over.
        holds = rf.reduce_all(holds, axis=holds.dims)
    holds = rf.cast(holds, "bool")
    trace = current_trace()
    if not stop:
        rf.cond(holds, lambda: None, lambda: print(holds, message))
    elif not trace.has_emitted(ops.Check(message), holds.value_in(trace)):
        apply(ops.Check(message), holds)


def print(tensor: Tensor, label: str = "") -> None:
    """Write `tensor` to standard error each time the function runs."""
    apply(ops.Print(label or str(tensor.type)), tensor)
