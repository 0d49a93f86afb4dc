"""Attention on a dot product that multiplies two bfloat16 pairs in each lane."""

from dataclasses import dataclass, replace

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I16, I32
from dimc.targets.cpu.dot_products import DotProduct, reinterpreted
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.kernel import Kernel, Memory, shuffled


@dataclass(frozen=True)
class PairedFactors:
    """q, k and v hold words of two bfloat16 features, and the weights become words of two keys."""

    dot: DotProduct
    scale: float  # It follows the product, since the queries stay as they are.
    values: Memory  # For each pair of the block's keys, a word for each feature.

    def pair_keys(self, kernel: Kernel, lanes: int, values: HeadMatrix, count: Ssa) -> HeadMatrix:
        """Turn words of two features into words of two keys. Only the result's even keys are there."""
        paired = HeadMatrix(self.values, values.features, 1, 2 * values.features)
        order = [at // 2 + at % 2 * lanes for at in range(2 * lanes)]
        with kernel.loop(0, count, 2) as key, kernel.loop(0, values.features, lanes // 2) as word:
            places = values.at(key, word), values.at((key + 1).min(count - 1), word)
            first, second = (reinterpreted(replace(each, lanes=lanes // 2).vector(), I16) for each in places)
            second = (key + 1).compare("lt", count).select(second, 0)
            paired.at(key, word * 2).set_vector(reinterpreted(shuffled(first, second, order), F32))
        return paired


def pair_weights(first: Ssa, second: Ssa) -> Ssa:
    """Words of two softmax weights. None is above 1, so rounding it cannot overflow."""
    low, high = (each.convert("arith.bitcast", I32) + 2**15 for each in (first, second))
    return as_float(low.call("arith.shrui", 16) | (high & high.like(-(2**16))))


def as_float(bits: Ssa) -> Ssa:
    """The buffers hold words as they hold floats."""
    return bits if bits.is_float else bits.convert("arith.bitcast", F32)
