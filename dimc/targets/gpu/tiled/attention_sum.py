"""A sum of attention's backward pass, or the statistics of its softmax.

The factors, the values and the result are [head, token, feature]. A workgroup has a block of one row's queries in one
head. Each thread keeps one query and its result in registers:

    for each block of keys:
        copy its keys and values to shared memory, as [key, features / 4] quads
        for each key of the block: score it, and add its weighted value or update the softmax's statistics
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.targets.common.emit.code import Ssa, listed
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.summation import LONGEST_DEPTH, blocked_sum, depth_blocks, most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.common.softmax import FIRST_MAXIMUM, loop_over_keys
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.problems.attention_sum import AttentionSumProblem
from dimc.targets.gpu.tiled.workgroup import QUAD, SharedQuads, Workgroup, lanes_of
from dimc.targets.iree.lowering.functions import Lowering

_QUERIES = 64
_KEYS = 8
_MOST_VALUE_FEATURES = 64  # More are split among workgroups.


def launch(low: Lowering, problem: AttentionSumProblem) -> SsaTensor:
    parts = math.ceil(problem.op.value_dim.size / _MOST_VALUE_FEATURES)
    blocks = ceildiv(problem.most_queries, _QUERIES)

    kernel = Workgroup(low, "attention_sum", _QUERIES)
    top = kernel.number % kernel.size(blocks) * _QUERIES
    rest = kernel.number // kernel.size(blocks)
    row = rest // parts // problem.heads
    spans = [kernel.load(each, row).to_index() for each in problem.rows]
    block = _SumBlock(
        kernel, problem, row, rest // parts % problem.heads, top, rest % parts * _MOST_VALUE_FEATURES, *spans
    )
    with kernel.when(top.compare("lt", block.query_count)):
        block.run()
    return kernel.dispatch(problem.row_count * blocks * (problem.heads * parts), problem.out)


@dataclass(frozen=True)
class _Staged:
    """A block of keys in shared memory, with `quads` quads of each key's features from the feature `first` on.

    Those from `end` on are 0.
    """

    factor: Strided
    first: Ssa
    end: int
    quads: int
    shared: SharedQuads

    def of_key(self, key: Ssa) -> list[Ssa]:
        return [self.shared.load(key * self.quads + quad) for quad in range(self.quads)]


@dataclass(frozen=True)
class _SumBlock:
    """The queries of one row and head from `top` on, and their value features from `first_feature` on."""

    kernel: Workgroup
    problem: AttentionSumProblem
    row: Ssa
    head: Ssa
    top: Ssa
    first_feature: Ssa
    query_start: Ssa
    query_count: Ssa
    key_start: Ssa
    key_count: Ssa

    def run(self) -> None:
        """Take the thread's query through all of its keys, and store its sums."""
        kernel = self.kernel
        problem = self.problem
        op = problem.op
        query = (self.top + kernel.thread).min(self.query_count - 1)  # Spare threads repeat the last.
        keys = [self.staged(each.key, kernel.index(0), each.features, each.features) for each in problem.products]
        queries = [
            [
                self.quad(each.query, self.query_start + query, kernel.index(at), each.features)
                for at in range(0, each.features, 4)
            ]
            for each in problem.products
        ]
        values = None
        if problem.value:
            values = self.staged(problem.value, self.first_feature, op.value_dim.size, _MOST_VALUE_FEATURES)
        first = self.outermost(problem.first_key, Ssa.min) if problem.first_key else kernel.index(0)
        end = self.outermost(problem.end_key, Ssa.max) if problem.end_key else self.key_count

        def one_block(start: Ssa, state: Sequence[Ssa]) -> Sequence[Ssa]:
            def one_key(key: Ssa, state: Sequence[Ssa]) -> Sequence[Ssa]:
                product, *seconds = (_dot(left, right.of_key(key)) for left, right in zip(queries, keys, strict=True))
                captured = [kernel.load(each, self.row, self.head, query, start + key) for each in problem.captured]
                arguments = [product, (start + key).to_int32(), query.to_int32(), *seconds, *captured]
                score = apply_region(kernel, op.score, arguments, {})
                if not values:
                    return _with_score(score, *state)
                weight = rounded(score, op.operand_type)
                return [quad.fma(weight, total) for quad, total in zip(values.of_key(key), state, strict=True)]

            for each in filter(None, [*keys, values]):
                self.stage(each, start)
            kernel.barrier()
            state = kernel.fori_loop(0, (end - start).min(_KEYS), 1, state, one_key)
            kernel.barrier()
            return state

        terms = most_terms([op.padded[1]])
        if values:
            zeros = [kernel.constant(0, QUAD)] * values.quads
            sums = blocked_sum(kernel, first, end, _KEYS, zeros, one_block, depth_blocks(terms))
            results = [lane for quad in sums for lane in lanes_of(quad)]
        else:
            initial = [kernel.constant(FIRST_MAXIMUM, F32), kernel.constant(0, F32)]
            largest, total = loop_over_keys(
                kernel, first, end, _KEYS, initial, one_block, is_long=terms > LONGEST_DEPTH
            )
            results = [largest, total.like(1) / total]
        is_query = (self.top + kernel.thread).compare("lt", self.query_count)
        for number, result in enumerate(results):
            with kernel.when(is_query & (self.first_feature + number).compare("lt", op.value_dim.size)):
                kernel.store(problem.out, result, self.head, self.query_start + query, self.first_feature + number)

    def outermost(self, bound: Strided, further: Callable[[Ssa, Ssa], Ssa]) -> Ssa:
        """The least or the greatest bound of all the block's queries."""

        def step(query: Ssa, best: Sequence[Ssa]) -> list[Ssa]:
            own = self.kernel.load_count(bound, self.key_count, self.row, self.head, query)
            return [further(best[0], own) if best else own]

        return self.kernel.fori_loop(
            self.top, (self.top + _QUERIES).min(self.query_count), 1, step(self.top, ()), step
        )[0]

    def staged(self, factor: Strided, first: Ssa, end: int, most: int) -> _Staged:
        quads = math.ceil(min(end, most) / 4)
        return _Staged(factor, first, end, quads, self.kernel.shared_quads(_KEYS * quads))

    def lanes(self, factor: Strided, token: Ssa, first: Ssa, end: int) -> list[Ssa]:
        """Four features of a token."""
        features = [first + lane for lane in range(4)]
        loaded = [
            self.kernel.load_factor(factor, self.problem.op, self.head, token, at.min(end - 1)) for at in features
        ]
        return [at.compare("lt", end).select(each, 0) for at, each in zip(features, loaded, strict=True)]

    def quad(self, factor: Strided, token: Ssa, first: Ssa, end: int) -> Ssa:
        return self.kernel.value(f"vector.from_elements {listed(self.lanes(factor, token, first, end))} : {QUAD}", QUAD)

    def stage(self, staged: _Staged, start: Ssa) -> None:
        with self.kernel.shared_out(_KEYS * staged.quads) as item:
            token = self.key_start + (start + item // staged.quads).min(self.key_count - 1)
            staged.shared.store(
                item, self.lanes(staged.factor, token, staged.first + item % staged.quads * 4, staged.end)
            )


def _dot(left: Sequence[Ssa], right: Sequence[Ssa]) -> Ssa:
    total = left[0] * right[0]
    for pair in zip(left[1:], right[1:], strict=True):
        total = pair[0].fma(pair[1], total)
    lanes = lanes_of(total)
    return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3])


def _with_score(score: Ssa, old_largest: Ssa, total: Ssa) -> list[Ssa]:
    """One step of an online softmax."""
    largest = score.compare("gt", old_largest).select(score, old_largest)
    return [largest, total * (old_largest - largest).call("math.exp") + (score - largest).call("math.exp")]
