"""What a fused op's region calls, where Triton's own function would not do."""

import triton
import triton.language as tl


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def coarse_exp2(x: tl.tensor) -> tl.tensor:
    """Compute `2**x` in one instruction. A result below the least normal float is 0."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def coarse_gelu(half: tl.tensor, x: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """`half * (1 + erf(x * SCALE))`, with erf as the hardware's tanh of a polynomial. It is good for 16 bits."""
    square = tl.minimum(x * x, 25.0 / SCALE**2)
    angle = x * (1.12784646 * SCALE + square * (0.10466778 * SCALE**3 - 0.0019885 * SCALE**5 * square))
    erf = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [angle], dtype=tl.float32, is_pure=True, pack=1)
    return half + half * erf
