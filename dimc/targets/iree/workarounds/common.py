"""The workarounds that all of IREE's targets need."""

import math
from collections.abc import Sequence

from dimc.format.dtypes import HALVES
from dimc.ir.dims import DimExpr
from dimc.ir.types import Scalar
from dimc.targets.common.emit.mlir_types import element_type
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode


def signed_power(code: TensorCode, base: SsaTensor, exponent: SsaTensor) -> SsaTensor:
    """Raise to a power, also for a negative base.

    IREE's power is exp(log(base) * exponent), which is NaN for a negative base and for 0 ** 0.
    """
    size = code.map("abs", base)
    magnitude = code.select(code.compare("eq", size, 1), 1, code.map("power", size, exponent))
    half = code.map("multiply", exponent, 0.5)
    is_whole = code.compare("eq", code.map("floor", exponent), exponent)
    is_even = code.compare("eq", code.map("floor", half), half)
    of_fraction = code.select(code.compare("eq", size, math.inf), magnitude, math.nan)
    of_negative = code.select(is_whole, code.select(is_even, magnitude, code.map("negate", magnitude)), of_fraction)
    return code.select(
        code.compare("eq", exponent, 0), 1, code.select(code.compare("lt", base, 0), of_negative, magnitude)
    )


def integer_difference(code: TensorCode, left: SsaTensor, right: SsaTensor) -> SsaTensor:
    """Subtract integers.

    IREE folds StableHLO's x - x into a constant even if its shape is dynamic, and may crash on that.
    """
    is_dynamic = any(dim.is_dynamic() for dim in (*left.dims, *right.dims))
    return code.map("arith.subi" if is_dynamic else "subtract", left, right)


def unshared_fill(code: TensorCode, value: Scalar, dims: Sequence[DimExpr], dtype: str) -> SsaTensor:
    """Fill a buffer that nothing else shares.

    IREE merges two equal fills, and then lets a scatter overwrite the one buffer for both.

    It also folds the comparison of a fill into a fill of bits, for which a reduction asks for unbounded stack.
    """
    if dtype in HALVES:  # The host, which hides the value, has no such numbers.
        return code.convert(unshared_fill(code, value, dims, "float32"), dtype)
    return code.splat(code.hidden(code.constant(value, element_type(dtype))), dims, dtype)


def opaque_rename(code: TensorCode, tensor: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
    """Give a tensor other dims without letting IREE see through that.

    IREE takes a tensor's sizes from any of its uses, even from a branch in which alone two dims are equal.
    """
    return code.held_by(code.hidden(code.handle(tensor)), dims, tensor.dtype)
