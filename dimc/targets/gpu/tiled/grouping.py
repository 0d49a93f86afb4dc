"""The kernels that group each row's indices by the bin that they name, with a multiway merge sort.

The indices and their former positions are [row, index], and the groups' starts [row, bin + 1]. A thread has one index:

    for each pass, with a launch of its own:
        for each sorted run that is merged with the index's own: count what precedes it, by binary search
        store the index and its position at the sum of the counts

A last launch has a thread for each bin, which finds its group's start by binary search. The number of passes is fixed,
and the number of runs that are merged follows the row's length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.workgroup import Pointwise
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.bisection import bit_length, count_leading

_WAY_BITS = 6
_MOST_PASSES = 5


@dataclass(frozen=True)
class Groups:
    """Indices that are grouped by their bins.

    Along rows: the `indices` in stable order, their former `positions`, and where the group of each bin `starts`.

    A group ends where the next starts, and so there is one more start than bins.
    """

    indices: Strided
    positions: Strided
    starts: Strided


def group(low: Lowering, indices: Strided, rows: Sequence[DimExpr], dims: Sequence[DimExpr], bins: DimExpr) -> Groups:
    """Group each row's indices by their bins. `indices` has an axis for the `rows`, and one for the `dims`."""
    code = low.code
    passes = min(math.ceil(most_terms(dims).bit_length() / _WAY_BITS), _MOST_PASSES)
    count = code.flat_dim(dims)
    way_bits = bit_length(code.index(code.extent(count)) - 1).ceildiv(passes)
    positions = None
    for number in range(passes):
        indices, positions = _merge(low, indices, positions, rows, count, way_bits * number, way_bits)
    assert positions
    return Groups(indices, positions, _starts(low, indices, rows, product(map(code.size, dims)), bins))


def _merge(
    low: Lowering,
    indices: Strided,
    positions: Strided | None,
    rows: Sequence[DimExpr],
    dim: DimExpr,
    run_bits: Ssa,
    way_bits: Ssa,
) -> list[Strided]:
    """Merge sorted runs. Without `positions`, nothing has moved yet."""
    outs = [Strided.output(low.code, [*rows, dim], "int32", rows, [dim]) for _ in range(2)]
    kernel = Pointwise(low, "merge_indices", rows, [dim])
    row, own = kernel.at
    count = kernel.size(low.code.extent(dim))
    bits = kernel.size(run_bits)
    run = kernel.index(1).call("arith.shli", bits)
    merged = run.call("arith.shli", kernel.size(way_bits))
    first = own - own % merged
    index = kernel.load(indices, row, own)

    def precedes(position: Ssa) -> Ssa:
        other = kernel.load(indices, row, position)
        return other.compare("lt", index) | (other.compare("eq", index) & position.compare("lt", own))

    def pass_run(start: Ssa, place: Sequence[Ssa]) -> list[Ssa]:
        return [place[0] + count_leading((count - start).min(run), bits + 1, lambda step: precedes(start + step))]

    (place,) = kernel.fori_loop(first, count.min(first + merged), run, [first], pass_run)
    position = kernel.load(positions, row, own) if positions else own.to_int32()
    with kernel.when(kernel.is_real):
        for out, moved in zip(outs, (index, position), strict=True):
            kernel.store(out, moved, row, place)
    return [replace(out, tensor=tensor) for out, tensor in zip(outs, kernel.launch(*outs), strict=True)]


def _starts(low: Lowering, indices: Strided, rows: Sequence[DimExpr], count: Size, bins: DimExpr) -> Strided:
    code = low.code
    borders = code.new_dim(code.extent(bins) + 1)
    out = Strided.output(code, [*rows, borders], "int32", rows, [borders])
    kernel = Pointwise(low, "group_starts", rows, [borders])
    row, bin = kernel.at
    start = count_leading(
        kernel.size(count),
        kernel.size(bit_length(code.index(count))),
        lambda position: kernel.load(indices, row, position).compare("lt", bin.to_int32()),
    )
    with kernel.when(kernel.is_real):
        kernel.store(out, start.to_int32(), row, bin)
    return replace(out, tensor=kernel.launch(out)[0])
