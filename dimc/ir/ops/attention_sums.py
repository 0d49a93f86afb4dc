"""The sums of which FlashAttention's backward pass is made. Each computes its scores again, so none is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from dimc.errors import DimcError
from dimc.ir.dims import DimExpr, unique
from dimc.ir.ops.attention import KEY_RANGE, ROWS, SECOND, Attention, ManyQueries, PackedAttention, positions
from dimc.ir.ops.contraction import PRECISIONS, Dot
from dimc.ir.ops.type_checks import common_dtype, require_region, require_with_lengths
from dimc.ir.types import Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator

_FLOATS = ("query", "key", "value", *SECOND)


@dataclass(frozen=True)
class AnyAttentionSum(ManyQueries, abstract=True):
    """The base of the ops that compute `score(query . key) . value`, which is attention with no softmax.

    For the gradients of the keys and the values, the keys take the role of the queries.

    The arguments of `score` are the product, the key's position, the query's position, any product of `second_query`
    and `second_key` along `second_dim`, and the captured operands. Outside any range of keys, the score counts as 0.

    Without `value`, the two features of the result are the statistics of a softmax over the scores: the largest score,
    and the inverse of the weights' sum. Outside the range, a score is then -inf.
    """

    second_dim: tuple[DimExpr, ...] = field(default=(), kw_only=True)

    FACTOR_COUNT = 2

    @property
    def gives_statistics(self) -> bool:
        return "value" not in self.operand_names

    def heads(self, operands: Sequence[TensorType]) -> tuple[DimExpr, ...]:
        own = [self.queries, self.keys, self.key_dim, self.value_dim, *self.second_dim]
        return unique(
            dim for name, each in self.named(operands).items() if name in _FLOATS for dim in each.without(own)
        )

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        named = self.named(operands)
        if not set(self.REQUIRED) <= named.keys() <= {*self.REQUIRED, *self.OPTIONAL}:
            raise DimcError(f"it takes {', '.join(self.REQUIRED)}, and may take {', '.join(self.OPTIONAL)}")
        if any((name in named) != bool(self.second_dim) for name in SECOND) or self.distances or self.scale != 1:
            raise DimcError(f"it has no scale, no distances, and takes {' and '.join(SECOND)} with a second dim")
        if self.gives_statistics and self.value_dim.dimension != 2:
            raise DimcError("the statistics of a softmax are two features")
        features = [(self.key_dim,), (self.key_dim,), (self.value_dim,), self.second_dim, self.second_dim]
        for name, own in zip(_FLOATS, features, strict=True):
            if name in named:
                self.sum_dtype([named[name]], "attention")
                tokens = self.queries if name.endswith("query") else self.keys
                require_with_lengths(named[name], [tokens, *own], f"attention's {name}")
        leading = ["float32", "int32", "int32", *("float32" for _ in self.second_dim)]
        arguments = [*(TensorType((), dtype) for dtype in leading), *self.captured(operands)]
        require_region(self.score, arguments, [], ["float32"])
        dtype = common_dtype("attention", [TensorType((), self.result_type)], PRECISIONS)
        return TensorType((self.queries, *self.heads(operands), self.value_dim), dtype)

    def _attend(self, operands: Sequence[Named], exists: Named, run: Evaluator, *_: Named) -> Named:
        named = self.named(operands)
        product = self._product(named["query"], named["key"])
        places = [positions(named["key"], self.keys), positions(named["query"], self.queries)]
        second = [Dot((dim,), **self.arithmetic).contract(*map(named.__getitem__, SECOND)) for dim in self.second_dim]
        (score,) = run.block(self.score, [product, *places, *second, *self.captured(operands)])
        rows = unique(dim for each in (product, score, exists) for dim in each.dims if dim != self.keys)
        dims = (*rows, self.keys)
        is_visible = self._is_visible(named, exists, dims) & np.ones_like(product.aligned(dims), bool)
        if not self.gives_statistics:
            return self._weighted(Named(np.where(is_visible, score.aligned(dims), 0), dims), named["value"], exists)
        scores = np.where(is_visible, score.aligned(dims).astype(np.float64), -np.inf)
        largest = scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
        factor = 1 / np.exp(scores - largest).sum(-1, keepdims=True)
        return Named(np.concatenate([largest, factor], -1).astype(np.float32), (*rows, self.value_dim))


@dataclass(frozen=True)
class AttentionSum(Attention, AnyAttentionSum):
    """A sum of attention's backward pass, on padded tensors."""

    REQUIRED: ClassVar[Sequence[str]] = ("query", "key")
    OPTIONAL: ClassVar[Sequence[str]] = ("value", *SECOND, *KEY_RANGE)


@dataclass(frozen=True)
class PackedAttentionSum(PackedAttention, AnyAttentionSum):
    """A sum of attention's backward pass, within each row of packed tensors."""

    REQUIRED: ClassVar[Sequence[str]] = (*AttentionSum.REQUIRED, *ROWS)
    OPTIONAL: ClassVar[Sequence[str]] = AttentionSum.OPTIONAL
