"""Rounds float32 to the values of a 16-bit type. It takes integer arithmetic, since not every target has those."""

from dimc.format.dtypes import FLOAT8, HALVES, float_info
from dimc.ir import ops
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I32
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode


def rounded(x: Ssa, dtype: str) -> Ssa:
    """Round to the nearest value, and a tie to the even one. The result is still float32."""
    if dtype not in HALVES:
        return x
    info = float_info(dtype)
    dropped = 23 - int(info.nmant)
    bits = x.convert("arith.bitcast", I32)
    is_odd = bits.call("arith.shrui", dropped) & bits.like(1)
    carried = bits + is_odd + (2 ** (dropped - 1) - 1)
    result = (carried & bits.like(-(2**dropped))).convert("arith.bitcast", F32)
    if dtype == "float16":  # Its exponent is shorter too.
        step = float(info.smallest_subnormal)
        subnormal = (x * (1 / step)).call("math.roundeven") * step
        result = x.call("math.absf").compare("lt", float(info.smallest_normal)).select(subnormal, result)
        result = result.call("math.absf").compare("gt", float(info.max)).select(result * 2.0**127, result)
    return x.compare("ne", x).select(x, result)


def rounded_fraction(x: Ssa, dtype: str) -> Ssa:
    """Round a number that is at most 1, as `rounded` does. To bfloat16, Veltkamp's splitting takes only two steps."""
    return x.fma(-(2**16), x.fma(2**16, x)) if dtype == "bfloat16" else rounded(x, dtype)


def needs_rounding(dtype: str, op: ops.Contraction) -> bool:
    return op.operand_type in HALVES and dtype not in (op.operand_type, "int8", FLOAT8)


def as_factor(code: TensorCode, tensor: SsaTensor, op: ops.Contraction) -> SsaTensor:
    """An operand with the values that the op multiplies, in the type of its sums."""
    wide = code.convert(tensor, op.accumulator_type)
    if not needs_rounding(tensor.dtype, op):
        return wide
    return code.generate(wide.dims, wide.dtype, [wide], lambda _, given: rounded(given[0], op.operand_type))
