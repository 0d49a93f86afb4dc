"""Checks that the type rules of several ops share."""

from collections.abc import Collection, Sequence

from dimc.errors import DimcError
from dimc.ir.dims import DimExpr, show
from dimc.ir.graph import Block
from dimc.ir.types import TensorType


def common_dtype(what: str, operands: Sequence[TensorType], allowed: Collection[str]) -> str:
    dtypes = sorted({operand.dtype for operand in operands})
    if len(dtypes) != 1:
        raise DimcError(f"{what} needs operands of one dtype, not {' and '.join(dtypes)}; convert one with cast")
    if dtypes[0] not in allowed:
        raise DimcError(f"{what} takes {', '.join(allowed)}, not {dtypes[0]}; convert the tensor with cast")
    return dtypes[0]


def require_with_lengths(operand: TensorType, dims: Sequence[DimExpr], what: str) -> None:
    """Require that an operand has `dims`, and the dims that their lengths range over."""
    operand.require([*dims, *(outer for dim in dims for outer in dim.over)], what)


def require_region(
    region: Block, operands: Sequence[TensorType], dims: Sequence[DimExpr], gives: Collection[str]
) -> str:
    """Check a fused op's region, and return the dtype of its result.

    The region sees one row of each operand: one static dim, in place of `dims`.
    """
    ranks = [(len(set(operand.dims) & set(dims)), operand.dtype) for operand in operands]
    if [(len(argument.dims), argument.dtype) for argument in region.arguments] != ranks:
        raise DimcError(
            f"the region's arguments must be the rows of {', '.join(map(str, operands))} along {show(dims)}"
        )
    if len(region.results) != 1 or region.results[0].dtype not in gives:
        raise DimcError(f"the region must give one tensor of {' or '.join(gives)}")
    return region.results[0].dtype


def require_static(dims: Sequence[DimExpr], what: str) -> None:
    for dim in dims:
        if dim.is_dynamic():
            raise DimcError(f"{what} takes static dims only, and {dim} is not one")
