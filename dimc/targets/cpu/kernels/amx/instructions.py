"""The AMX micro-kernel: 32 x 32 float32 sums in four tile registers, and two more for each factor.

A tile has 16 rows of 16 words, and a factor's word holds two bfloat16s. A step multiplies 32 features:

    left    32 rows, each with 16 words of its own features
    right   16 lines, one for each pair of features, each with a word for each of 32 columns

LLVM knows nothing of the tiles. They keep their values from one piece of assembly to the next.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dimc.format.dtypes import stored_itemsize
from dimc.targets.common.emit.code import Ssa, listed
from dimc.targets.common.emit.mlir_types import I32, I64, INDEX, vector
from dimc.targets.cpu.kernels.kernel import Kernel, Memory

SIDE = 32  # The rows and the columns of the sums, and the features of a step.
STEP_WORDS = 16
_HALF = 16
# Palette 1, in which each of eight tiles has rows of 64 bytes, and 16 of those.
_CONFIG = [1, 0, 0, 0, *[0x00400040] * 4, 0, 0, 0, 0, *[0x10101010] * 2, 0, 0]
# The sums are tmm0 to tmm3. Each load comes as late as it can, since it waits for the last product that read its tile.
_STEP = (
    "tileloadd ($0,$2), %tmm4",
    "tileloadd ($3,$4), %tmm6",
    "tdpbf16ps %tmm6, %tmm4, %tmm0",
    "tileloadd 64($3,$4), %tmm7",
    "tdpbf16ps %tmm7, %tmm4, %tmm1",
    "tileloadd ($1,$2), %tmm5",
    "tdpbf16ps %tmm6, %tmm5, %tmm2",
    "tdpbf16ps %tmm7, %tmm5, %tmm3",
)


def in_steps(features: int) -> int:
    """Round features up to whole steps."""
    return -(-features // SIDE) * SIDE


@contextmanager
def configured(kernel: Kernel, *, is_needed: bool = True) -> Iterator[None]:
    """Configure the tiles for the code inside. Releasing them afterwards spares Linux from saving them."""
    if not is_needed:
        yield
        return
    config = kernel.stack(len(_CONFIG), "int32")
    type = vector(len(_CONFIG), I32)
    config.set_vector(kernel.value(f"arith.constant dense<{_CONFIG}> : {type}", type))
    _assembly(kernel, ["ldtilecfg ($0)"], [_address(config)])
    yield
    _assembly(kernel, ["tilerelease"], [])


def clear_sums(kernel: Kernel) -> None:
    _assembly(kernel, [f"tilezero %tmm{tile}" for tile in range(4)], [])


def load_sums(kernel: Kernel, sums: Memory, stride: int) -> None:
    _move_sums(kernel, "tileloadd {place}, {tile}", sums, stride)


def store_sums(kernel: Kernel, sums: Memory, stride: int) -> None:
    _move_sums(kernel, "tilestored {tile}, {place}", sums, stride)


def add_step(
    kernel: Kernel, left: Memory, left_stride: int, right: Memory, right_stride: int, lower: Memory | None = None
) -> None:
    """Add a step's products to the sums. The strides count words. `lower` stands in for the left's last 16 rows."""
    left_bytes = 4 * left_stride
    lower = lower or left + _HALF * left_bytes // stored_itemsize(left.dtype)
    strides = [kernel.constant(each, I64) for each in (left_bytes, 4 * right_stride)]
    _assembly(kernel, _STEP, [_address(left), _address(lower), strides[0], _address(right), strides[1]])


def _move_sums(kernel: Kernel, form: str, sums: Memory, stride: int) -> None:
    offsets = [4 * (row * stride + column) for row in (0, _HALF) for column in (0, _HALF)]
    lines = [form.format(place=f"{offset}($0,$1)", tile=f"%tmm{tile}") for tile, offset in enumerate(offsets)]
    _assembly(kernel, lines, [_address(sums), kernel.constant(4 * stride, I64)])


def _address(memory: Memory) -> Ssa:
    buffer = memory.memref
    start = buffer.code.value(f"memref.extract_aligned_pointer_as_index {buffer} : {buffer.type} -> index", INDEX)
    return (start + memory.offset * stored_itemsize(memory.dtype)).convert("arith.index_cast", I64)


def _assembly(kernel: Kernel, lines: Sequence[str], operands: Sequence[Ssa]) -> None:
    constraints = ",".join([*"r" * len(operands), "~{memory}"])
    signature = f"({listed(each.type for each in operands)}) -> ()"
    text = "; ".join(lines)
    kernel.line(f'llvm.inline_asm has_side_effects "{text}", "{constraints}" {listed(operands)} : {signature}')
