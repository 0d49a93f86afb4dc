"""The CPU's kernels and their limits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dimc.format.dtypes import FLOAT8
from dimc.ir import ops
from dimc.ir.graph import Block, Op
from dimc.ir.ops.contraction import group_size
from dimc.ir.types import TensorType
from dimc.targets.common.emit.summation import LONGEST_DEPTH, most_terms
from dimc.targets.cpu.kernels import depthwise, matmul, row_reduction, sampling, winograd
from dimc.targets.cpu.kernels.attention import decode, flash, paged, sums
from dimc.targets.cpu.kernels.elementwise import is_in_float32
from dimc.targets.cpu.kernels.linear.right_factor import SMALLEST_GROUP
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.kernels.table import KernelEntry, Kernels, too_few_queries, too_many, unsuited_timesteps

_MOST_OPERANDS = 24
_FEWEST_QUERIES = 9  # They lie across a vector's lanes.
_LONG_ROW = 64
_DEEPEST_LAYER = 2**18


def kernels_for(machine: Machine) -> Kernels:
    """Return the kernel of each fused op for this vector unit."""
    # A tile of integers would have to leave its register for each group's scale. Widening 8-bit weights costs less,
    # but widening 4-bit ones would take longer than a decoding step waits for them.
    input_types = {"w8a8": ["bfloat16"]} if machine.has_amx else {}
    table: dict[type[Op], KernelEntry] = {
        ops.Attention: KernelEntry(
            partial(flash.lower, machine),
            _refuses_attention,
            input_types=dict.fromkeys(["w8a8", "int4"], _narrow_attention(machine)),
        ),
        ops.AttentionSum: KernelEntry(partial(sums.lower, machine), _refuses_attention),
        ops.Depthwise: KernelEntry(partial(depthwise.lower, machine), _refuses_depthwise, is_in_float32),
        ops.FusedLinear: KernelEntry(
            partial(winograd.lower, machine), _refuses_linear, is_in_float32, input_types=input_types
        ),
        ops.RowReduction: KernelEntry(partial(row_reduction.lower, machine), _refuses_row_reduction, is_in_float32),
        ops.DecodeAttention: KernelEntry(partial(decode.lower, machine), _refuses_decode_attention),
        ops.CachedAttention: KernelEntry(partial(paged.lower, machine), _refuses_paged_attention),
        ops.Sample: KernelEntry(partial(sampling.lower, machine)),
        ops.RaggedMatmul: KernelEntry(partial(matmul.lower, machine)),
    }
    # A CPU that multiplies bfloat16 as float32 would only have to widen such a result again.
    return {kind: replace(entry, narrows_results=machine.multiplies_bfloat16) for kind, entry in table.items()}


def _narrow_attention(machine: Machine) -> list[str]:
    if machine.has_amx:
        return ["bfloat16"]
    return ["int16", *(["bfloat16"] if machine.dot_product(16) else [])] if machine.int16_product else []


def _refuses_region(region: Block, operands: Sequence[TensorType], dtypes: Sequence[str] = ("float32",)) -> str | None:
    if any(each.dtype not in dtypes for each in region.arguments):
        return f"the kernel reads only {' and '.join(dtypes)} there"
    return _refuses_result(region.results[0].dtype) or too_many(operands, _MOST_OPERANDS)


def _refuses_result(dtype: str) -> str | None:
    return None if dtype in ("float32", "bfloat16") else f"the kernel does not write {dtype}"


def _refuses_linear(op: ops.FusedLinear, operands: Sequence[TensorType]) -> str | None:
    if most_terms(op.weight_dims) > _DEEPEST_LAYER:
        return f"the kernel sums at most {_DEEPEST_LAYER} terms accurately"
    if op.operand_type == FLOAT8:
        return "the kernel does not multiply float8"
    if op.operand_type == "int8" and (operands[1].dtype != "int8" or group_size(op.weight_dims) < SMALLEST_GROUP):
        return f"the kernel multiplies int8 only by stored levels, and in groups of {SMALLEST_GROUP} or more"
    if op.has_group_scales and op.operand_type != "int8":
        return "the kernel multiplies levels in groups only by int8"
    return _refuses_region(op.epilogue, operands)


def _refuses_depthwise(op: ops.Depthwise, operands: Sequence[TensorType]) -> str | None:
    if op.channels.size < depthwise.FEWEST_CHANNELS:
        return f"its {op.channels.size} channels would not fill a vector"
    if most_terms(op.dims) > LONGEST_DEPTH:
        return f"the kernel sums at most {LONGEST_DEPTH} taps accurately"
    if op.epilogue.results[0].dtype != "float32":
        return "the kernel writes only float32"
    return _refuses_region(op.epilogue, operands)


def _refuses_row_reduction(op: ops.RowReduction, operands: Sequence[TensorType]) -> str | None:
    if not op.body.results[0].dims and (op.dim.dimension or 0) < _LONG_ROW:
        return f"a row that is only reduced repays a kernel from a static length of {_LONG_ROW} on"
    return _refuses_region(op.body, operands, ("float32", "bool"))


def _refuses_any_attention(op: ops.AnyAttention, operands: Sequence[TensorType]) -> str | None:
    return _refuses_result(op.result_type) or too_many(operands, _MOST_OPERANDS - 5)


def _refuses_decode_attention(op: ops.DecodeAttention, operands: Sequence[TensorType]) -> str | None:
    if "is_open" in op.operand_names:
        return "the kernel takes all rows"
    return "the kernel sums in its result" if op.result_type != "float32" else _refuses_any_attention(op, operands)


def _refuses_paged_attention(op: ops.CachedAttention, operands: Sequence[TensorType]) -> str | None:
    return unsuited_timesteps(op, operands, paged.LARGEST_HEAD) or _refuses_any_attention(op, operands)


def _refuses_attention(op: ops.Attention, operands: Sequence[TensorType]) -> str | None:
    if op.operand_type == "int16" and (op.distances or any(dim.size % 16 for dim in (op.key_dim, op.value_dim))):
        return "the kernel multiplies int16 only for heads of a multiple of 16 features, without relative positions"
    return too_few_queries(op, _FEWEST_QUERIES) or _refuses_any_attention(op, operands)
