"""Launches the Triton kernel for each problem. One smaller than a tensor core's tile goes to the MLIR back end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from dimc.format.dtypes import FLOAT8, HALVES
from dimc.ir import ops
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.summation import row_blocks
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.storage import PanelRules
from dimc.targets.gpu.float8 import Float8Rows, keep_float8_copy
from dimc.targets.gpu.launching import ceildiv, fitted
from dimc.targets.gpu.operands import Strided, keep_narrow_copy
from dimc.targets.gpu.problems.attention import DecodeAttentionProblem, FlashAttentionProblem
from dimc.targets.gpu.problems.attention_sum import AttentionSumProblem, sum_output
from dimc.targets.gpu.problems.matmul import MatmulProblem
from dimc.targets.gpu.problems.paged_attention import PagedAttentionProblem
from dimc.targets.gpu.problems.row_reduction import RowReductionProblem
from dimc.targets.gpu.tiled import TiledBackend
from dimc.targets.gpu.triton.compiler import HOPPER
from dimc.targets.gpu.triton.decode_launch import launch_decode_attention
from dimc.targets.gpu.triton.kernels import attention, rounding, row_reduction
from dimc.targets.gpu.triton.launch import Form, launch
from dimc.targets.gpu.triton.matmul_forms import matmul_forms
from dimc.targets.gpu.triton.paged_launch import launch_paged_attention
from dimc.targets.gpu.triton.regions import RegionFunction
from dimc.targets.gpu.triton.sum_launch import launch_attention_sum
from dimc.targets.gpu.triton.tiles import MMA_SIDE
from dimc.targets.iree.lowering.functions import Lowering

_ELEMENTS_PER_BLOCK = 2048  # This applies to the kernels that use no tensor cores.
_LONGEST_BLOCK = 2**14


def _is_small(*sizes: Size) -> bool:
    return any(isinstance(size, int) and size < MMA_SIDE for size in sizes)


def _operand_type(op: ops.Contraction) -> Any:
    return getattr(tl, op.operand_type)


def _panel_width(op: ops.FusedLinear, columns: int, depth: int, dtype: str) -> int:
    """Choose the width of a weight's panels.

    The tensor cores take a weight fastest if each column's depth is contiguous. Scales lie as a tile reads them.
    """
    whole = math.prod(dim.size for dim in op.weight_dims)
    if _is_small(columns, whole) or (op.has_group_scales and op.operand_type not in HALVES):
        return TiledBackend.panels.width(op, columns, depth, dtype)
    if depth == whole:
        return 1
    return math.gcd(columns, MMA_SIDE) if op.experts else MMA_SIDE


@dataclass(frozen=True)
class TritonBackend:
    """The back end that launches Triton's kernels."""

    capability: int
    has_hopper: bool

    panels = PanelRules(_panel_width)
    stores_halves = True

    @property
    def _capabilities(self) -> list[int]:
        return [self.capability, HOPPER] if self.has_hopper else [self.capability]

    def _launch(
        self,
        low: Lowering,
        workload: Sequence[Size],
        out: Strided,
        narrow: Strided | None,
        forms: Callable[[int], Sequence[Form]],
        float8: Float8Rows | None = None,
    ) -> SsaTensor:
        outputs = [out, narrow] if narrow else [out, *(float8 or ())]
        result, *copies = launch(low, workload, outputs, [form for each in self._capabilities for form in forms(each)])
        if narrow:
            keep_narrow_copy(low, result, *copies)
        elif float8:
            keep_float8_copy(low, result, *copies)
        return result

    def argmax_run(self, op: ops.FusedLinear, columns: int) -> int:
        is_small = _is_small(columns, math.prod(dim.size for dim in op.dims)) and op.operand_type != FLOAT8
        return TiledBackend().argmax_run(op, columns) if is_small else fitted(columns, MMA_SIDE)

    def takes_twins(self, columns: int, depth: int) -> bool:
        return not _is_small(columns, depth)

    def quantize_rows(
        self, low: Lowering, source: Strided, target: Float8Rows, rows: Size, true_rows: Strided | None
    ) -> list[SsaTensor]:
        """Quantize each row to float8.

        A row is one block if that can be, since a decoding step waits for each load in turn.
        """
        columns = target.levels.tensor.dims[-1].size
        block_columns = fitted(columns, _LONGEST_BLOCK)
        block_rows = fitted(rows, max(_ELEMENTS_PER_BLOCK // block_columns, 1))
        forms = _without_tensor_cores(
            rounding.quantize_rows,
            source=source,
            levels=target.levels,
            scales=target.scales,
            true_rows=true_rows,
            rows=rows,
            COLUMNS=columns,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=block_columns,
        )
        warps = max(block_columns // 1024, 4)
        every = [replace(form, warps=warps) for each in self._capabilities for form in forms(each)]
        return launch(low, [ceildiv(rows, block_rows)], target, every)

    def matmul(self, low: Lowering, problem: MatmulProblem) -> SsaTensor:
        if _is_small(problem.columns, problem.depth) and not problem.row_scales:
            return TiledBackend.matmul(low, problem)
        workload = problem.entries, problem.rows, problem.columns
        return self._launch(low, workload, problem.out, problem.narrow, lambda each: matmul_forms(problem, each))

    def flash_attention(self, low: Lowering, problem: FlashAttentionProblem) -> SsaTensor:
        """Choose the blocks of attention on packed rows, and launch its kernel."""
        op = problem.op
        if _is_small(op.key_dim.size) and _is_small(op.value_dim.size):
            return TiledBackend.flash_attention(low, problem)
        # The three products of tf32x3 take about four times the registers of a 16-bit one.
        is_half = op.operand_type in HALVES
        widest = 128 if is_half else 64
        key_features = fitted(op.key_dim.size, widest, MMA_SIDE)
        value_features = fitted(op.value_dim.size, widest, MMA_SIDE)
        keys = 32 if is_half else 16
        if max(key_features, value_features) < widest:
            keys *= 2
        queries = fitted(problem.most_queries, 64, MMA_SIDE)
        warps = queries // MMA_SIDE
        if problem.relative:  # Its terms come in square tiles, two of which stay in registers.
            key_features = fitted(op.key_dim.size, 128, MMA_SIDE)
            queries = min(queries, 32 if max(key_features, value_features) <= 64 else MMA_SIDE)
            keys = queries
            warps = 4
        blocks = ceildiv(problem.most_queries, queries)
        parts = math.ceil(op.value_dim.size / value_features)
        wanted = problem.statistics
        statistics = wanted and sum_output(low, wanted)
        arguments = {
            "query": problem.query,
            "key": problem.key,
            "value": problem.value,
            "out": problem.out,
            "statistics": statistics,
            "rows": problem.rows,
            "first_key": problem.first_key,
            "end_key": problem.end_key,
            "captured": problem.captured,
            "relative": problem.relative or (),
            "blocks": blocks,
            "SCORE": None if op.is_plain and is_half and op.scale > 0 else RegionFunction.of(op.score),
            "SCALE": op.scale,
            "OPERAND_TYPE": _operand_type(op),
            "HEADS": problem.heads,
            "KEY_DIM": op.key_dim.size,
            "VALUE_DIM": op.value_dim.size,
            "BLOCK_QUERIES": queries,
            "BLOCK_KEYS": keys,
            "BLOCK_KEY_DIM": key_features,
            "BLOCK_VALUE_DIM": value_features,
            "IS_LONG": problem.is_long,
            "PEELS": is_half,
        }

        def form(capability: int) -> Form:
            is_hopper = capability == HOPPER
            stages = 3 if is_hopper and is_half else 2
            own = arguments | {"OVERLAPS": is_hopper}
            return Form(attention.flash_attention, capability, warps, stages, own)

        programs = problem.row_count * blocks * (problem.heads * parts)
        outputs = [problem.out, statistics] if statistics else [problem.out]
        result, *others = launch(low, [programs], outputs, [*map(form, self._capabilities)])
        if wanted:
            low.define({wanted: others[0]})
        return result

    def attention_sum(self, low: Lowering, problem: AttentionSumProblem) -> SsaTensor:
        return launch_attention_sum(low, problem, None, self._capabilities)[0]

    def twin_sums(self, low: Lowering, problem: AttentionSumProblem, twin: AttentionSumProblem) -> list[SsaTensor]:
        return launch_attention_sum(low, problem, twin, self._capabilities)

    def paged_attention(self, low: Lowering, problem: PagedAttentionProblem) -> SsaTensor:
        if _is_small(problem.op.key_dim.size) and _is_small(problem.op.value_dim.size):
            return TiledBackend.paged_attention(low, problem)
        return launch_paged_attention(low, problem, self._capabilities)

    def decode_attention(self, low: Lowering, problem: DecodeAttentionProblem) -> SsaTensor:
        op = problem.op
        if _is_small(op.key_dim.size) and _is_small(op.value_dim.size):
            return TiledBackend.decode_attention(low, problem)
        return launch_decode_attention(low, problem, self._capabilities)

    def row_reduction(self, low: Lowering, problem: RowReductionProblem) -> SsaTensor:
        """Write a function for each reduction of the region, and launch the kernel with those."""
        if _is_small(problem.columns):
            return TiledBackend.row_reduction(low, problem)
        columns = fitted(problem.columns, _ELEMENTS_PER_BLOCK) if isinstance(problem.columns, int) else 128
        rows = fitted(problem.rows, max(_ELEMENTS_PER_BLOCK // 2 // columns, 1))
        known = [*problem.body.arguments]
        terms = []
        for _, step in problem.reductions:
            terms.append(RegionFunction([*known], step.operands[0]))
            known.append(step)
        forms = _without_tensor_cores(
            row_reduction.row_reduction,
            operands=problem.operands,
            lengths=problem.lengths,
            out=problem.out,
            narrow=problem.narrow,
            float8=problem.float8 or (),
            true_rows=problem.true_rows,
            rows=problem.rows,
            columns=problem.columns,
            TERMS=terms,
            KINDS=[op.kind for op, _ in problem.reductions],
            IDENTITIES=[float(op.identity("float32")) for op, _ in problem.reductions],
            RESULT=RegionFunction(known, problem.body.results[0]),
            GIVES_ROWS=problem.gives_rows,
            BLOCK_ROWS=rows,
            BLOCK_COLUMNS=columns,
            IS_ONE_BLOCK=isinstance(problem.columns, int) and problem.columns <= columns,
            SPAN=next(iter(row_blocks(problem.most_columns, columns)), None),
        )
        return self._launch(low, [ceildiv(problem.rows, rows)], problem.out, problem.narrow, forms, problem.float8)


def _without_tensor_cores(kernel: Any, **arguments: Any) -> Callable[[int], list[Form]]:
    return lambda capability: [Form(kernel, capability, 4, 1, arguments | {"OVERLAPS": capability == HOPPER})]
