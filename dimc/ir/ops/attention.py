"""The attention ops that the fuse and pack passes make."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from dimc.errors import DimcError
from dimc.ir.dims import Dim, unique
from dimc.ir.graph import Op, Roles, Whole
from dimc.ir.ops.rules import common_dtype, require_static, require_with_lengths
from dimc.ir.types import Named, TensorType
from dimc.runtime.dtypes import Array

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator

T = TypeVar("T")


def _softmax(scores: Array, is_seen: Array | bool) -> Array:
    scores = np.where(is_seen, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return np.where(is_seen, weights / weights.sum(-1, keepdims=True), 0)


@dataclass(frozen=True)
class _Attention(Op, abstract=True):
    """softmax(scale * q k + further terms) v. Dims other than `queries`, `keys` and the two feature dims broadcast.

    The terms' operands come last. With `has_bias`, one tensor. With `distances`, one dim, three more: other queries,
    a table of keys along that dim, and an int32 scalar. A query meets the table at that scalar, plus the key's
    position, less its own.
    """

    queries: Dim
    keys: Dim
    key_dim: Dim
    value_dim: Dim
    scale: float
    is_causal: bool
    has_bias: bool
    distances: tuple[Dim, ...]

    def heads(self, operands: Sequence[TensorType]) -> tuple[Dim, ...]:
        own = [self.queries, self.keys, self.key_dim, self.value_dim]
        return unique(dim for operand in operands[:3] for dim in operand.without(own))

    def terms(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """The operands of the bias, and those of the distances."""
        start = len(operands) - 3 * len(self.distances)
        return operands[start - self.has_bias : start], operands[start:]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        (query, key, value), (bias, relative) = operands[:3], self.terms(operands)
        require_with_lengths(query, [self.queries, self.key_dim], "attention's query")
        require_with_lengths(key, [self.keys, self.key_dim], "attention's key")
        require_with_lengths(value, [self.keys, self.value_dim], "attention's value")
        if relative:
            relative[0].require([self.queries, self.key_dim], "attention's other query")
            relative[1].require([*self.distances, self.key_dim], "attention's table")
        dtype = common_dtype("attention", [*operands[:3], *bias, *relative[:2]], ["float32"])
        return TensorType((self.queries, *self.heads(operands), self.value_dim), dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys([self.keys, self.key_dim, *self.distances], Whole(None)) for _ in operands]

    def attend(self, operands: Sequence[Named], heads: Sequence[Dim], is_seen: Array | bool = True) -> Array:
        """The result as [heads..., queries, value_dim]. `is_seen` is [heads..., 1, keys]."""

        def scores(query: Named, key: Named, along: Dim) -> Array:
            matrices = query.aligned([*heads, self.queries, self.key_dim]).astype(np.float64)
            return np.asarray(matrices @ key.aligned([*heads, self.key_dim, along]))

        (query, key, value), (bias, relative) = operands[:3], self.terms(operands)
        total = self.scale * scores(query, key, self.keys)
        distance = np.arange(total.shape[-1]) - np.arange(total.shape[-2])[:, None]
        if bias:
            total = total + bias[0].aligned([*heads, self.queries, self.keys])
        if relative and (table := scores(relative[0], relative[1], self.distances[0])).size:
            places = np.clip(distance + relative[2].array, 0, table.shape[-1] - 1)
            total = total + table[..., np.arange(len(places))[:, None], places]
        weights, values = (
            _softmax(total, is_seen & (distance <= 0) if self.is_causal else is_seen),
            value.aligned([*heads, self.keys, self.value_dim]),
        )
        return np.asarray(weights @ values)


@dataclass(frozen=True)
class Attention(_Attention):
    """Attention on padded tensors. All dims but `queries`, `keys` and `batch` (one dim, or none) are static."""

    batch: tuple[Dim, ...]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        result = super().infer(operands)
        result.require(self.batch, "attention")
        return TensorType((*self.batch, *result.without(self.batch)), result.dtype)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        query, key, value, *terms = operands
        heads = result.without([self.queries, self.value_dim])
        valid_keys = run.valid(self.keys).aligned([*heads, self.queries, self.keys])
        out = self.attend([query, key, run.masked(value, self.keys, 0), *terms], heads, valid_keys)
        return np.moveaxis(out, -2, len(self.batch))


@dataclass(frozen=True)
class PackedAttention(_Attention):
    """Attention within each row of packed tensors; `queries` and `keys` count the tokens of all rows.

    Four int32 vectors follow q, k and v: where each row's queries start, their number, and the same for its keys.
    `padded` are the dims that the queries and the keys had before packing, and that a bias still has.
    """

    padded: tuple[Dim, ...]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        is_complete = len(operands) == 7 + self.has_bias + 3 * len(self.distances)
        if not is_complete or len(set(operands[3:7])) != 1 or len(operands[3].dims) != 1:
            raise DimcError("packed attention takes q, k, v, four vectors over one dim, and its terms")
        common_dtype("packed attention's rows", operands[3:7], ["int32"])
        require_static([*self.heads(operands), self.key_dim, self.value_dim], "packed attention")
        return super().infer(operands)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys([*self.padded, *roles], Whole(None)) for roles in super().roles(operands)]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        def part(operand: Named, key: Mapping[Dim, slice | int], renamed: Mapping[Dim, Dim]) -> Named:
            dims = (renamed.get(dim, dim) for dim in operand.dims if not isinstance(key.get(dim), int))
            return Named(operand.array[tuple(key.get(dim, slice(None)) for dim in operand.dims)], tuple(dims))

        # In self attention the keys are the same tokens as the queries.
        op, (query, key, value), (bias, relative) = (
            replace(self, keys=Dim(name="keys")),
            operands[:3],
            self.terms(operands),
        )
        out, (batch,) = np.zeros([run.width(dim) for dim in result.dims], np.float32), operands[3].dims
        for row, (start, count, first, seen) in enumerate(zip(*(each.array for each in operands[3:7]), strict=True)):
            queries, keys = {self.queries: slice(start, start + count)}, {self.keys: slice(first, first + seen)}
            parts = [part(query, queries, {}), *(part(each, keys, {self.keys: op.keys}) for each in (key, value))]
            corner: dict[Dim, slice | int] = {batch: row, self.padded[0]: slice(count), self.padded[1]: slice(seen)}
            parts += [part(each, corner, dict(zip(self.padded, (op.queries, op.keys), strict=True))) for each in bias]
            parts += [part(each, queries, {}) for each in relative]
            out[start : start + count] = np.moveaxis(op.attend(parts, result.dims[1:-1]), -2, 0)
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
