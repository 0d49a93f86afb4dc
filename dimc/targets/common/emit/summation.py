"""Blocked summation. The error of a sum grows with its longest chain of additions, so a long sum is taken in blocks.

Blocks have fixed sizes and begin at a row's start. So a row's bits depend neither on the other rows nor on its padding.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from dimc.ir.dims import DimExpr
from dimc.ir.types import Scalar
from dimc.targets.common.emit.code import Code, Size, Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode

# The longest chains that are left as they are. That of a contraction is longer, since its blocks cost registers.
LONGEST_CHAIN = 1024
LONGEST_DEPTH = 4096
BLOCK = 256
# What a dim without a max is planned for. A longer one only makes the outermost chain longer.
_PLANNED_LENGTH = 2**26

# By StableHLO's names.
COMBINERS: dict[str, Callable[[Ssa, Ssa], Ssa]] = {"add": Ssa.__add__, "maximum": Ssa.max, "minimum": Ssa.min}

Body = Callable[[Ssa, Sequence[Ssa]], Sequence[Ssa]]


def most_terms(dims: Iterable[DimExpr]) -> int:
    sizes = (dim.size if dim.is_static() else _PLANNED_LENGTH if dim.max is None else dim.max for dim in dims)
    return math.prod(sizes)


def is_long_sum(name: str, tensor: SsaTensor, dims: Iterable[DimExpr]) -> bool:
    return name == "add" and tensor.dtype == "float32" and most_terms(dims) > LONGEST_CHAIN


def blocked_sum(
    code: Code, start: Size, stop: Size, step: int, zeros: Sequence[Ssa], body: Body, blocks: Sequence[int]
) -> list[Ssa]:
    """`Code.fori_loop` for a body that only adds to its values. `blocks` are each level's span, smallest first."""
    if not blocks:
        return code.fori_loop(start, stop, step, zeros, body)

    def add_block(first: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
        sums = code.fori_loop(first, (first + blocks[0]).min(stop), step, zeros, body)
        return [*map(Ssa.__add__, totals, sums)]

    return blocked_sum(code, start, stop, blocks[0], zeros, add_block, blocks[1:])


def row_blocks(terms: int, lanes: int) -> list[int]:
    """Return the blocks of a `blocked_sum` in which `lanes` chains share the terms."""
    spans = [lanes, lanes * BLOCK]
    return [span * BLOCK for span in spans if terms > span * LONGEST_CHAIN]


def depth_blocks(terms: int) -> list[int]:
    """Return the blocks of a `blocked_sum` in a contraction."""
    spans = [1, LONGEST_CHAIN]
    return [span * LONGEST_CHAIN for span in spans if terms > span * LONGEST_DEPTH]


def serial_reduce(name: str, identity: Ssa, first: Ssa, end: Ssa, read: Callable[[Ssa], Ssa]) -> Ssa:
    """Reduce in a loop, inside a `generate`."""
    return identity.code.fori_loop(
        first, end, 1, [identity], lambda at, so_far: [COMBINERS[name](so_far[0], read(at))]
    )[0]


def staged_reduce(
    code: TensorCode,
    name: str,
    tensor: SsaTensor,
    dims: Sequence[DimExpr],
    identity: Scalar,
    reduce: Callable[[SsaTensor, Sequence[DimExpr]], SsaTensor],
    *,
    block: int = BLOCK,
    longest: int = LONGEST_CHAIN,
) -> SsaTensor:
    """Reduce blocks of elements, a dispatch for each level, until `reduce` has at most `longest` left along a dim."""
    dims = sorted(dims, key=tensor.dims.index)
    kept = [dim for dim in tensor.dims if dim not in dims]
    lengths = {dim: most_terms([dim]) for dim in dims}
    if len(dims) > 1 and all(dim.is_static() for dim in kept):  # There are no rows to keep apart.
        flat = code.flat_dim(dims)
        tensor = code.collapse(tensor, [dims, *([dim] for dim in kept)], [flat, *kept])
        lengths = {flat: min(most_terms(dims), _PLANNED_LENGTH)}
    for dim, terms in reversed(lengths.items()):
        while terms > longest:
            tensor, dim = _reduce_blocks(code, name, tensor, dim, identity, block)
            terms = math.ceil(terms / block)
        tensor = reduce(tensor, [dim])
    return tensor


def _reduce_blocks(
    code: TensorCode, name: str, tensor: SsaTensor, dim: DimExpr, identity: Scalar, block: int
) -> tuple[SsaTensor, DimExpr]:
    source = code.unfused(tensor)
    extent = code.index(code.extent(dim))
    blocks = code.new_dim(extent.ceildiv(block))

    def element(position: Position, given: Sequence[Ssa]) -> Ssa:
        def read(along: Ssa) -> Ssa:
            return code.element(source, [along if each == dim else position(each) for each in source.dims])

        first = position(blocks) * block
        return serial_reduce(name, given[0], first, (first + block).min(extent), read)

    dims = [blocks if each == dim else each for each in source.dims]
    reduced = code.generate(dims, source.dtype, [code.literal(identity, source.dtype)], element)
    return code.unfused(reduced), blocks
