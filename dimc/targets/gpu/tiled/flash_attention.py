"""Attention for many queries, with an online softmax.

The queries, keys, values and results are [head, token, feature]. A workgroup has a block of one row's queries in one
head. Each thread keeps one query and its result in registers, so no reduction crosses threads:

    for each block of the row's keys:
        copy its keys to shared memory as [keys / 4, feature] quads, and its values as [key, features / 4] quads
        score the thread's query, update its online softmax, and add the weighted values
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.common.softmax import FIRST_MAXIMUM, loop_over_keys
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.problems.attention import FlashAttentionProblem, RelativeOperands
from dimc.targets.gpu.tiled.workgroup import QUAD, Pointwise, SharedQuads, Workgroup, lanes_of
from dimc.targets.iree.lowering.functions import Lowering

LARGEST_HEAD = 128
_QUERIES = 64
_KEYS = 16
_MOST_VALUE_QUADS = 16  # More value features are split among workgroups.


def launch(low: Lowering, problem: FlashAttentionProblem) -> SsaTensor:
    features = problem.op.value_dim.size
    value_quads = min(math.ceil(features / 4), _MOST_VALUE_QUADS)
    parts = math.ceil(features / (4 * value_quads))
    blocks = ceildiv(problem.most_queries, _QUERIES)
    if relative := problem.relative:
        problem = replace(problem, relative=relative._replace(table=_by_distance(low, problem, relative)))

    kernel = Workgroup(low, "flash_attention", _QUERIES)
    top = kernel.number % kernel.size(blocks) * _QUERIES
    rest = kernel.number // kernel.size(blocks)
    first_feature = rest % parts * (4 * value_quads)
    head = rest // parts % problem.heads
    row = rest // parts // problem.heads
    spans = [kernel.load(each, row).to_index() for each in problem.rows]
    block = _QueryBlock(kernel, problem, value_quads, row, head, top, first_feature, *spans)
    with kernel.when(top.compare("lt", block.query_count)):
        block.run()
    return kernel.dispatch(problem.row_count * blocks * (problem.heads * parts), problem.out)


def _by_distance(low: Lowering, problem: FlashAttentionProblem, relative: RelativeOperands) -> Strided:
    """A copy of the table with its distances last, since neighbouring threads read neighbouring ones."""
    heads = [DimExpr(problem.heads)]
    distances = problem.op.distances
    features = [problem.op.key_dim]
    copy = Strided.output(low.code, [*heads, *features, *distances], "float32", heads, distances, features)
    kernel = Pointwise(low, "relative_table", heads, features, distances)
    head, feature, distance = kernel.at
    with kernel.when(kernel.is_real):
        kernel.store(copy, kernel.load(relative.table, head, distance, feature), head, distance, feature)
    return replace(copy, tensor=kernel.launch(copy)[0])


@dataclass(frozen=True)
class _QueryBlock:
    """The queries of one row and head from `top` on, and their value features from `first_feature` on."""

    kernel: Workgroup
    problem: FlashAttentionProblem
    value_quads: int
    row: Ssa
    head: Ssa
    top: Ssa
    first_feature: Ssa
    query_start: Ssa
    query_count: Ssa
    key_start: Ssa
    key_count: Ssa

    def run(self) -> None:
        """Take the thread's query through all of its keys, and store its result."""
        kernel = self.kernel
        problem = self.problem
        op = self.problem.op
        query = (self.top + kernel.thread).min(self.query_count - 1)  # Spare threads repeat the last.
        token = self.query_start + query
        features = [kernel.load_factor(problem.query, op, self.head, token, each) for each in range(op.key_dim.size)]
        relative_terms = self.relative_terms(query, token)
        keys = kernel.shared_quads(_KEYS // 4 * op.key_dim.size)
        values = kernel.shared_quads(_KEYS * self.value_quads)
        first = self.outermost(problem.first_key, Ssa.min) if problem.first_key else kernel.index(0)
        end = self.outermost(problem.end_key, Ssa.max) if problem.end_key else self.key_count

        def one_block(start: Ssa, state: Sequence[Ssa]) -> Sequence[Ssa]:
            def four_keys(quad: Ssa, state: Sequence[Ssa]) -> Sequence[Ssa]:
                products = kernel.constant(0, QUAD)
                for number, feature in enumerate(features):
                    products = keys.load(quad * len(features) + number).fma(feature, products)
                scores = []
                for lane, product in enumerate(lanes_of(products)):
                    key = start + quad * 4 + lane
                    scores.append(self.score(product * op.scale, relative_terms(key), query, key, end))
                return self.weigh(scores, values, quad * 4, state)

            self.stage_keys(keys, start)
            self.stage_values(values, start, end)
            kernel.barrier()
            state = kernel.fori_loop(0, (end - start).min(_KEYS).ceildiv(4), 1, state, four_keys)
            kernel.barrier()
            return state

        initial = [kernel.constant(FIRST_MAXIMUM, F32), kernel.constant(0, F32)]
        initial += [kernel.constant(0, QUAD)] * self.value_quads
        _, total, *sums = loop_over_keys(kernel, first, end, _KEYS, initial, one_block, is_long=problem.is_long)
        with kernel.when((self.top + kernel.thread).compare("lt", self.query_count)):
            self.write(token, total, sums)

    def outermost(self, bound: Strided, further: Callable[[Ssa, Ssa], Ssa]) -> Ssa:
        """Return the outermost of the bounds of all the block's queries."""

        def of(query: Ssa) -> Ssa:
            return self.kernel.load_count(bound, self.key_count, self.row, self.head, query)

        stop = (self.top + _QUERIES).min(self.query_count)
        return self.kernel.fori_loop(
            self.top, stop, 1, [of(self.top)], lambda query, best: [further(best[0], of(query))]
        )[0]

    def key_token(self, key: Ssa) -> Ssa:
        return self.key_start + key.min(self.key_count - 1)

    def stage_keys(self, shared: SharedQuads, start: Ssa) -> None:
        """Copy a block of keys to shared memory. A quad holds one feature of four keys."""
        kernel = self.kernel
        problem = self.problem
        features = self.problem.op.key_dim.size
        with kernel.shared_out(_KEYS // 4 * features) as item:
            tokens = [self.key_token(start + item // features * 4 + lane) for lane in range(4)]
            feature = item % features
            shared.store(
                item, [kernel.load_factor(problem.key, problem.op, self.head, each, feature) for each in tokens]
            )

    def value_feature(self, quad: Ssa | int, lane: int) -> Ssa:
        return self.first_feature + quad + lane * self.value_quads

    def stage_values(self, shared: SharedQuads, start: Ssa, end: Ssa) -> None:
        """Copy a block of values to shared memory. A quad holds four features of one key."""
        kernel = self.kernel
        problem = self.problem
        with kernel.shared_out(_KEYS * self.value_quads) as item:
            key = start + item // self.value_quads
            lanes = []
            for lane in range(4):
                feature = self.value_feature(item % self.value_quads, lane).min(problem.op.value_dim.size - 1)
                value = kernel.load_factor(problem.value, problem.op, self.head, self.key_token(key), feature)
                lanes.append(key.compare("lt", end).select(value, 0))
            shared.store(item, lanes)

    def relative_terms(self, query: Ssa, token: Ssa) -> Callable[[Ssa], list[Ssa]]:
        """Return a function that gives the query's relative term for a key, if the op has one."""
        kernel = self.kernel
        op = self.problem.op
        if not (relative := self.problem.relative):
            return lambda _: []
        features = [kernel.load_factor(relative.query, op, self.head, token, each) for each in range(op.key_dim.size)]
        count = kernel.load_count(relative.length, kernel.size(relative.most), 0)
        offset = kernel.load(relative.offset).to_index() - query

        def terms(key: Ssa) -> list[Ssa]:
            entry = (offset + key).min(count - 1).max(0)
            total = kernel.constant(0, F32)
            for number, feature in enumerate(features):
                total += feature * kernel.load_factor(relative.table, op, self.head, entry, number)
            return [count.compare("gt", 0).select(total, 0)]

        return terms

    def score(self, product: Ssa, terms: Sequence[Ssa], query: Ssa, key: Ssa, end: Ssa) -> Ssa:
        place = self.row, self.head, query, key.min(self.key_count - 1)
        captured = [self.kernel.load(each, *place) for each in self.problem.captured]
        score = apply_region(self.kernel, self.problem.op.score, [product, key.to_int32(), *terms, *captured], {})
        return key.compare("lt", end).select(score, -math.inf)

    def weigh(self, scores: Sequence[Ssa], values: SharedQuads, first: Ssa, state: Sequence[Ssa]) -> list[Ssa]:
        """One step of the online softmax. The state is the largest score, the sum of the weights, and the results."""
        old_largest, total, *sums = state
        largest = old_largest
        for score in scores:
            largest = score.compare("gt", largest).select(score, largest)
        decay = (old_largest - largest).call("math.exp")
        total *= decay
        sums = [each * decay for each in sums]
        for lane, score in enumerate(scores):
            weight = (score - largest).call("math.exp")
            total += weight
            weight = rounded(weight, self.problem.op.operand_type)
            line = (first + lane) * self.value_quads
            sums = [values.load(line + quad).fma(weight, each) for quad, each in enumerate(sums)]
        return [largest, total, *sums]

    def write(self, token: Ssa, total: Ssa, sums: Sequence[Ssa]) -> None:
        kernel = self.kernel
        problem = self.problem
        factor = self.key_count.compare("gt", 0).select(total.like(1) / total, 0)
        for quad, results in enumerate(sums):
            for lane, result in enumerate(lanes_of(results * factor)):
                feature = self.value_feature(quad, lane)
                with kernel.when(feature.compare("lt", problem.op.value_dim.size)):
                    kernel.store(problem.out, result, self.head, token, feature)
