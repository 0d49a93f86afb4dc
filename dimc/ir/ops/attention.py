"""The attention ops that the fuse and pack passes make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.errors import DimcError
from dimc.ir.dims import Dim, unique
from dimc.ir.graph import Op, Roles, Whole
from dimc.ir.ops.rules import common_dtype, require_static, require_with_lengths
from dimc.ir.types import Named, TensorType
from dimc.runtime.dtypes import Array

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


def _softmax(scores: Array, is_seen: Array | bool) -> Array:
    scores = np.where(is_seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return np.where(is_seen, weights / weights.sum(-1, keepdims=True), 0)


@dataclass(frozen=True)
class _Attention(Op, abstract=True):
    """softmax(scale * q k) v. Dims other than `queries`, `keys` and the two feature dims broadcast by name."""

    queries: Dim
    keys: Dim
    key_dim: Dim
    value_dim: Dim
    scale: float

    def heads(self, operands: Sequence[TensorType]) -> tuple[Dim, ...]:
        own = [self.queries, self.keys, self.key_dim, self.value_dim]
        return unique(dim for operand in operands[:3] for dim in operand.without(own))

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        query, key, value = operands[:3]
        require_with_lengths(query, [self.queries, self.key_dim], "attention's query")
        require_with_lengths(key, [self.keys, self.key_dim], "attention's key")
        require_with_lengths(value, [self.keys, self.value_dim], "attention's value")
        dtype = common_dtype("attention", operands[:3], ["float32"])
        return TensorType((self.queries, *self.heads(operands), self.value_dim), dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        keys, key_dim = {self.keys: Whole(None)}, {self.key_dim: Whole(None)}
        return [key_dim, keys | key_dim, keys, *({} for _ in operands[3:])]

    def attend(self, operands: Sequence[Named], heads: Sequence[Dim], valid_keys: Array | bool = True) -> Array:
        """The result as [heads..., queries, value_dim]. `valid_keys` is [heads..., 1, keys]."""
        query = operands[0].aligned([*heads, self.queries, self.key_dim]).astype(np.float64)
        key = operands[1].aligned([*heads, self.key_dim, self.keys])
        value = operands[2].aligned([*heads, self.keys, self.value_dim])
        return np.asarray(_softmax(self.scale * (query @ key), valid_keys) @ value)


@dataclass(frozen=True)
class Attention(_Attention):
    """Attention on padded tensors. All dims but `queries`, `keys` and `batch` (one dim, or none) are static."""

    batch: tuple[Dim, ...]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        result = super().infer(operands)
        result.require(self.batch, "attention")
        return TensorType((*self.batch, *result.without(self.batch)), result.dtype)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        query, key, value = operands
        heads = result.without([self.queries, self.value_dim])
        valid_keys = run.valid(self.keys).aligned([*heads, self.queries, self.keys])
        out = self.attend([query, key, run.masked(value, self.keys, 0)], heads, valid_keys)
        return np.moveaxis(out, -2, len(self.batch))


@dataclass(frozen=True)
class PackedAttention(_Attention):
    """Attention within each row of packed tensors; `queries` and `keys` count the tokens of all rows.

    Four int32 vectors follow q, k and v: where each row's queries start, their number, and the same for its keys.
    No row has more queries than `longest` is wide.
    """

    longest: Dim

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        if len(operands) != 7 or len(set(operands[3:])) != 1 or len(operands[3].dims) != 1:
            raise DimcError("packed attention takes q, k, v and four vectors over one dim")
        common_dtype("packed attention's rows", operands[3:], ["int32"])
        require_static([*self.heads(operands), self.key_dim, self.value_dim], "packed attention")
        return super().infer(operands)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        def row(operand: Named, dim: Dim, start: int, count: int) -> Named:
            return Named(operand.array.take(range(start, start + count), operand.dims.index(dim)), operand.dims)

        query, key, value, *rows = operands
        out = np.zeros([run.width(dim) for dim in result.dims], np.float32)
        for start, count, *keys in zip(*(vector.array for vector in rows), strict=True):
            parts = [row(query, self.queries, start, count), row(key, self.keys, *keys), row(value, self.keys, *keys)]
            out[start : start + count] = np.moveaxis(self.attend(parts, result.dims[1:-1]), -2, 0)
        return out


@dataclass(frozen=True)
class PrefixAttention(Op):
    """softmax(scale * q k) v, in which each query sees as many keys as an int32 tensor, the fourth operand, says.

    It takes one query at a time, so all other dims broadcast by name. That suits a decoding step and a causal mask.
    """

    keys: Dim
    key_dim: Dim
    value_dim: Dim
    scale: float

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        query, key, value, counts = operands
        query.require([self.key_dim], "attention's query")
        key.require([self.keys, self.key_dim], "attention's key")
        value.require([self.keys, self.value_dim], "attention's value")
        common_dtype("attention's counts", [counts], ["int32"])
        own = [self.keys, self.key_dim, self.value_dim]
        rows = unique(dim for operand in operands for dim in operand.without(own))
        return TensorType((*rows, self.value_dim), common_dtype("attention", operands[:3], ["float32"]))

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        keys, key_dim = {self.keys: Whole(None)}, {self.key_dim: Whole(None)}
        return [key_dim, keys | key_dim, keys, {}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        (query, key, value, counts), rows = operands, result.dims[:-1]
        is_seen = np.arange(run.width(self.keys)) < counts.aligned([*rows, self.keys])
        scores = key.aligned([*rows, self.keys, self.key_dim]) @ query.aligned([*rows, self.key_dim, self.keys])
        weights = _softmax(self.scale * scores[..., 0].astype(np.float64), is_seen)[..., None]
        return np.asarray(
            np.where(is_seen[..., None], weights * value.aligned([*rows, self.keys, self.value_dim]), 0).sum(-2)
        )
