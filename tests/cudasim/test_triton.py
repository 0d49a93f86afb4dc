"""What Triton compiles for sm_90a, against NumPy and against what it compiles for sm_80."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest
import triton
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.cudasim import triton_kernels as kernels
from tests.support.cuda_driver import call, driver, tensor_map

DTYPES = {"fp16": np.float16, "bf16": bfloat16, "fp32": np.float32, "i8": np.int8, "i32": np.int32}
DTYPES["fp8e4nv"] = float8_e4m3fn
NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
M, N, K = 128, 256, 256
FEWEST_COLUMNS = 16 if triton.__version__.startswith(("3.6.", "3.7.")) else 8  # For which Triton uses wgmma.


@dataclass
class Boxes:
    """An array that a kernel takes as a tensor descriptor."""

    array: np.ndarray
    box: list[int]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def compile_for(arch, function, arguments, warps, stages, constants):
    def type_of(argument):
        if isinstance(argument, Boxes):
            return f"tensordesc<{NAMES[argument.array.dtype]}[{','.join(map(str, argument.box))}]>"
        return "i32" if isinstance(argument, int) else f"*{NAMES[argument.dtype]}"

    types = [*map(type_of, arguments), *["constexpr"] * len(constants)]
    aligned = {(at,): [["tt.divisibility", 16]] for at, each in enumerate(types) if each[0] == "*"}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), constants, aligned)
    options = {"num_warps": warps, "num_stages": stages, "ptx_version": 86, "enable_fp_fusion": True}
    return triton.compile(source, GPUTarget("cuda", arch, 32), options)


def run(stream, function, grid, *arguments, arch=90, warps=4, stages=3, **constants):
    """Copies the arrays to the device and back, and returns the PTX."""
    kernel = compile_for(arch, function, arguments, warps, stages, constants)
    descriptions = iter(kernel.metadata.tensordesc_meta or [])
    arrays = {}
    values = []
    for argument in arguments:
        if isinstance(argument, int):
            values.append(ctypes.c_int32(argument))
            continue
        array = argument.array if isinstance(argument, Boxes) else argument
        address = stream.upload(array)
        arrays[address] = array
        if array is argument:
            values.append(address)
            continue
        description = next(descriptions)
        values.append(tensor_map(address, array, description["block_size"], description["swizzle"]))
        values += [*map(ctypes.c_int32, array.shape), *(stride // array.itemsize for stride in array.strides)]
    loaded = stream.load(kernel.asm["ptx"], kernel.metadata.name)
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", loaded, limit, kernel.metadata.shared)
    stream.launch(loaded, grid, 32 * warps, *values, 0, 0, shared=kernel.metadata.shared)  # With 2 scratch pointers.
    for address, array in arrays.items():
        stream.download(address, array)
    return kernel.asm["ptx"]


def random(name, *shape):
    values = np.random.default_rng(shape).normal(size=shape)
    return (values * 30 if name == "i8" else values).astype(DTYPES[name])


def multiplied(stream, a, b, tile, form="", sums="fp32", precision="tf32", **options):
    """`form` has A or B for a transposed operand, and R for an A in registers. Returns the product and the PTX."""
    out = np.zeros((len(a), len(b)), DTYPES[sums])
    operands = [each.T.copy() if letter in form else each for letter, each in zip("AB", (a, b), strict=True)]
    sizes = dict(zip(("M", "N", "K", "BM", "BN", "BK"), (*out.shape, a.shape[1], *tile), strict=True))
    forms = {"A_TRANSPOSED": "A" in form, "B_TRANSPOSED": "B" in form, "A_IN_REGISTERS": "R" in form}
    grid = (len(a) // tile[0], len(b) // tile[1], 1)
    return out, run(stream, kernels.product, grid, *operands, out, **sizes, **forms, PRECISION=precision, **options)


def by_mma(stream, a, b, **options):
    out, ptx = multiplied(stream, a, b, (16, 16, 32), arch=80, warps=1, **options)
    assert "mma.sync" in ptx
    return out


@pytest.mark.thorough
def test_wgmma_multiplies_float8(stream):
    a, b = random("fp8e4nv", M, K), random("fp8e4nv", N, K)
    got, ptx = multiplied(stream, a, b, (64, 32, 64))
    assert "f32.e4m3.e4m3" in ptx
    assert_allclose(got, a.astype(float) @ b.astype(float).T, rtol=1e-6, atol=1e-5)


# The innermost side of a tile sets its swizzle: 32, 64 or 128 bytes, or none for 16.
@pytest.mark.parametrize(
    ("name", "tile", "form", "warps"),
    [
        ("fp16", (64, 32, 64), "", 4),
        ("bf16", (64, 32, 32), "AB", 4),
        ("fp32", (64, 16, 16), "", 4),
        thorough("fp16", (128, 256, 64), "", 8),
        thorough("fp16", (128, 128, 128), "AB", 4),
        thorough("fp16", (64, 256, 32), "B", 8),
        thorough("fp16", (64, 16, 16), "B", 4),
        thorough("fp16", (64, FEWEST_COLUMNS, 32), "B", 4),
        thorough("fp16", (64, 64, 64), "R", 4),
        thorough("bf16", (128, 64, 16), "", 4),
        thorough("bf16", (64, 64, 32), "RB", 4),
        thorough("fp32", (128, 64, 32), "", 4),
        thorough("fp32", (64, 32, 16), "RB", 4),
        thorough("i8", (64, 32, 64), "", 4),
    ],
    ids=str,
)
def test_wgmma_gives_the_bits_of_mma(stream, name, tile, form, warps):
    a, b = random(name, M, K), random(name, N, K)
    sums = "i32" if name == "i8" else "fp32"
    got, ptx = multiplied(stream, a, b, tile, form, sums, warps=warps)
    assert "wgmma.mma_async" in ptx
    assert got.tobytes() == by_mma(stream, a, b, sums=sums).tobytes()
    if name == "fp32":
        a, b = ((each.view(np.int32) & ~0x1FFF).view(np.float32) for each in (a, b))
    assert_allclose(got, a.astype(float) @ b.astype(float).T, rtol=0, atol=1e-4)


@pytest.mark.thorough
def test_sums_in_float16(stream):
    a, b = random("fp16", M, K), random("fp16", N, K)
    got, ptx = multiplied(stream, a, b, (64, 32, 32), sums="fp16")
    assert "k16.f16.f16.f16" in ptx
    assert_array_equal(got, by_mma(stream, a, b, sums="fp16"))


@pytest.mark.thorough
def test_three_products_in_tf32_come_near_float32(stream):
    a, b = random("fp32", M, K), random("fp32", N, K)
    got, ptx = multiplied(stream, a, b, (128, 64, 32), precision="tf32x3")
    assert "wgmma.mma_async" in ptx
    assert_allclose(got, a.astype(float) @ b.astype(float).T, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "tile", "warps"),
    [
        ("fp16", (64, 64, 64), 4),
        thorough("fp16", (128, 128, 64), 8),
        thorough("bf16", (64, 32, 32), 4),
        thorough("bf16", (64, 16, 16), 4),
        thorough("fp16", (16, 32, 128), 2),
        thorough("fp32", (128, 64, 32), 4),
    ],
    ids=str,
)
def test_tensor_descriptors_pad_and_clip_a_product(stream, name, tile, warps):
    a, b = random(name, M, K), random(name, N, K)
    a[:, 200:] = 0
    got = np.zeros((100, 180), np.float32)
    rows, columns, depth = tile
    boxes = Boxes(a[:100, :200].copy(), [rows, depth]), Boxes(b[:180, :200].copy(), [columns, depth])
    counts = map(triton.cdiv, (100, 180, 200), tile)
    arguments = *boxes, Boxes(got, [rows, columns]), *counts
    ptx = run(stream, kernels.described_product, 2, *arguments, warps=warps, PRECISION="tf32x3")
    assert "cp.async.bulk.tensor.2d" in ptx
    assert_allclose(got, (a.astype(float) @ b.astype(float).T)[:100, :180], rtol=0, atol=1e-4)
    if name != "fp32":
        assert_array_equal(got, by_mma(stream, a, b)[:100, :180])


@pytest.mark.parametrize("width", [16, thorough(4), thorough(8), thorough(64)])
@pytest.mark.parametrize("corner", [(0, 0, 0), (2, 5, 12), (-1, -3, -4), (3, 0, 0)], ids=str)
def test_a_box_may_hang_over_any_side(stream, corner, width):
    source = random("fp32", 3, 9, 20)
    got = np.zeros((4, 10, 24), np.float32)
    box = [2, 8, width]
    assert "tensor.3d" in run(stream, kernels.move_box, 1, Boxes(source, box), Boxes(got, box), *corner)

    def window(starts):
        return tuple(slice(start, start + side) for start, side in zip(starts, box, strict=True))

    want = np.zeros((80, 80, 80), np.float32)
    want[window(np.maximum(corner, 0))] = np.pad(source, 64)[window(np.add(corner, 64))] + 1
    assert_array_equal(got, want[:4, :10, :24])


# The weights are rounded to the type of the values.
@pytest.mark.parametrize(
    ("name", "rows", "warps", "tolerance"),
    [("fp16", 64, 4, 1e-3), thorough("bf16", 128, 8, 8e-3), thorough("fp32", 64, 4, 1e-5)],
)
def test_attention(stream, name, rows, warps, tolerance):
    queries = random(name, 128, 64) / DTYPES[name](8)
    keys, values = random(name, 2, 300, 64)
    got = np.zeros((128, 64), np.float32)
    arguments = queries, keys, values, got, 300
    ptx = run(stream, kernels.attention, 128 // rows, *arguments, warps=warps, D=64, BM=rows, PRECISION="tf32x3")
    assert "wgmma.mma_async" in ptx
    weights = 2 ** (queries.astype(float) @ keys.astype(float).T)
    assert_allclose(got, weights / weights.sum(1, keepdims=True) @ values.astype(float), rtol=0, atol=tolerance)
