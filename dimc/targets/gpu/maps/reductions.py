"""The kernel for the reductions that no fused op took. It computes their terms from the leaves of a chain.

The terms are read in the order in which they lie, and the result keeps that order of its dims:

    for each of the thread's terms, of a row or of one chunk of it: compute the term, and combine
    for each level of a tree: combine with a partner's part, through shared memory

A few threads share a result, and join their parts in shared memory. A long row is first reduced in chunks, which begin
at fixed places. So its bits depend neither on the other rows nor on its padding. Independent reductions of static size,
such as the norms of a model's gradients, share their launches.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.kernels import Computes
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I1, I32, element_type
from dimc.targets.common.emit.summation import COMBINERS, blocked_sum, most_terms, row_blocks
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.launching import ceildiv, fitted
from dimc.targets.gpu.long_products import unmasked
from dimc.targets.gpu.maps.chains import Chains, is_reduced_by_kernel, natural_order
from dimc.targets.gpu.maps.kernel import THREADS
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.elements import At, ElementKernel, is_source
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules import RULES
from dimc.targets.iree.rules.common import NAMES, unless_empty

_TERMS = 32  # The terms that one thread takes of a chunk.
_FEWEST_TERMS = 8
_WARP = 32
_MOST_BUFFERS = 14
_LOOKAHEAD = 64  # How many ops are searched for reductions that can share a launch.
_MANY_RESULTS = 256
_ADJACENT_RESULTS = 8  # They fill a sector of memory.


@dataclass(frozen=True)
class _Terms:
    """What is to be reduced, over `dims` in the order in which it lies."""

    dims: Sequence[DimExpr]
    inlined: set[Value]
    read: Callable[[ElementKernel, At], Ssa]

    @staticmethod
    def of(tensor: SsaTensor) -> "_Terms":
        operand = Strided.of_view(View.whole(tensor), *([dim] for dim in tensor.dims))
        return _Terms(tensor.dims, set(), lambda kernel, at: kernel.load(operand, *map(at.__getitem__, tensor.dims)))

    @staticmethod
    def of_operand(low: Lowering, chains: Chains, reduction: Value) -> "_Terms":
        (source,) = reduction.operands
        inlined = chains.towards(low, reduction, source)
        return _Terms(natural_order(low, source, inlined), inlined, lambda kernel, at: kernel.element(source, at, {}))


class _ReductionKernel(ElementKernel):
    """A kernel for several independent reductions. `workgroups` counts those given out so far."""

    workgroups: Size = 0


class _Reduction:
    """A reduction on its way through its launches. Its `terms` have yet to be reduced along the `groups`."""

    def __init__(self, low: Lowering, op: ops.Reduce, value: Value, terms: _Terms) -> None:
        self.op = op
        self.value = value
        self.terms = terms
        self.groups = _groups(op, value, terms.dims)
        self._has_chunks = False
        read = {*value.operands, *(each for step in terms.inlined for each in step.operands)}
        self.leaves = {each for each in read - terms.inlined if not is_source(each)}
        is_plain_sum = op.kind == "sum" and len(op.dims) == 1
        size = unmasked(value.operands[0], op.dims[0])[1] if is_plain_sum else None
        self._true_size = Strided.of(low, size, ()) if size and low.has(size) else None  # Only zeros lie beyond it.

    def write_stage(self, kernel: _ReductionKernel) -> Strided:
        group = self.groups.pop(0)
        is_whole = most_terms(group) <= 2 * _lanes(self.terms, group) * _TERMS or self._has_chunks
        out, chunks = _reduced(kernel, self.op, self.value.dtype, self.terms, group, self._true_size, is_whole=is_whole)
        self._true_size = None
        self._has_chunks = not is_whole
        self.groups[:0] = [chunks] if chunks else []
        return out


def lower_reduce(computes: Computes, low: Lowering, op: ops.Reduce, value: Value) -> SsaTensor | None:
    """Lower a reduction, in launches that it shares with any independent ones."""
    chains = Chains.of(low, computes)
    if chains.is_constant(value):
        return RULES[ops.Reduce](low, op, value)
    if not is_reduced_by_kernel(value):
        return _by_iree(low, op, value)
    first = _Reduction(low, op, value, _Terms.of_operand(low, chains, value))
    pending = [first, *_companions(low, chains, first)]
    while pending:
        kernel = _ReductionKernel(low, "reduction", THREADS, {step for each in pending for step in each.terms.inlined})
        outs = [each.write_stage(kernel) for each in pending]
        for each, tensor in zip(pending, kernel.dispatch_into(kernel.workgroups, outs), strict=True):
            each.terms = _Terms.of(tensor)
            if not each.groups:
                dtype = each.value.dtype
                low.define({each.value: tensor if tensor.dtype == dtype else low.code.convert(tensor, dtype)})
        pending = [each for each in pending if each.groups]
    return low[value]


def _companions(low: Lowering, chains: Chains, first: _Reduction) -> list[_Reduction]:
    """The next reductions of static size that could run now, as far as a dispatch has buffers for them."""
    if not _is_static(first.value):
        return []
    found: list[_Reduction] = []
    buffers = len(first.leaves) + 1
    for value in low.following(first.value)[:_LOOKAHEAD]:
        if value.op.is_effect or value.op.regions:
            break
        if not isinstance(value.op, ops.Reduce) or low.has(value) or chains.is_constant(value):
            continue
        if is_reduced_by_kernel(value) and _is_static(value):
            own = _Reduction(low, value.op, value, _Terms.of_operand(low, chains, value))
            is_static = all(dim.is_static() for each in (*own.terms.inlined, *own.leaves) for dim in each.dims)
            if is_static and all(map(low.has, own.leaves)) and buffers + len(own.leaves) < _MOST_BUFFERS:
                found.append(own)
                buffers += len(own.leaves) + 1
    return found


def _is_static(reduction: Value) -> bool:
    return all(dim.is_static() for dim in reduction.operands[0].dims)


def _by_iree(low: Lowering, op: ops.Reduce, value: Value) -> SsaTensor | None:
    """Leave a reduction to IREE, row by row first, since a whole batch would else pass through a single block."""
    code = low.code
    source = low[value.operands[0]]
    rows = [dim for dim in source.dims if dim in op.dims and dim.is_dynamic()][:1]
    if not rows or len(op.dims) == 1:
        return RULES[ops.Reduce](low, op, value)
    identity = op.identity(value.dtype)
    by_row = code.unfused(code.reduce(NAMES[op.kind], source, [dim for dim in op.dims if dim not in rows], identity))
    return unless_empty(code, code.reduce(NAMES[op.kind], by_row, rows, identity), op.dims, identity)


def _groups(op: ops.Reduce, value: Value, order: Sequence[DimExpr]) -> list[list[DimExpr]]:
    """Split the reduced dims into groups that are reduced one after another.

    A sum with dynamic rows takes its dynamic dims one at a time, so that the order of its terms depends on no extent.
    """
    dims = [dim for dim in order if dim in op.dims]
    if op.kind != "sum" or value.dtype == "int32" or all(dim.is_static() for dim in value.dims):
        return [dims]
    dynamic = [dim for dim in dims if dim.is_dynamic()]
    innermost = [*dynamic[-1:], *(dim for dim in dims if dim.is_static())]
    return [innermost, *([dim] for dim in reversed(dynamic[:-1]))]


def _lies_together(terms: _Terms, group: Sequence[DimExpr]) -> bool:
    """Whether neighbours in memory are terms of one result."""
    return next((dim in group for dim in reversed(terms.dims) if dim.dimension != 1), True)


def _lanes(terms: _Terms, group: Sequence[DimExpr]) -> int:
    """How many threads share a result."""
    kept = [dim for dim in terms.dims if dim not in group]
    if all(dim.dimension == 1 for dim in kept):
        most = THREADS
    elif _lies_together(terms, group):
        most = _WARP
    else:
        are_many = math.prod(dim.dimension or 1 for dim in kept) >= _MANY_RESULTS
        most = THREADS // (_WARP if are_many else _ADJACENT_RESULTS)
    return fitted(most_terms(group) // _FEWEST_TERMS, most)


def _reduced(
    kernel: _ReductionKernel,
    op: ops.Reduce,
    dtype: str,
    terms: _Terms,
    group: Sequence[DimExpr],
    true_size: Strided | None,
    *,
    is_whole: bool,
) -> tuple[Strided, list[DimExpr]]:
    """Emit the reduction of a group of dims, or of each of its chunks. Return its output, and the chunks' dim."""
    host = kernel.low.code
    held = "float32" if dtype in HALVES else dtype
    lanes = _lanes(terms, group)
    span = lanes * _TERMS
    chunks = [] if is_whole else [host.new_dim(ceildiv(product(map(host.extent, group)), span))]
    kept = [dim for dim in terms.dims if dim not in group]
    lies_together = _lies_together(terms, group)
    dims = [*kept, *chunks] if lies_together else [*chunks, *kept]
    count = product(map(host.extent, dims))
    results = THREADS // lanes
    lane_step, result_step = (1, lanes) if lies_together else (results, 1)

    combine = COMBINERS[NAMES[op.kind]]
    out = Strided.output(host, dims, held, *([dim] for dim in dims))
    workgroups = ceildiv(count, results)
    own = kernel.number - kernel.size(kernel.workgroups)
    kernel.workgroups += workgroups

    thread = own * THREADS + kernel.thread  # Tests of `own` would become a jump table, and so an indirect branch.
    with kernel.when(thread.compare("ge", 0) & thread.compare("lt", kernel.size(workgroups) * THREADS)):
        lane = kernel.thread // lane_step % lanes
        number = own * results + kernel.thread // result_step % results
        at = kernel.position(number.min(kernel.size(count) - 1), dims)  # Spare threads repeat the last.
        first = at[chunks[0]] * span if chunks else kernel.index(0)
        end = kernel.load_count(true_size, kernel.index(product(map(kernel.count, group))), 0)

        def add(term: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            element = terms.read(kernel, {**at, **kernel.position(term, group)})
            return [combine(so_far[0], element.convert("arith.extui", I32) if element.element == I1 else element)]

        identity = [kernel.constant(op.identity(dtype), element_type(held))]
        blocks = row_blocks(most_terms(group), lanes) if is_whole and op.kind == "sum" else []
        stop = end.min(first + span) if chunks else end
        (total,) = blocked_sum(kernel, first + lane, stop, lanes, identity, add, blocks)
        total = _joined(kernel, combine, total, lane, lanes, lane_step)
        with kernel.when(lane.compare("eq", 0) & number.compare("lt", kernel.size(count))):
            kernel.store(out, total, *map(at.__getitem__, dims))
    return out, chunks


def _joined(
    kernel: ElementKernel, combine: Callable[[Ssa, Ssa], Ssa], part: Ssa, lane: Ssa, lanes: int, lane_step: int
) -> Ssa:
    """Join the lanes' parts in pairs. Two halves of the shared memory take turns, so that a level needs one barrier."""
    parts = kernel.shared_scalars(2 * THREADS, part.element)
    for level in range(lanes.bit_length() - 1):
        own = kernel.thread + level % 2 * THREADS
        parts.store(own, part)
        kernel.barrier()
        part = combine(part, parts.load(own + ((lane ^ 1 << level) - lane) * lane_step))
    return part
