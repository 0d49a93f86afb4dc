"""The micro-kernels: how each instruction set multiplies the narrow numbers in a 32-bit lane and adds them up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from dimc.targets.common.emit.code import Ssa, listed
from dimc.targets.common.emit.mlir_types import F32, I8, I16, I32, ScalarType, ShapedType, vector


@dataclass(frozen=True)
class DotProduct:
    """An instruction that multiplies narrow numbers and sums the products.

    `add(totals, weights, inputs)` takes vectors of words, which hold two 16-bit numbers or four bytes.

    Bytes of weights are unsigned, unless the instruction `is_signed`, and bytes of inputs are signed. If `add` sums in
    16 bits, then `widen` adds up each lane's two sums.
    """

    add: Callable[[Ssa, Ssa, Ssa], Ssa]
    temporaries: int = 0
    is_signed: bool = False
    widen: Callable[[Ssa], Ssa] | None = None


def lane_count(words: Ssa) -> int:
    assert isinstance(words.type, ShapedType) and words.type.shape[0]
    return words.type.shape[0]


def reinterpreted(numbers: Ssa, element: ScalarType) -> Ssa:
    """A vector's bits as a vector of other elements."""
    if numbers.element == element:
        return numbers
    type = vector(lane_count(numbers) * numbers.element.bits // element.bits, element)
    return numbers.code.value(f"llvm.bitcast {numbers} : {numbers.type} to {type}", type)


def as_float(bits: Ssa) -> Ssa:
    """Reinterpret int32 words as floats, so that a buffer of floats can hold them."""
    return bits if bits.is_float else bits.convert("arith.bitcast", F32)


def _intrinsic(name: str, result: ScalarType, *operands: Ssa) -> Ssa:
    type = vector(lane_count(operands[0]) * operands[0].element.bits // result.bits, result)
    signature = f"({listed(each.type for each in operands)}) -> {type}"
    return operands[0].code.value(f'llvm.call_intrinsic "llvm.{name}"({listed(operands)}) : {signature}', type)


def pshufb(source: Ssa, picks: Sequence[int]) -> Ssa:
    """Pick the bytes of eight floats, each from its own half of `source`. A pick of -1 gives 0."""
    type = vector(len(picks), I8)
    control = source.code.value(f"arith.constant dense<{[*picks]}> : {type}", type)
    return reinterpreted(_intrinsic("x86.avx2.pshuf.b", I8, reinterpreted(source, I8), control), F32)


def _on_bytes(name: str, totals: Ssa, weights: Ssa, inputs: Ssa) -> Ssa:
    factors = reinterpreted(weights, I8), reinterpreted(inputs, I8)
    return _intrinsic(name.format(bits=32 * lane_count(totals)), I32, totals, *factors)


def _pmaddwd(left: Ssa, right: Ssa) -> Ssa:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lane_count(left)]
    return _intrinsic(f"x86.{name}", I32, reinterpreted(left, I16), reinterpreted(right, I16))


def _sums_of_halves(words: Ssa) -> Ssa:
    return _pmaddwd(words, words.like(0x00010001))


def _vpdpwssd(totals: Ssa, left: Ssa, right: Ssa) -> Ssa:
    name = f"x86.avx512.vpdpwssd.{32 * lane_count(totals)}"
    return _intrinsic(name, I32, totals, reinterpreted(left, I16), reinterpreted(right, I16))


def _pmaddubsw(totals: Ssa, weights: Ssa, inputs: Ssa) -> Ssa:
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lane_count(totals)]
    pairs = _intrinsic(f"x86.{name}", I16, reinterpreted(weights, I8), reinterpreted(inputs, I8))
    sums = reinterpreted(reinterpreted(totals, I16) + pairs, I32)
    # The empty assembly keeps LLVM from reassociating an unrolled loop's additions, which would spill the products.
    return sums.code.value(f'llvm.inline_asm "", "=v,0" {sums} : ({sums.type}) -> {sums.type}', sums.type)


def _vdpbf16ps(totals: Ssa, weights: Ssa, inputs: Ssa) -> Ssa:
    """Emit `vdpbf16ps` as assembly. Its intrinsic takes vectors of bfloat16, which IREE would rewrite."""
    weights, inputs = (reinterpreted(each, I32) for each in (weights, inputs))
    signature = f"({listed([totals.type, weights.type, inputs.type])}) -> {totals.type}"
    assembly = '"vdpbf16ps $3, $2, $0", "=v,0,v,v"'
    return totals.code.value(f"llvm.inline_asm {assembly} {totals}, {weights}, {inputs} : {signature}", totals.type)


def _byte_by_byte(totals: Ssa, weights: Ssa, inputs: Ssa) -> Ssa:
    for shift in range(0, 32, 8):
        weight = weights.call("arith.shrui", shift) & weights.like(0xFF)
        totals += weight * inputs.call("arith.shli", 24 - shift).call("arith.shrsi", 24)
    return totals


def _half_by_half(totals: Ssa, weights: Ssa, inputs: Ssa) -> Ssa:
    words = [reinterpreted(each, I32) for each in (weights, inputs)]
    high = [each & each.like(-(2**16)) for each in words]
    low = [each.call("arith.shli", 16) for each in words]
    for weight, factor in (high, low):
        totals = reinterpreted(weight, F32).fma(reinterpreted(factor, F32), totals)
    return totals


_VPDPBUSD = DotProduct(partial(_on_bytes, "x86.avx512.vpdpbusd.{bits}"))
_SDOT = DotProduct(partial(_on_bytes, "aarch64.neon.sdot"), is_signed=True)
_BYTE_BY_BYTE = DotProduct(_byte_by_byte, temporaries=2)

# Each instruction set's dot products, by the bits of a weight: 16 for bfloat16, and 8 or 4 for integers.
DOT_PRODUCTS: Mapping[str, Mapping[int, DotProduct]] = {
    "avx512bf16": {16: DotProduct(_vdpbf16ps)},
    "avx512vnni": {8: _VPDPBUSD, 4: _VPDPBUSD},
    "avxvnni": {8: _VPDPBUSD, 4: _VPDPBUSD},
    # Weights and inputs are scaled so that 16 bits hold a whole group's sums.
    "ssse3": {
        8: DotProduct(_pmaddubsw, temporaries=3, widen=_sums_of_halves),
        4: DotProduct(_pmaddubsw, temporaries=1, widen=_sums_of_halves),
    },
    "dotprod": {8: _SDOT, 4: _SDOT},
    "portable": {8: _BYTE_BY_BYTE, 4: _BYTE_BY_BYTE},
    # It is slower than widening beforehand, and lets any machine test the kernels for pairs.
    "portable bfloat16": {16: DotProduct(_half_by_half, temporaries=2)},
}
# The dot products of int16 pairs, for attention. Arm has none that is faster than multiplying float32.
INT16_PRODUCTS: Mapping[str, DotProduct] = {
    "avx512vnni": DotProduct(_vpdpwssd),
    "avxvnni": DotProduct(_vpdpwssd),
    "ssse3": DotProduct(lambda totals, left, right: totals + _pmaddwd(left, right), temporaries=1),
}
