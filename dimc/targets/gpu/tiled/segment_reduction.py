"""The kernel that reduces along packed rows, as pooling does. It needs 512 threads, and so is for CUDA alone.

The source is [token, feature], and the result [row, feature]. A workgroup has one row and 32 neighbouring features:

    in each of its 16 warps, for every 16th token of the row: combine the token's features
    in the first warp, for each warp in order: combine its partial result from shared memory

So a row's bits depend on nothing but the row.
"""

import math
from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.summation import COMBINERS, LONGEST_CHAIN, most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules import RULES
from dimc.targets.iree.rules.common import NAMES

_FEATURES = 32
_WARPS = 16
_CHUNK = _WARPS * LONGEST_CHAIN  # The tokens that are summed before their sum joins the others.


def lower_segment_reduce(low: Lowering, op: ops.SegmentReduce, value: Value) -> SsaTensor | None:
    """Lower a reduction along packed rows.

    Long rows of few features would leave the GPU idle. They are reduced in levels, with a launch for each.
    """
    code = low.code
    batch, *features = value.dims
    is_wide = math.prod(dim.dimension or 1 for dim in features) >= _FEATURES
    if value.dtype != "float32" or not (is_wide or most_terms([op.padded]) <= _CHUNK):
        return RULES[ops.SegmentReduce](low, op, value)
    source = Strided.of(low, value.operands[0], [op.tokens], features)
    starts, counts = (Strided.of(low, each, [batch]) for each in value.operands[1:])
    out = Strided.output(code, value.dims, value.dtype, [batch], features)
    columns = product(map(code.extent, features))
    across = ceildiv(columns, _FEATURES)

    kernel = Workgroup(low, "segment_reduction", _WARPS * _FEATURES)
    row = kernel.number // kernel.size(across)
    column = kernel.number % kernel.size(across) * _FEATURES + kernel.thread % _FEATURES
    tokens = kernel.size(code.size(op.tokens))
    first = kernel.load_count(starts, tokens, row)
    end = first + kernel.load_count(counts, tokens - first, row)
    combine = COMBINERS[NAMES[op.kind]]
    identity = [kernel.constant(op.reduction.identity(value.dtype), F32)]
    partials = kernel.shared_scalars(kernel.threads)

    def add_token(token: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
        return [combine(so_far[0], kernel.load(source, token, column.min(kernel.size(columns) - 1)))]

    def add_chunk(start: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
        return [combine(so_far[0], *kernel.fori_loop(start, end.min(start + _CHUNK), _WARPS, identity, add_token))]

    def add_warp(thread: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
        return [combine(so_far[0], partials.load(thread))]

    partials.store(
        kernel.thread, *kernel.fori_loop(first + kernel.thread // _FEATURES, end, _CHUNK, identity, add_chunk)
    )
    kernel.barrier()
    with kernel.when(kernel.thread.compare("lt", _FEATURES) & column.compare("lt", kernel.size(columns))):
        (result,) = kernel.fori_loop(kernel.thread, kernel.threads, _FEATURES, identity, add_warp)
        kernel.store(out, result, row, column)
    return kernel.dispatch(code.extent(batch) * across, out)
