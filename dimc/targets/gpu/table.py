"""The table of a GPU's kernels and their limits, and the lowering of the contractions that no fused op took."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from dimc.format.dtypes import FLOAT8, HALVES
from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Block, Op, Value
from dimc.ir.ops.attention import PAGES, ROWS
from dimc.ir.ops.contraction import PRECISIONS
from dimc.ir.types import TensorType
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import Position, product
from dimc.targets.common.emit.mlir_types import element_type
from dimc.targets.common.emit.rounding import as_factor
from dimc.targets.common.emit.summation import LONGEST_DEPTH, blocked_sum, most_terms, row_blocks
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import is_computable
from dimc.targets.gpu import long_products, loops
from dimc.targets.gpu.backend import Backend
from dimc.targets.gpu.maps.appends import lower_append
from dimc.targets.gpu.maps.distances import bias_view
from dimc.targets.gpu.maps.kernel import with_maps
from dimc.targets.gpu.maps.reductions import lower_reduce
from dimc.targets.gpu.maps.updates import lower_store
from dimc.targets.gpu.problems.attention import DecodeAttentionProblem, FlashAttentionProblem
from dimc.targets.gpu.problems.attention_sum import AttentionSumProblem
from dimc.targets.gpu.problems.common import MOST_BESIDE_EXTRAS
from dimc.targets.gpu.problems.depthwise import DepthwiseProblem
from dimc.targets.gpu.problems.matmul import MatmulProblem
from dimc.targets.gpu.problems.paged_attention import PagedAttentionProblem
from dimc.targets.gpu.problems.row_reduction import RowReductionProblem
from dimc.targets.gpu.segment_sort import segments_of
from dimc.targets.gpu.tiled import argmax, cache_writes, depthwise, sampling, scan, scatter, selection
from dimc.targets.gpu.twins import is_twin, twin_of, twin_sums
from dimc.targets.iree.kernels.table import (
    KernelEntry,
    Kernels,
    rules_of,
    too_few_queries,
    too_many,
    unsuited_timesteps,
)
from dimc.targets.iree.lowering.functions import Lowering, LoweringRule
from dimc.targets.iree.rules import RULES

_MOST_OPERANDS = 14  # CUDA takes 16 buffers, and each buffer's offset is one of Vulkan's 32 constants.
_FEWEST_QUERIES = 16
_LARGEST_PAGED_HEAD = 256
_SHORT_SUM = 1024
_MANY_ELEMENTS = 32


@dataclass(frozen=True)
class Gpu:
    """A back end, and what its device can do.

    `largest_flash_head` and `largest_head` bound the key features of attention for many queries, and for one.
    `longest_row` bounds a row's length times its number of passes.
    """

    backend: Backend
    largest_flash_head: float
    largest_head: float = math.inf
    longest_row: float = math.inf
    result_types: Collection[str] = PRECISIONS
    inexact_steps: Collection[Op] = ()
    reduces_by_block: bool = True  # IREE gives each element of a reduction's result a whole block.
    most_threads: int = 128
    most_iterations: int | None = None  # The limit on all loops in one launch together.

    @property
    def kernels(self) -> Kernels:
        """The kernel of each fused op."""
        return {
            ops.Attention: KernelEntry(self._flash_attention, self._refuses_flash_attention, self._computes),
            ops.AttentionSum: KernelEntry(self._attention_sum, self._refuses_attention_sum, self._computes),
            ops.FusedLinear: KernelEntry(
                self._linear,
                self._refuses_linear,
                self._computes,
                self._leaves_residual,
                input_types={"int4": ("bfloat16", "float16")} if self.backend.stores_halves else {},
            ),
            ops.Depthwise: KernelEntry(self._depthwise, self._refuses_depthwise, self._computes),
            ops.RowReduction: KernelEntry(self._normalize, self._refuses_normalize, self._computes),
            ops.DecodeAttention: KernelEntry(self._decode_attention, self._refuses_attention, self._computes),
            ops.RaggedMatmul: KernelEntry(self._product),
            ops.Sample: KernelEntry(partial(sampling.lower, self.most_threads)),
            ops.CachedAttention: KernelEntry(self._paged_attention, self._refuses_paged, self._computes),
        }

    @property
    def rules(self) -> dict[type[Op], LoweringRule]:
        limits = loops.DeviceLimits(self.most_threads, self.most_iterations, self.inexact_steps)
        plain: dict[type[Op], LoweringRule] = {
            ops.Append: partial(lower_append, self._computes),
            ops.Dot: self._dot,
            ops.Cumulate: scan.lower_cumulate,
            ops.Overwrite: cache_writes.lower_overwrite,
            ops.Reduce: partial(lower_reduce, self._computes),
            ops.Scatter: scatter.lower_scatter,
            ops.Sort: selection.lower_sort,
            ops.Store: partial(lower_store, self._computes),
            ops.While: partial(loops.lower_while, limits),
        }
        return with_maps(RULES | plain, self._computes) | rules_of(self.kernels)

    def _computes(self, step: Value) -> bool:
        return is_computable(step) and step.op not in self.inexact_steps

    def _leaves_residual(self, op: ops.FusedLinear) -> bool:
        """Return whether the addition of a residual is left to the next kernel.

        A large 16-bit tile is alone on its multiprocessor, so nothing hides the time that its epilogue loads for.
        """
        return self.backend.stores_halves and op.operand_type in (*HALVES, FLOAT8)

    def _refuses_result(self, dtype: str) -> str | None:
        return None if dtype in self.result_types else f"the device cannot store {dtype}"

    def _refuses_region(self, region: Block, operands: Sequence[TensorType]) -> str | None:
        return self._refuses_result(region.results[0].dtype) or too_many(operands, _MOST_OPERANDS)

    def _refuses_linear(self, op: ops.FusedLinear, operands: Sequence[TensorType]) -> str | None:
        if op.operand_type == "int8":
            return "the kernel multiplies only floats"
        if op.operand_type == FLOAT8 and not self.backend.quantize_rows:
            return "only Triton's kernels multiply float8"
        if op.operand_type == FLOAT8 and (op.groups > 1 or len(operands) > MOST_BESIDE_EXTRAS):
            return f"in float8 the kernel takes one group and {MOST_BESIDE_EXTRAS} tensors"
        if op.has_open_rows:
            return "a few more rows cost nothing here"
        if op.argmax and op.groups > 1:
            return "an argmax across groups is a kernel of its own here"
        return self._refuses_region(op.epilogue, operands)

    def _refuses_depthwise(self, op: ops.Depthwise, operands: Sequence[TensorType]) -> str | None:
        if most_terms(op.dims) > LONGEST_DEPTH:
            return f"the kernel sums at most {LONGEST_DEPTH} taps accurately"
        return self._refuses_region(op.epilogue, operands)

    def _refuses_normalize(self, op: ops.RowReduction, operands: Sequence[TensorType]) -> str | None:
        passes = 1 + sum(isinstance(step.op, ops.Reduce) for step in op.body.values)
        if (op.dim.dimension or op.dim.max or math.inf) * passes > self.longest_row:
            return f"{op.dim} may be too long for one shader's loops; give it a max"
        return self._refuses_region(op.body, operands)

    def _refuses_attention(self, op: ops.AnyAttention, operands: Sequence[TensorType]) -> str | None:
        if op.key_dim.size > self.largest_head:
            return f"a head has {op.key_dim.size} features, and the kernel takes {self.largest_head}"
        refusals = map(self._refuses_result, [op.result_type, *(each.dtype for each in operands[: op.FACTOR_COUNT])])
        return next(filter(None, refusals), None) or too_many(operands, _MOST_OPERANDS)

    def _refuses_flash_attention(self, op: ops.Attention, operands: Sequence[TensorType]) -> str | None:
        if op.key_dim.size > self.largest_flash_head:
            return f"a head has {op.key_dim.size} features, and the kernel takes {self.largest_flash_head}"
        return (
            too_few_queries(op, _FEWEST_QUERIES)
            or too_many(operands, _MOST_OPERANDS - len(ROWS) - len(op.distances))
            or self._refuses_result(op.result_type)
        )

    def _refuses_attention_sum(self, op: ops.AttentionSum, operands: Sequence[TensorType]) -> str | None:
        if (size := max(dim.size for dim in (op.key_dim, *op.second_dim))) > self.largest_flash_head:
            return f"a head has {size} features, and the kernel takes {self.largest_flash_head}"
        return self._refuses_flash_attention(op, operands)

    def _refuses_paged(self, op: ops.CachedAttention, operands: Sequence[TensorType]) -> str | None:
        return (
            unsuited_timesteps(op, operands, _LARGEST_PAGED_HEAD)
            or too_many(operands, _MOST_OPERANDS - len(ROWS) - len(PAGES))
            or self._refuses_attention(op, operands)
        )

    def _linear(self, low: Lowering, op: ops.FusedLinear, value: Value) -> SsaTensor | None:
        low.code.limit_loop(op.weight_dims, "a matmul")
        if is_twin(low, value, self.backend):
            return None
        twin = twin_of(low, value, self.backend)
        segments = segments_of(low, op, value) if op.experts else None
        result = self.backend.matmul(low, MatmulProblem.of_linear(low, op, value, self.backend, twin, segments))
        return argmax.best_columns(low, result, self.most_threads) if op.argmax else result

    def _depthwise(self, low: Lowering, op: ops.Depthwise, value: Value) -> SsaTensor:
        return depthwise.launch(low, DepthwiseProblem.of(low, op, value))

    def _product(self, low: Lowering, op: ops.Dot | ops.RaggedMatmul, value: Value) -> SsaTensor:
        low.code.limit_loop(op.dims, "a matmul")
        return self.backend.matmul(low, MatmulProblem.of_product(low, op, value))

    def _flash_attention(self, low: Lowering, op: ops.PackedAttention, value: Value) -> SsaTensor:
        low.code.limit_loop([op.padded[1]], "attention")
        problem = FlashAttentionProblem.of(low, op, value, partial(bias_view, self._computes))
        return self.backend.flash_attention(low, problem)

    def _attention_sum(self, low: Lowering, op: ops.PackedAttentionSum, value: Value) -> SsaTensor:
        low.code.limit_loop([op.padded[1]], "attention")
        if self.backend.twin_sums and (pair := twin_sums(low, value, _MOST_OPERANDS)):
            problems = (AttentionSumProblem.of(low, own, each) for each, own in pair.items())
            low.define(dict(zip(pair, self.backend.twin_sums(low, *problems), strict=True)))
            return low[value]
        return self.backend.attention_sum(low, AttentionSumProblem.of(low, op, value))

    def _decode_attention(self, low: Lowering, op: ops.DecodeAttention, value: Value) -> SsaTensor:
        low.code.limit_loop([op.keys], "attention")
        return self.backend.decode_attention(low, DecodeAttentionProblem.of(low, op, value))

    def _paged_attention(self, low: Lowering, op: ops.PagedAttention, value: Value) -> SsaTensor:
        low.code.limit_loop([op.padded[1]], "attention")
        factors = cache_writes.prepare_factors(
            low, op, value, op.operand_type if self.backend.stores_halves else "float32"
        )
        return self.backend.paged_attention(low, PagedAttentionProblem.of(low, op, value, factors))

    def _normalize(self, low: Lowering, op: ops.RowReduction, value: Value) -> SsaTensor:
        return self.backend.row_reduction(low, RowReductionProblem.of(low, op, value, self.backend.stores_halves))

    def _dot(self, low: Lowering, op: ops.Dot, value: Value) -> SsaTensor | None:
        """Lower a contraction that no fused op took.

        IREE's own matmul would launch a block for each element of the result.
        """
        _, rows, columns = op.groups(*(operand.dims for operand in value.operands))
        if _is_unit(op.dims):
            return RULES[ops.Dot](low, op, value)
        is_matrix = not _is_unit(rows) and not _is_unit(columns)
        if is_matrix and value.dtype == "float32":
            is_long = long_products.is_long(op, value)
            return long_products.lower(self.backend, low, op, value) if is_long else self._product(low, op, value)
        is_short = math.prod(dim.dimension or math.inf for dim in op.dims) <= _SHORT_SUM
        if is_matrix or (self.reduces_by_block and (is_short or _are_many(value.dims))):
            return _sum_in_each_thread(low, op, value)
        return RULES[ops.Dot](low, op, value)


def _are_many(dims: Sequence[DimExpr]) -> bool:
    """Whether these dims have elements enough for a warp, whatever the call."""
    return math.prod(dim.dimension or 1 for dim in dims) >= _MANY_ELEMENTS


def _is_unit(dims: Sequence[DimExpr]) -> bool:
    return all(dim.dimension == 1 for dim in dims)


def _sum_in_each_thread(low: Lowering, op: ops.Dot, value: Value) -> SsaTensor:
    """Lower a contraction with one thread for each element of its result."""
    code = low.code
    code.limit_loop(op.dims, "a matmul")
    factors = [code.unfused(as_factor(code, each, op)) for each in low.operands(value)]
    larger_first = sorted(factors, key=lambda each: -len(each.dims))
    dims = unique(dim for each in larger_first for dim in each.dims if dim not in op.dims)
    depth = product(map(code.size, op.dims))

    def element(position: Position, _: Sequence[Ssa]) -> Ssa:
        def step(number: Ssa, total: Sequence[Ssa]) -> list[Ssa]:
            at = {dim: position(dim) for dim in dims}
            for dim in reversed(op.dims):
                at[dim] = number % code.extent(dim)
                number //= code.extent(dim)
            left, right = (code.element(each, [at[dim] for dim in each.dims]) for each in factors)
            return [total[0] + left * right]

        zero = code.constant(0, element_type(value.dtype))
        return blocked_sum(code, 0, depth, 1, [zero], step, row_blocks(most_terms(op.dims), 1))[0]

    return code.generate(dims, value.dtype, [], element)
