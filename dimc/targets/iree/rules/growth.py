"""Tensors that grow in place.

Such a tensor is the start of a larger buffer, with the growing dim as its first axis. Appending writes only into
padding, so whatever reads the older tensor is unharmed. Only two tensors that both grow from one would collide, so a
buffer is taken over only by the one value that claims it.
"""

from collections.abc import Sequence

from dimc.format.dtypes import stored_itemsize
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.traits import Trait
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import Position, product
from dimc.targets.common.emit.mlir_types import HANDLE, INDEX
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.iree.lowering.entries import size_of
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import rule

_LEAST_CAPACITY = 32


def _claims(function: Block, value: Value) -> list[Value | None]:
    """The appends to a value or a view of it, and a None for each time that a block returns one."""
    found: list[Value | None] = [None] * function.returned[value]
    for user in function.users[value]:
        if user.op.has(Trait.KEEPS_AXES):
            found += _claims(function, user)
        elif isinstance(user.op, ops.Append) and user.operands[0] is value:
            found.append(user)
    return found


def next_append(function: Block, value: Value) -> Value | None:
    """The append that takes over the value's buffer, if there is one."""
    match _claims(function, value):
        case [Value() as append] if function.home[append] is function.home[value]:
            return append
    return None


def growth(function: Block, value: Value) -> int:
    """How many timesteps will be appended in the value's buffer."""
    count = 0
    while append := next_append(function, value):
        value = append
        count = count + 1
    return count


def _origin(value: Value) -> Value:
    while value.op.has(Trait.KEEPS_AXES):
        value = value.operands[0]
    return value


def backing_to_return(low: Lowering, block: Block, result: Value) -> SsaTensor | None:
    """The buffer of a block's result, if nothing else has a claim to it."""
    origin = _origin(result)
    return low[result].backing if low.body.home[origin] is block and len(_claims(low.body, origin)) == 1 else None


def with_capacity(code: TensorCode, tensor: SsaTensor, capacity: Size) -> SsaTensor:
    dims = [code.new_dim(code.index(capacity)), *tensor.dims[1:]]
    return code.insert(code.allocate(dims, tensor.dtype), tensor, 0, 0)


def backing_of(
    code: TensorCode, handle: Ssa, dims: Sequence[DimExpr], dtype: str, *, consume: bool = False
) -> SsaTensor:
    """The whole buffer of which a tensor with these dims is the start."""
    return code.held_by(handle, [code.new_dim(size_of(code, handle, 0)), *dims[1:]], dtype, consume=consume)


def with_spare_capacity(low: Lowering, handle: Ssa, dims: Sequence[DimExpr], dtype: str, more: int) -> Ssa:
    """A handle of the same tensor that has space for `more` timesteps. If need be, its capacity is doubled.

    All caches of one shape call one function. A branch for each would make a deep model slow to compile.
    """
    code = low.module.new_code()
    given = code.fresh(HANDLE)
    sizes = {dim: code.fresh(INDEX) for dim in dims if dim.is_dynamic()}
    own = [code.new_dim(sizes[dim]) if dim in sizes else dim for dim in dims]
    needed = code.index(code.extent(own[0])) + more

    def grown() -> Ssa:
        timestep_bytes = product(map(code.extent, own[1:])) * stored_itemsize(dtype)
        timesteps = code.capacity((needed * 2).max(_LEAST_CAPACITY), timestep_bytes)
        return code.handle(with_capacity(code, backing_of(code, given, own, dtype), timesteps))

    spacious = code.either(size_of(code, given, 0).compare("lt", needed), HANDLE, grown, lambda: given)
    arguments = [low.code.index(low.code.size(dim)) for dim in sizes]
    return low.call(code, [given, *sizes.values()], spacious, [handle, *arguments])


def reserve_for(low: Lowering, op: ops.Append, append: Value) -> SsaTensor:
    """The buffer that an append writes its timestep into. It begins with the earlier timesteps."""
    code = low.code
    earlier = low[append.operands[0]]
    is_own = earlier.dims[0] == op.axis and next_append(low.body, _origin(append.operands[0])) is append
    if earlier.backing and is_own:
        return earlier.backing
    earlier = code.arrange(earlier, [op.axis, *(dim for dim in earlier.dims if dim != op.axis)])
    return with_capacity(code, earlier, code.extent(op.axis) + 1 + growth(low.body, append))


@rule
def _append(low: Lowering, op: ops.Append, value: Value) -> SsaTensor:
    """Write a timestep after each row's end, in the tensor's own backing."""
    code = low.code
    (_, timestep, lengths) = low.operands(value)
    backing = reserve_for(low, op, value)
    (capacity, *others) = backing.dims
    one = DimExpr(1)
    split = max((others.index(dim) + 1 for dim in lengths.dims), default=0)
    rows = others[:split]
    own = [others[split:]] if split < len(others) else []
    row_count, cells, *columns = (code.flat_dim(dims) for dims in (rows, [capacity, *rows], *own))
    # Unlike the capacity, this bound is the same for all caches, which can then share their places.
    last = code.index(code.size(op.axis))

    def place(position: Position, given: Sequence[Ssa]) -> Ssa:
        step = given[0].max(0).to_index().min(last)
        return (step * code.extent(row_count) + code.flat_position(rows, position)).to_int32()

    places = code.collapse(code.generate([one, *rows], "int32", [lengths], place), [[one, *rows]], [row_count])
    timesteps = code.collapse(timestep, [[one, *rows], *own], [row_count, *columns])
    written = code.overwrite(code.collapse(backing, [[capacity, *rows], *own], [cells, *columns]), places, timesteps)
    return code.prefix(code.expand(written, [[capacity, *rows], *own]), op.longer)
