"""The keys that kernels sort by."""

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import I32

KEY_DTYPES = ("float32", "int32")
LAST_KEY = 2**31 - 1
_INFINITY = 0x7F800000


def ordered_bits(key: Ssa, descending: bool) -> Ssa:
    """Integers that ascend in the wanted order. Both zeros are equal, and so are all NaN."""
    if key.is_float:
        bits = key.convert("arith.bitcast", I32)
        magnitude = bits & bits.like(LAST_KEY)
        signed = bits.compare("lt", 0).select(magnitude * -1, magnitude)
        key = magnitude.compare("le", _INFINITY).select(signed, LAST_KEY)
    return key ^ -1 if descending else key
