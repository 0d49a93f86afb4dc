"""Converts between the types in which factors are stored and those in which tensor cores multiply them.

Only Hopper's kernels have a type for float8. The others hold its bits in a uint8.
"""

import triton
import triton.language as tl

WORD = tl.constexpr(8)  # The levels of 4 bits in one word.


@triton.jit
def to_float8(x: tl.tensor, FLOAT8: tl.constexpr) -> tl.tensor:
    """Round a float32 of magnitude up to 448 to float8.

    Adding a large power of two rounds away all but 4 bits, and a tie goes to the even one.
    """
    bits = x.to(tl.uint32, bitcast=True)
    large = (tl.maximum(bits & 0x7F800000, 121 << 23) + (20 << 23)).to(tl.float32, bitcast=True)
    size = (bits & 0x7FFFFFFF).to(tl.float32, bitcast=True) + large - large
    half = (size * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True)
    return (half >> 7 & 0x7F | bits >> 24 & 0x80).to(tl.uint8).to(FLOAT8, bitcast=True)


@triton.jit
def from_float8(x: tl.tensor) -> tl.tensor:
    """A finite float8 as a float16."""
    bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True) * 256


def _expansion(pairs: str, base: int) -> str:
    """PTX for the 8 weights of a word. The last bit of `base` is worth 1, so a nibble can be written right into it."""
    steps = [
        f"prmt.b32 t, $8, high, {0x4400 + 0x1111 * byte}; lop3.b32 t, t, 0x000F000F, base, 0xEA;"
        f" fma.rn.{pairs} t, $9, minus, t; fma.rn.{pairs} t, t, scale, zero;"
        f" mov.b32 {{${2 * byte}, ${2 * byte + 1}}}, t;"
        for byte in range(4)
    ]
    minus_one = 0xBF80 if pairs == "bf16x2" else 0xBC00
    return (
        f"{{ .reg .b32 t, high, base, minus, zero, scale; shr.b32 high, $8, 4; mov.b32 base, {base * 0x10001};"
        f" mov.b32 minus, {minus_one * 0x10001}; mov.b32 zero, 0x80008000; fma.rn.{pairs} scale, base, minus, $10;"
        f" {' '.join(steps)} }}"
    )


_BFLOAT16_BASE = tl.constexpr(0x4300)  # 128
_FLOAT16_BASE = tl.constexpr(0x6400)  # 1024
_TO_BFLOAT16 = tl.constexpr(_expansion("bf16x2", _BFLOAT16_BASE.value))
_TO_FLOAT16 = tl.constexpr(_expansion("f16x2", _FLOAT16_BASE.value))


@triton.jit
def from_4_bits(words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`(level - zero) * scale` in a 16-bit type. Each 4 words along the last of three axes share both."""
    BASE: tl.constexpr = _BFLOAT16_BASE if tl.bfloat16 == HALF else _FLOAT16_BASE
    ASSEMBLY: tl.constexpr = _TO_BFLOAT16 if tl.bfloat16 == HALF else _TO_FLOAT16
    groups = tl.reshape(words, (words.shape[0], words.shape[1], words.shape[2] // 4, 4))
    zero_pairs = (zeros.to(tl.int32) + (BASE + 8))[:, :, :, None] * 0x10001
    scale_pairs = (scales.to(tl.int32) + BASE)[:, :, :, None] * 0x10001
    a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
        ASSEMBLY,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r",
        [groups, zero_pairs, scale_pairs],
        dtype=(tl.int16,) * WORD,
        is_pure=True,
        pack=1,
    )
    in_order = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
    return tl.reshape(in_order, (words.shape[0], words.shape[1], words.shape[2] * WORD)).to(HALF, bitcast=True)
