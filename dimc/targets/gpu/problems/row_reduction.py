"""Normalisation and other row reductions as a problem over strided operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from dimc.ir import ops
from dimc.ir.dims import unique
from dimc.ir.graph import Block, Value
from dimc.ir.patterns import is_lookup
from dimc.ir.uses import layer_input_type
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.gpu.float8 import Float8Rows, quantizes_to_float8
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.problems.common import MOST_BESIDE_EXTRAS, element_count
from dimc.targets.iree.lowering.functions import Lowering


@dataclass(frozen=True)
class RowReductionProblem:
    """Reductions along each row of a matrix.

    The operands and `out` are [row, column]. `lengths` may cut each row short.

    A kernel may leave out the rows from `true_rows` on, and may also write the result in 16 bits, into `narrow`,
    or else into `float8`.
    """

    operands: Sequence[Strided]
    lengths: Strided | None
    out: Strided
    rows: Size
    columns: Size
    most_columns: int
    body: Block
    true_rows: Strided | None = None
    narrow: Strided | None = None
    float8: Float8Rows | None = None

    @classmethod
    def of(cls, low: Lowering, op: ops.RowReduction, value: Value, stores_halves: bool) -> Self:
        *operands, lengths = value.operands
        widest = max(operands, key=lambda each: len(each.dims))
        rows = [dim for dim in unique([*low[widest].dims, *value.dims]) if dim != op.dim]
        columns = [op.dim] if op.dim in value.dims else []
        has_spare_operand = len(value.operands) + sum(map(is_lookup, operands)) <= MOST_BESIDE_EXTRAS
        narrow = layer_input_type(low.body, value) if stores_halves and has_spare_operand and columns else None
        is_whole = isinstance(lengths.op, ops.Constant) or lengths.op == ops.Length(op.dim)
        is_quantized = (
            has_spare_operand
            and not narrow
            and any(quantizes_to_float8(each, value, op.dim) for each in low.body.users[value])
        )
        return cls(
            operands=[
                Strided.of_lookup(low, each, rows, op.dim)
                if has_spare_operand
                else Strided.of(low, each, rows, [op.dim])
                for each in operands
            ],
            lengths=None if is_whole else Strided.of(low, lengths, rows),
            true_rows=Strided.of_true_size(low, rows) if has_spare_operand else None,
            narrow=Strided.output(low.code, [*rows, *columns], narrow, rows, columns) if narrow else None,
            float8=Float8Rows.allocated(low, rows, op.dim) if is_quantized else None,
            out=Strided.output(low.code, [*rows, *columns], value.dtype, rows, columns),
            rows=element_count(low, rows),
            columns=low.code.size(op.dim),
            most_columns=most_terms([op.dim]),
            body=op.body,
        )

    @property
    def reductions(self) -> list[tuple[ops.Reduce, Value]]:
        return [(step.op, step) for step in self.body.values if isinstance(step.op, ops.Reduce)]

    @property
    def gives_rows(self) -> bool:
        """Whether the result has whole rows, and not one number for each."""
        return bool(self.body.results[0].dims)
