"""Kernels that make Triton emit the instructions of sm_90a."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def product(
    a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, A_IN_REGISTERS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Unless they are transposed, a is [M, K] and b is [N, K]."""
    row = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    sums = tl.zeros((BM, BN), out.dtype.element_ty)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + (k[None, :] * M + row if A_TRANSPOSED else row * K + k[None, :]))
        right = tl.load(b + (k[:, None] * N + column if B_TRANSPOSED else column * K + k[:, None]))
        if A_IN_REGISTERS:
            left = tl.where(left == left, left, 0)
        sums = tl.dot(left, right, sums, input_precision=PRECISION, out_dtype=out.dtype.element_ty)
    tl.store(out + row * N + column, sums)


@triton.jit
def described_product(a, b, out, down, across, depth, PRECISION: tl.constexpr):
    """A persistent kernel on tensor descriptors. `down`, `across` and `depth` count tiles."""
    BM: tl.constexpr = a.block_shape[0]
    BN: tl.constexpr = b.block_shape[0]
    BK: tl.constexpr = a.block_shape[1]
    gdc_wait()
    gdc_launch_dependents()
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row = tile // across * BM
        column = tile % across * BN
        sums = tl.zeros((BM, BN), tl.float32)
        for step in range(depth):
            sums = tl.dot(a.load([row, step * BK]), b.load([column, step * BK]).T, sums, input_precision=PRECISION)
        out.store([row, column], sums)


@triton.jit
def move_box(source, target, plane, row, column):
    """From a corner of the source to the same corner of the target, or as near as a store may start."""
    box = source.load([plane, row, column])
    target.store([tl.maximum(plane, 0), tl.maximum(row, 0), tl.maximum(column, 0)], box + 1)


@triton.jit
def attention(queries, keys, values, out, length, D: tl.constexpr, BM: tl.constexpr, PRECISION: tl.constexpr):
    feature = tl.arange(0, D)[None, :]
    at = (tl.program_id(0) * BM + tl.arange(0, BM)[:, None]) * D + feature
    own = tl.load(queries + at)
    largest = tl.full((BM,), -1e30, tl.float32)
    total = tl.zeros((BM,), tl.float32)
    sums = tl.zeros((BM, D), tl.float32)
    for start in range(0, length, 64):
        key = start + tl.arange(0, 64)
        block = key[:, None] * D + feature
        scores = tl.dot(own, tl.load(keys + block, key[:, None] < length, 0.0).T, input_precision=PRECISION)
        scores = tl.where(key[None, :] < length, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_largest[:, None])
        decay = tl.exp2(largest - new_largest)
        seen = tl.load(values + block, key[:, None] < length, 0.0)
        sums = tl.dot(weights.to(seen.dtype), seen, sums * decay[:, None], input_precision=PRECISION)
        total = total * decay + tl.sum(weights, 1)
        largest = new_largest
    tl.store(out + at, sums / total[:, None])
