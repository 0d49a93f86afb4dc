"""Finds pairs of ops that one launch computes.

Twin layers, such as the gate and the up projection of a gated feed-forward block, have one input and one size. Only the
epilogue of the second reads the first, which is its twin. Twin sums, such as the gradients of attention's keys and
values, have the same queries and keys, and the twin has no second product.
"""

import math

from dimc.ir import ops
from dimc.ir.graph import Value, postorder
from dimc.targets.gpu.backend import Backend
from dimc.targets.gpu.problems.common import MOST_BESIDE_EXTRAS
from dimc.targets.gpu.statistics import products_of
from dimc.targets.iree.lowering.functions import Lowering


def twin_of(low: Lowering, layer: Value, backend: Backend) -> Value | None:
    if not isinstance(op := layer.op, ops.FusedLinear):
        return None
    columns = math.prod(dim.size for dim in op.columns(layer.operands[1].type))
    if op.groups > 1 or not backend.takes_twins(columns, math.prod(dim.size for dim in op.dims)):
        return None
    twins = (each for each in op.captured(layer.operands) if _is_twin(low, each, layer))
    return next((each for each in twins if not twin_of(low, each, backend)), None)


def is_twin(low: Lowering, value: Value, backend: Backend) -> bool:
    return any(twin_of(low, user, backend) is value for user in low.body.users[value])


def _is_twin(low: Lowering, value: Value, layer: Value) -> bool:
    body = low.body
    is_private = set(body.users[value]) == {layer} and layer.operands.count(value) == 1 and value not in body.returned
    if not is_private or body.home[value] is not body.home[layer]:
        return False
    has_spare_operand = len({*value.operands, *layer.operands} - {value}) <= MOST_BESIDE_EXTRAS
    return has_spare_operand and (kind := _kind(low, value)) is not None and kind == _kind(low, layer)


def _kind(low: Lowering, layer: Value) -> object:
    """What twins have in common. None, unless it is a layer whose weight is stored for it."""
    if not isinstance(op := layer.op, ops.FusedLinear):
        return None
    stored = [low.module.storage.panels_for(layer, each) for each in op.matrices(layer.operands)]
    if not all(stored):
        return None
    formats = [(each.buffer.dtype, each.buffer.bits) for each in stored if each]
    choice = op.experts and (op.experts, op.is_partial, layer.operands[-1])
    return layer.operands[0], layer.dims, op.dims, op.groups, op.operand_type, formats, choice


def twin_sums(low: Lowering, first: Value, most_operands: int) -> dict[Value, ops.PackedAttentionSum]:
    """Pair this attention sum with a later one that can share its launch, and lower what that one reads.

    Return both with their ops, the twin last. Without such a sum the result is empty.
    """
    for later in low.body.users[first.operands[0]]:
        pair = {each: each.op for each in (first, later) if isinstance(each.op, ops.PackedAttentionSum)}
        if len(pair) < 2 or low.has(later) or len({*first.operands, *later.operands}) > most_operands:
            continue
        is_alike = _sum_kind(first, pair[first]) == _sum_kind(later, pair[later])
        if is_alike and not all(op.second_dim for op in pair.values()) and _lower_operands(low, later, first):
            return dict(sorted(pair.items(), key=lambda each: not each[1].second_dim))
    return {}


def _lower_operands(low: Lowering, later: Value, first: Value) -> bool:
    """Lower what the later sum reads, unless that has to wait for an effect or for a sum that is being lowered."""
    if later not in (following := low.following(first)):
        return False
    between = following[: following.index(later)]
    if any(each.op.is_effect or each.op.regions for each in between):
        return False
    needed = {*postorder(later, lambda each: () if low.has(each) else each.operands)}
    pending = (each for each in needed if isinstance(each.op, ops.PackedAttentionSum) and not low.has(each))
    if not {*pending} <= {later, *between}:
        return False
    for each in filter(needed.__contains__, between):
        low.lower(each)
    return not low.has(later)


def _sum_kind(value: Value, op: ops.PackedAttentionSum) -> object:
    """What twin sums have in common."""
    return value if op.gives_statistics else (products_of(value, op), op.value_dim.size)
