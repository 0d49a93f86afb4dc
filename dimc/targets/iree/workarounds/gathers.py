"""Finds the reductions that must not be fused with a gather."""

from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.graph import Block, Value, postorder


def rereads_gather(reduction: Value, body: Block) -> bool:
    """Whether the reduction reads gathered values that something else reads too, as softmax does.

    IREE copies the gather into one kernel with both readers, and then wants a whole row of it on the stack.
    """
    assert isinstance(reduction.op, ops.Reduce)
    along = set(reduction.op.dims)

    def fused_operands(value: Value) -> Sequence[Value]:
        is_fused = isinstance(value.op, ops.Elementwise | ops.Broadcast | ops.Rename)
        return [each for each in value.operands if is_fused and along & set(each.dims)]

    chain = postorder(reduction.operands[0], fused_operands)
    inside = {reduction, *chain}
    gathered: set[Value] = set()
    for value in chain:
        if isinstance(value.op, ops.Gather) or gathered.intersection(fused_operands(value)):
            gathered.add(value)
    # The sizes that a loop works out for its next step are not part of the body.
    return any(not inside.issuperset(body.users.get(value, ())) for value in gathered)
