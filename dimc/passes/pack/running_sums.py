"""Running sums along packed rows, from dense ones.

Each row is cut into blocks, which are summed side by side. The blocks' totals are packed rows again, and far shorter.
Row `r`, which starts at token `s`, gets the blocks from `s // BLOCK + r` on, so that no rows overlap.
"""

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.passes.pack.packing import Packing, RaggedAxes

_BLOCK = 16
_LEVELS = 3  # What is left of the longest row after these is unpacked.


def running_sum(builder: Builder, source: Value, axes: RaggedAxes, packing: Packing, levels: int = _LEVELS) -> Value:
    """Compute each packed row's running sum from dense ones. Floats are summed in blocks."""
    batch, time = axes

    def read(tensor: Value, at: dict[DimExpr, Value]) -> Value:
        return builder.emit(ops.Gather(tuple(at), masked=False), tensor, *at.values())

    def positions(dim: DimExpr) -> Value:
        return builder.emit(ops.Iota(dim))

    if source.dtype == "int32" and len(source.dims) == 1:
        # Integers add up exactly, even if they wrap around. So one sum over all tokens serves every row.
        sums = builder.emit(ops.Cumulate(packing.tokens), source)
        first = {packing.tokens: read(packing.starts, {batch: packing.row})}
        return builder.binary("sub", sums, builder.binary("sub", read(sums, first), read(source, first)))
    if not levels:
        padded = read(source, {packing.tokens: builder.binary("add", packing.starts, positions(time))})
        return read(builder.emit(ops.Cumulate(time), padded), {batch: packing.row, time: packing.position})

    blocks = packing.tokens // _BLOCK + batch
    within = DimExpr(_BLOCK, name="within")
    first_blocks = builder.binary("add", builder.binary("div", packing.starts, _BLOCK), positions(batch))
    row = builder.binary("sub", builder.emit(ops.SearchSorted(batch), first_blocks, positions(blocks)), 1)
    number = builder.binary("sub", positions(blocks), read(first_blocks, {batch: row}))
    # A row's last block runs on into other rows, which no sum of this row takes in.
    first_token = builder.binary("add", read(packing.starts, {batch: row}), builder.binary("mul", number, _BLOCK))
    cut = read(source, {packing.tokens: builder.binary("add", first_token, positions(within))})
    sums = builder.emit(ops.Cumulate(within), cut)

    totals = read(sums, {within: builder.constant(_BLOCK - 1, "int32")})
    counts = builder.binary("div", packing.counts, _BLOCK)
    of_blocks = Packing(blocks, first_blocks, counts, row, number)
    so_far = running_sum(builder, totals, RaggedAxes(batch, time // _BLOCK), of_blocks, levels - 1)

    own_number = builder.binary("div", packing.position, _BLOCK)
    block = builder.binary("add", read(first_blocks, {batch: packing.row}), own_number)
    own = read(sums, {blocks: block, within: builder.binary("rem", packing.position, _BLOCK)})
    with_earlier = builder.binary("add", own, read(so_far, {blocks: builder.binary("sub", block, 1)}))
    has_earlier = builder.emit(ops.Compare("gt"), own_number, builder.constant(0, "int32"))
    return builder.emit(ops.Select(), has_earlier, with_earlier, own)
