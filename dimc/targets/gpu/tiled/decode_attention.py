"""Attention for one query in each workgroup, with an online softmax.

The queries and the result are [query, feature], and the keys and values [query, key, feature]. Shared memory holds the
scores and the weights of one block of keys. Each thread keeps the sums of a few value features:

    for each block of keys:
        score one key in each thread, over all of its features
        find the largest score, and turn the scores into weights
        for each key of the block: add its weighted value to the thread's sums
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.common.softmax import FIRST_MAXIMUM, loop_over_keys
from dimc.targets.gpu.problems.attention import DecodeAttentionProblem
from dimc.targets.gpu.problems.paged_attention import PagedAttentionProblem
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering

_THREADS = 64
_MOST_FEATURES = 4  # The value features of one thread. Any more are split among workgroups.
_UNROLLED = 4  # Unrolling also keeps a shader's loops short enough for lavapipe.


class QueryPlaces(NamedTuple):
    """The leading indices of a query's operands.

    `factor` indexes the query and its result, and `score` its key range and what is captured. `key` maps a key's
    position to its indices.
    """

    factor: tuple[Size, ...]
    score: tuple[Size, ...]
    key: Callable[[Ssa], tuple[Size, ...]]


def launch(low: Lowering, problem: DecodeAttentionProblem) -> SsaTensor:
    query = WorkgroupQuery.of(low, "decode_attention", problem)
    number = query.number
    count = query.kernel.load_count(problem.key_count, query.kernel.size(problem.most_keys), number)
    if problem.is_open:
        count = query.kernel.load(problem.is_open, number).select(count, 0)
    query.run(QueryPlaces((number,), (number,), lambda key: (number, key)), count)
    return query.dispatch(problem.queries)


@dataclass(frozen=True)
class WorkgroupQuery:
    """Emits the attention of a workgroup's one query. Decode attention and paged attention share it."""

    kernel: Workgroup
    problem: DecodeAttentionProblem | PagedAttentionProblem
    number: Ssa
    features: Sequence[Ssa]  # The thread's value features.
    parts: int

    @classmethod
    def of(cls, low: Lowering, name: str, problem: DecodeAttentionProblem | PagedAttentionProblem) -> Self:
        per_thread = min(math.ceil(problem.op.value_dim.size / _THREADS), _MOST_FEATURES)
        parts = math.ceil(problem.op.value_dim.size / (per_thread * _THREADS))
        kernel = Workgroup(low, name, _THREADS)
        first_feature = kernel.number % parts * (per_thread * _THREADS) + kernel.thread
        features = [first_feature + each * _THREADS for each in range(per_thread)]
        return cls(kernel, problem, kernel.number // parts, features, parts)

    def dispatch(self, queries: Size) -> SsaTensor:
        return self.kernel.dispatch(queries * self.parts, self.problem.out)

    def run(self, places: QueryPlaces, count: Ssa) -> None:
        """Attend to the first `count` keys."""
        kernel = self.kernel
        problem = self.problem
        op = self.problem.op
        first = kernel.load_count(problem.first_key, count, *places.score) if problem.first_key else 0
        end = kernel.load_count(problem.end_key, count, *places.score)
        scores = kernel.shared_scalars(_THREADS)
        weights = kernel.shared_scalars(_THREADS)

        def one_block(start: Ssa, state: Sequence[Ssa]) -> Sequence[Ssa]:
            old_largest, *sums = state
            size = (end - start).min(_THREADS)
            score = kernel.thread.compare("lt", size).select(
                self.score(places, (start + kernel.thread).min(end - 1)), -math.inf
            )
            scores.store(kernel.thread, score)
            kernel.barrier()

            def larger(key: Ssa, best: Sequence[Ssa]) -> list[Ssa]:
                other = scores.load(key)
                return [other.compare("gt", best[0]).select(other, best[0])]

            (largest,) = self.unrolled(size, [old_largest], larger)
            weights.store(kernel.thread, (score - largest).call("math.exp"))
            kernel.barrier()

            def add_key(key: Ssa, sums: Sequence[Ssa]) -> list[Ssa]:
                weight = weights.load(key)
                factor = rounded(weight, op.operand_type)
                values = [
                    key.compare("lt", size).select(each, 0) for each in self.values(places, (start + key).min(end - 1))
                ]
                return [
                    sums[0] + weight,
                    *(total + factor * each for total, each in zip(sums[1:], values, strict=True)),
                ]

            decay = (old_largest - largest).call("math.exp")
            return [largest, *self.unrolled(size, [each * decay for each in sums], add_key)]

        initial = [kernel.constant(FIRST_MAXIMUM, F32), *[kernel.constant(0, F32)] * (1 + len(self.features))]
        _, total, *sums = loop_over_keys(kernel, first, end, _THREADS, initial, one_block, is_long=problem.is_long)
        for feature, result in zip(self.features, sums, strict=True):
            with kernel.when(feature.compare("lt", op.value_dim.size)):
                kernel.store(problem.out, count.compare("gt", 0).select(result / total, 0), *places.factor, feature)

    def unrolled(
        self, count: Ssa | int, initial: Sequence[Ssa], step: Callable[[Ssa, Sequence[Ssa]], Sequence[Ssa]]
    ) -> list[Ssa]:
        """Emit a loop whose count is rounded up to whole groups of steps."""

        def steps(first: Ssa, state: Sequence[Ssa]) -> Sequence[Ssa]:
            for number in range(_UNROLLED):
                state = step(first + number, state)
            return state

        return self.kernel.fori_loop(0, count, _UNROLLED, initial, steps)

    def score(self, places: QueryPlaces, key: Ssa) -> Ssa:
        kernel = self.kernel
        problem = self.problem
        op = self.problem.op
        place = places.key(key)

        def add_feature(feature: Ssa | int, total: Sequence[Ssa]) -> list[Ssa]:
            left = kernel.load_factor(problem.query, op, *places.factor, feature)
            return [total[0] + left * kernel.load_factor(problem.key, op, *place, feature)]

        whole = op.key_dim.size // _UNROLLED * _UNROLLED
        product = self.unrolled(whole, [kernel.constant(0, F32)], add_feature)
        for feature in range(whole, op.key_dim.size):
            product = add_feature(feature, product)
        captured = [kernel.load(each, *places.score, key) for each in problem.captured]
        return apply_region(kernel, op.score, [product[0] * op.scale, key.to_int32(), *captured], {})

    def values(self, places: QueryPlaces, key: Ssa) -> list[Ssa]:
        op = self.problem.op
        features = [each.min(op.value_dim.size - 1) for each in self.features]
        place = places.key(key)
        return [self.kernel.load_factor(self.problem.value, op, *place, each) for each in features]
