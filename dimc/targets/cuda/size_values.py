"""Finds the small integers of a function over capacities: its sizes and checks, and where its rows and tokens lie.

IREE would launch a kernel for nearly each of them. One block of threads computes many together faster.
"""

import math
from collections.abc import Iterator, Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.patterns import is_lookup

_FEW = 64
_INTEGERS = ("int32", "bool")
_BY_ELEMENT = ops.Unary | ops.Binary | ops.Compare | ops.Select | ops.Cast | ops.Bucket
_BY_INDEX = ops.Broadcast | ops.Rename | ops.Slice | ops.Resize | ops.Gather | ops.SearchSorted


def size_values(function: Block) -> set[Value]:
    """The integer scalars and running sums, what kernels take of the rows, and the small integers behind those."""
    wanted = {function.results[-1]}
    found: set[Value] = set()
    elsewhere = _capacities(function) | _in_counted_loops(function)
    # A dim that the program makes may be as long as all rows together.
    made = {value.op.dim for value in function.walk() if isinstance(value.op, ops.Bind)}
    for value in reversed([*function.walk()]):
        wanted.update(_taken_by_a_kernel(value))
        is_wanted = (
            value in wanted or not value.dims or (isinstance(value.op, ops.Cumulate) and value.op.dim not in made)
        )
        if is_wanted and value not in elsewhere and _is_computable(value):
            is_private = found.issuperset(function.users[value]) and value not in function.returned
            sources = value.operands if isinstance(value.op, ops.Reduce) else ()
            is_cheap = all(_is_small(each.dims) or _is_like_an_argument(function, each) for each in (value, *sources))
            if is_cheap and (is_private or _is_small(value.dims)):
                found.add(value)
                wanted.update(value.operands)
    return found


def _capacities(function: Block) -> set[Value]:
    """Return the values from which capacities are computed, which is the host's work."""
    found: set[Value] = set()
    for value in reversed([*function.walk()]):
        if isinstance(value.op, ops.Reserve) or value in found:
            found.update(value.operands)
    return found


def _in_counted_loops(function: Block) -> set[Value]:
    """Return the values in counted loops, whose own kernels compute them."""
    loops = (each.op for each in function.walk())
    return {value for op in loops if isinstance(op, ops.While) and op.steps for value in op.body.values}


def _taken_by_a_kernel(value: Value) -> Iterator[Value]:
    if isinstance(value.op, ops.AnyAttention | ops.SegmentReduce | ops.RowReduction | ops.RaggedMatmul):
        yield from value.operands
    elif is_lookup(value):
        yield value.operands[1]


def _is_computable(value: Value) -> bool:
    tensors = (value, *value.operands)
    if any(each.dtype not in _INTEGERS or any(dim.dimension == 0 for dim in each.dims) for each in tensors):
        return False
    match value.op:
        case ops.Reduce(dims=dims):
            return not value.dims or _are_few(dims)
        case ops.Cumulate():
            return len(value.dims) == 1
    return isinstance(value.op, _BY_ELEMENT | _BY_INDEX)


def _are_few(dims: Sequence[DimExpr]) -> bool:
    return math.prod(dim.dimension or math.inf for dim in dims) <= _FEW


def _is_small(dims: Sequence[DimExpr]) -> bool:
    """Whether it is a vector, or a few of them."""
    return _are_few(sorted(dims, key=lambda dim: dim.dimension or math.inf)[:-1])


def _is_like_an_argument(function: Block, value: Value) -> bool:
    """Whether the value has no dims beyond those of an integer argument, and so is small enough for the size kernel.

    One block reads it in about the time that the argument takes to reach the device.
    """
    return any(each.dtype in _INTEGERS and set(value.dims) <= set(each.dims) for each in function.arguments)
