"""Other spellings of functions."""

from collections.abc import Sequence

from dimc.frontend.core.creation import full
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Operand, Tensor


def fill(
    *,
    dims: Sequence[Dim],
    fill_value: Operand,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """Another name for `full`."""
    return full(
        dims=dims,
        fill_value=fill_value,
        dtype=dtype,
        sparse_dim=sparse_dim,
        feature_dim=feature_dim,
        like=like,
        device=device,
    )


def opt_logical_and(a: Tensor | bool, b: Tensor | bool) -> Tensor | bool:
    """`a & b`, which is a Python bool if one operand settles it."""
    if a is False or b is False:
        return False
    return b if a is True else a if b is True else a & b


def opt_logical_or(a: Tensor | bool, b: Tensor | bool) -> Tensor | bool:
    """`a | b`, which is a Python bool if one operand settles it."""
    if a is True or b is True:
        return True
    return b if a is False else a if b is False else a | b
