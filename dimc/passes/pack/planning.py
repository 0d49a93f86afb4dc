"""Decides which values are packed."""

from dimc.ir import ops
from dimc.ir.dims import show, unique
from dimc.ir.graph import Block, Value
from dimc.ir.patterns import is_cached
from dimc.ir.traits import Trait
from dimc.passes.pack.packing import RaggedAxes


def attention_axes(op: ops.Attention) -> list[RaggedAxes]:
    return [RaggedAxes(batch, time) for batch in op.batch for time in (op.queries, op.keys)]


def _is_plain_gather(value: Value) -> bool:
    return isinstance(value.op, ops.Gather) and not value.op.masked


def _reads_caches(value: Value) -> bool:
    """Whether it is attention whose keys and values each token can look up for itself."""
    return isinstance(value.op, ops.DecodeAttention) and all(map(is_cached, value.operands[1 : value.op.FACTOR_COUNT]))


def _can_pack(value: Value, axes: RaggedAxes) -> bool:
    """Return whether a value's op can work on packed tokens in place of these two dims."""
    if isinstance(value.op, ops.Append):  # It would no longer write in place.
        return False
    if _reads_caches(value):
        return not any(dim.over for dim in value.type.without(axes))
    held = [*value.dims, *value.op.named_dims(), *(dim for operand in value.operands for dim in operand.dims)]
    if _is_plain_gather(value) or (isinstance(value.op, ops.Rename) and value.op.new == axes.time):
        return not any(set(dim.over) & set(axes) for dim in value.type.without(axes))
    if any(set(dim.over) & set(axes) for dim in held if dim != axes.time):
        return False
    if value.op == ops.Cumulate(axes.time):
        return True
    if not isinstance(value.op, ops.Broadcast) and value.worked_along() & set(axes):
        return False
    # An operand with only one of the two dims is repeated for each token: fine, unless that outgrows the result.
    repeated = [operand for operand in value.operands if len(set(operand.dims) & set(axes)) == 1]
    return all(set(operand.dims) <= set(value.dims) for operand in repeated)


def reduced_axes(value: Value) -> RaggedAxes | None:
    """Return the ragged axes that an op sums over, if it can do that on packed tokens. Only a `Reduce` may keep the
    rows apart.
    """
    if not isinstance(value.op, ops.Dot | ops.Reduce | ops.Scatter | ops.Overwrite):
        return None
    ragged = unique(dim for operand in value.operands for dim in operand.dims if dim.over)
    if len(ragged) != 1 or len(ragged[0].over) != 1 or ragged[0] not in value.op.dims:
        return None
    axes = RaggedAxes(ragged[0].over[0], ragged[0])
    return axes if isinstance(value.op, ops.Reduce) or set(axes).isdisjoint(value.dims) else None


def plan(function: Block) -> dict[Value, RaggedAxes]:
    """The values to compute in packed form, or from packed operands."""
    values = list(function.walk())
    attentions = {value: attention_axes(value.op) for value in values if isinstance(value.op, ops.Attention)}
    # Dense rows gain nothing from packing, but attention is defined on packed rows only.
    attended = [axes for pair in attentions.values() for axes in pair]

    def packable(value: Value) -> RaggedAxes | None:
        ragged = [RaggedAxes(dim.over[0], dim) for dim in value.dims if len(dim.over) == 1]
        fitting = (axes for axes in dict.fromkeys(ragged + attended) if set(axes) <= set(value.dims))
        return next((axes for axes in fitting if _can_pack(value, axes)), None)

    chosen: dict[Value, RaggedAxes] = {}
    for value in values:
        if attentions.get(value):
            chosen[value] = attentions[value][0]
            continue
        is_fed = any(operand in chosen and not reduced_axes(operand) for operand in value.operands)
        # The padding of an overwrite would all go to one slot, for which threads would race.
        starts_packing = value.op.has(Trait.COMPUTE_BOUND) or isinstance(value.op, ops.Overwrite)
        if (is_fed or starts_packing) and (axes := reduced_axes(value) or packable(value)):
            chosen[value] = axes
    for value in reversed(values):
        users = function.users[value]
        if value in chosen or is_cached(value):
            continue
        if users and all(user in chosen for user in users) and (axes := packable(value)):
            chosen[value] = axes
    return chosen


def why_not_packed(value: Value) -> str:
    """Say why `plan` leaves a costly op padded."""
    ragged = unique(dim for tensor in (value, *value.operands) for dim in tensor.dims if dim.over)
    if not ragged:
        return "no padding"
    if isinstance(value.op, ops.DecodeAttention | ops.RaggedMatmul):
        return "padded, but it skips the padding"
    if len(ragged) > 1 or len(ragged[0].over) > 1:
        return f"padded: {show(ragged)} are not one dim that is ragged over one other"
    if {ragged[0], *ragged[0].over} & value.worked_along():
        return f"padded: it works along {ragged[0]} or its rows"
    return f"padded: an operand without {ragged[0]} or its rows would be repeated for each token"
