"""Where the tokens of packed rows lie."""

from dataclasses import dataclass
from typing import NamedTuple

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value


class RaggedAxes(NamedTuple):
    batch: DimExpr
    time: DimExpr


@dataclass(frozen=True)
class Packing:
    """Where each row lies among the tokens, and where each token lies among the rows."""

    tokens: DimExpr
    starts: Value
    counts: Value
    row: Value
    position: Value


def packing_of(builder: Builder, axes: RaggedAxes) -> Packing:
    """Emit the packing of these axes. Dims with the same lengths share one, so renaming `time` to a key axis costs
    nothing.
    """
    batch, time = axes
    counts = (
        builder.constant(time.size, "int32") if time.is_static() else builder.emit(ops.Length(builder.original(time)))
    )
    counts = builder.broadcast(counts, [batch])
    ends = builder.emit(ops.Cumulate(batch), counts)
    starts = builder.binary("sub", ends, counts)
    total = builder.emit(ops.Reduce("sum", (batch,)), counts)
    tokens = builder.dim_for("tokens", total, lambda: DimExpr(name=f"{time.name}_tokens"))
    token = builder.emit(ops.Iota(tokens))
    row = builder.emit(ops.SearchSorted(batch), ends, token)
    position = builder.binary("sub", token, builder.emit(ops.Gather((batch,)), starts, row))
    return Packing(tokens, starts, counts, row, position)
