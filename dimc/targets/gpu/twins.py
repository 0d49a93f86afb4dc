"""Finds pairs of layers that one launch computes, as the gate and the up projection of a gated feed-forward block.

They have one input and one size, and only the epilogue of the second reads the first, which is its twin.
"""

import math

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.gpu.problems import MOST_BESIDE_EXTRAS, Backend
from dimc.targets.iree.lowering.functions import Lowering


def twin_of(low: Lowering, layer: Value, backend: Backend) -> Value | None:
    if not isinstance(op := layer.op, ops.FusedLinear):
        return None
    columns = math.prod(dim.size for dim in layer.operands[1].type.without(op.weight_dims))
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
    has_room = len({*value.operands, *layer.operands} - {value}) <= MOST_BESIDE_EXTRAS
    return has_room and (kind := _kind(low, value)) is not None and kind == _kind(low, layer)


def _kind(low: Lowering, layer: Value) -> object:
    """What twins have in common. None, unless it is a layer whose weight is stored for it."""
    if not isinstance(op := layer.op, ops.FusedLinear):
        return None
    stored = [low.module.storage.panels_for(layer, each) for each in op.matrices(layer.operands)]
    if not all(stored):
        return None
    formats = [(each.buffer.dtype, each.buffer.bits) for each in stored if each]
    return layer.operands[0], layer.dims, op.dims, op.groups, op.operand_type, formats
