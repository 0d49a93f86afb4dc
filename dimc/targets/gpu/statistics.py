"""Lets an attention kernel store its softmax's statistics for the backward pass, which saves a launch.

The statistics are each query's largest score and the inverse of its weights' sum. The kernel has them anyway.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.ops.attention import KEY_RANGE, ROWS
from dimc.targets.common.regions import steps_to
from dimc.targets.iree.lowering.functions import Lowering

_PRODUCT = "product"
_MUL = ops.Binary("mul")


def statistics_of(low: Lowering, op: ops.PackedAttention, attention: Value) -> Value | None:
    """Find a later attention sum that gives the statistics of the same scores."""
    for value in () if op.distances else low.body.users[attention.operands[0]]:
        if not isinstance(later := value.op, ops.PackedAttentionSum) or not later.gives_statistics or later.second_dim:
            continue
        is_ahead = not low.has(value) and value in low.following(attention)
        if (
            is_ahead
            and products_of(value, later) == products_of(attention, op)
            and _are_scores_alike(op, attention, later, value)
        ):
            return value
    return None


def products_of(value: Value, op: ops.PackedAttention) -> object:
    """Return a key that is equal for two ops that multiply the same queries by the same keys."""
    shared = [*map(op.named(value.operands).get, ("query", "key", *ROWS, *KEY_RANGE))]
    return shared, value.dims[:-1], op.keys, op.padded, op.key_dim, op.operand_type


def _are_scores_alike(
    op: ops.PackedAttention, attention: Value, later: ops.PackedAttentionSum, statistics: Value
) -> bool:
    """Return whether the two score functions compute the same, as value numbering shows."""
    numbers: dict[Hashable, int] = {}

    def number(what: Hashable, *operands: int) -> int:
        return numbers.setdefault((what, *(sorted(operands) if what == _MUL else operands)), len(numbers))

    def of_score(own: ops.PackedAttention, leading: Sequence[int], value: Value) -> int:
        captured = (number(each.op if isinstance(each.op, ops.Iota) else each) for each in own.captured(value.operands))
        known = dict(zip(own.score.arguments, [*leading, *captured], strict=True))
        for step in steps_to(own.score.results[0], known):
            what = (step.dtype, step.op.value.array.item()) if isinstance(step.op, ops.Constant) else step.op
            known[step] = number(what, *map(known.__getitem__, step.operands))
        return known[own.score.results[0]]

    product = number(_PRODUCT)
    scaled = product if op.scale == 1 else number(_MUL, product, number(("float32", float(np.float32(op.scale)))))
    query, key = (number(ops.Iota(dim)) for dim in op.padded)
    return of_score(op, [scaled, key], attention) == of_score(later, [product, key, query], statistics)
