"""The op that chooses a language model's next tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.sampling import TABLES, limit_words
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op, Roles, Whole
from dimc.ir.ops.type_checks import common_dtype, require_static
from dimc.ir.traits import Trait
from dimc.ir.types import Named, TensorType
from dimc.support.sampling import sampled_tokens

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


@dataclass(frozen=True)
class Sample(Op):
    """Chooses each row's token by the options, edits and any limits that `dimc.format.sampling` defines."""

    vocab: DimExpr
    fields: DimExpr  # The dim of a row's options.
    edits: tuple[DimExpr, ...]  # The dim that counts the edits, and that of an edit's fields.
    limits: tuple[DimExpr, ...] = ()  # The dim of a row's words of limits, if the op takes limits.

    traits = Trait.FRESH_BUFFER | Trait.NEVER_REMATERIALIZED

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        logits, options, edits, *limits = operands
        common_dtype("sample's logits", [logits], ["float32"])
        common_dtype("sample's tables", [options, edits, *limits], ["int32"])
        require_static([self.vocab], "sample")
        logits.require([self.vocab], "sample's logits")
        rows = logits.without([self.vocab])
        fits = len(rows) == 1 and {*options.dims} == {*rows, self.fields} and {*edits.dims} == {*self.edits}
        if not fits or [self.fields.dimension, self.edits[-1].dimension] != [*TABLES.values()]:
            raise DimcError(f"sample takes options for each row of {logits}, and edits, not {options} and {edits}")
        expected = [({*rows, words}, limit_words(self.vocab.size)) for words in self.limits]
        if [({*each.dims}, each.dims[-1].dimension) for each in limits] != expected:
            raise DimcError(f"sample takes limits for each row of {logits}, with a bit for each token")
        return TensorType(rows, "int32")

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        own = [self.vocab], [self.fields], self.edits, self.limits
        return [dict.fromkeys(dims, Whole(None)) for dims in own[: len(operands)]]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        logits, options, edits, *limits = operands
        by_row = logits.aligned([*result.dims, self.vocab]), options.aligned([*result.dims, self.fields])
        return sampled_tokens(*by_row, edits.aligned(self.edits), *(each.array for each in limits))
