"""The attention ops that the fuse and pack passes make."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import PAGE_SIZE
from dimc.format.dtypes import Array
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Block, Roles, Value, Whole
from dimc.ir.ops.contraction import PRECISIONS, Contraction, Dot
from dimc.ir.ops.type_checks import common_dtype, require_region, require_static, require_with_lengths
from dimc.ir.traits import Trait
from dimc.ir.types import Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator

T = TypeVar("T")
_Index = slice | int | Array

FACTORS = ("query", "key", "value")
ROWS = ("query_start", "query_count", "key_start", "key_count")
RELATIVE = ("relative_query", "relative_table", "relative_offset")
SECOND = ("second_query", "second_key")
KEY_RANGE = ("first_key", "end_key")
PAGES = ("pages", "columns")


@dataclass(frozen=True)
class AnyAttention(Contraction, abstract=True):
    """The base of the attention ops, which compute `softmax(score(scale * query . key)) . value`.

    Dims other than `keys` and the two feature dims broadcast.

    `operand_names` names the first operands, and the others are those that `score` captures. Its arguments, all as
    scalars, are the scaled product, the key's position, any relative term, and the captured operands.

    With `first_key` or `end_key`, int32 tensors that do not have the keys, the score is known to be -inf before the
    first and from the end on. A kernel may leave those keys out.
    """

    keys: DimExpr
    key_dim: DimExpr
    value_dim: DimExpr
    scale: float
    score: Block
    operand_names: tuple[str, ...]
    result_type: str = field(default="float32", kw_only=True)

    FACTOR_COUNT = len(FACTORS)
    REQUIRED: ClassVar[Sequence[str]] = FACTORS
    OPTIONAL: ClassVar[Sequence[str]] = KEY_RANGE

    traits = Trait.FRESH_BUFFER

    def named(self, operands: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.operand_names, operands, strict=False))

    def captured(self, operands: Sequence[T]) -> Sequence[T]:
        return operands[len(self.operand_names) :]

    @property
    def is_plain(self) -> bool:
        """Whether the score is the scaled product itself."""
        return self.score.results[0] is self.score.arguments[0]

    def _check(self, operands: Sequence[TensorType]) -> str:
        """Check the operands, and return the result's dtype."""
        named = self.named(operands)
        if not set(self.REQUIRED) <= named.keys() <= {*self.REQUIRED, *self.OPTIONAL}:
            raise DimcError(f"it takes {', '.join(self.REQUIRED)}, and may take {', '.join(self.OPTIONAL)}")
        if self.operand_names[: len(FACTORS)] != FACTORS:
            raise DimcError(f"its first operands are {', '.join(FACTORS)}")
        named["query"].require([self.key_dim], "attention's query")
        named["key"].require([self.keys, self.key_dim], "attention's key")
        named["value"].require([self.keys, self.value_dim], "attention's value")
        for name, operand in named.items():
            if name in (*FACTORS, "relative_query", "relative_table"):
                self.sum_dtype([operand], "attention")
            else:
                common_dtype(f"attention's {name}", [operand], ["bool" if name == "is_open" else "int32"])
        leading = ["float32", "int32", "float32"] if "relative_query" in named else ["float32", "int32"]
        arguments = [*(TensorType((), dtype) for dtype in leading), *self.captured(operands)]
        require_region(self.score, arguments, [], ["float32"])
        return common_dtype("attention", [TensorType((), self.result_type)], PRECISIONS)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys([self.keys, self.key_dim], Whole(None)) for _ in operands]

    def _product(self, query: Named, key: Named) -> Named:
        return Dot((self.key_dim,), **self.arithmetic).contract(query, key)

    def _attend(self, operands: Sequence[Named], exists: Named, run: Evaluator, *relative: Named) -> Named:
        """The result in NumPy. `exists` says which keys are not padding."""
        named = self.named(operands)
        product = self._product(named["query"], named["key"])
        scaled = Named(product.array * np.float32(self.scale), product.dims)
        position = positions(named["key"], self.keys)
        (score,) = run.block(self.score, [scaled, position, *relative, *self.captured(operands)])

        rows = unique(dim for each in (product, score, exists) for dim in each.dims if dim != self.keys)
        dims = (*rows, self.keys)
        is_there = exists.aligned(dims)
        scores = np.where(self._is_visible(named, exists, dims), score.aligned(dims).astype(np.float64), -np.inf)
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights = np.where(is_there, powers / powers.sum(-1, keepdims=True), 0)
        return self._weighted(Named(weights, dims), named["value"], exists)

    def _is_visible(self, named: Mapping[str, Named], exists: Named, dims: Sequence[DimExpr]) -> Array:
        position = positions(named["key"], self.keys).aligned(dims)
        is_visible = exists.aligned(dims)
        if first := named.get("first_key"):
            is_visible = is_visible & (position >= first.aligned(dims))
        if end := named.get("end_key"):
            is_visible = is_visible & (position < end.aligned(dims))
        return is_visible

    def _weighted(self, weights: Named, value: Named, exists: Named) -> Named:
        dims = unique([*value.dims, *exists.dims])
        values = np.where(exists.aligned(dims), value.aligned(dims).astype(np.float32), 0)
        return Dot((self.keys,), **self.arithmetic).contract(weights, Named(values, dims))


def positions(operand: Named, dim: DimExpr) -> Named:
    return Named(np.arange(operand.extent(dim), dtype=np.int32), (dim,))


@dataclass(frozen=True)
class DecodeAttention(AnyAttention):
    """Attention that takes one query at a time, as a decoding step does. Each has the first `key_count` keys.

    With `is_open`, only the results where that holds are needed. The others may hold anything.
    """

    REQUIRED = (*FACTORS, "key_count")
    OPTIONAL = (*KEY_RANGE, "is_open")

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        dtype = self._check(operands)
        own = [self.keys, self.key_dim, self.value_dim]
        rows = unique(dim for operand in operands for dim in operand.without(own))
        return TensorType((*rows, self.value_dim), dtype)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        named = self.named(operands)
        count = named["key_count"]
        exists = Named(positions(named["key"], self.keys).array < count.array[..., None], (*count.dims, self.keys))
        return self._attend(operands, exists, run).aligned(result.dims)


@dataclass(frozen=True)
class ManyQueries(AnyAttention, abstract=True):
    """Attention that takes the queries along a dim together.

    With `distances`, one dim, there is a relative term: the product of `relative_query` and `relative_table`, which is
    read at `relative_offset`, plus the key's position, less the query's.
    """

    queries: DimExpr
    distances: tuple[DimExpr, ...]

    OPTIONAL: ClassVar[Sequence[str]] = (*KEY_RANGE, *RELATIVE)

    def heads(self, operands: Sequence[TensorType]) -> tuple[DimExpr, ...]:
        own = [self.queries, self.keys, self.key_dim, self.value_dim]
        named = self.named(operands)
        return unique(dim for name in FACTORS for dim in named[name].without(own))

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        dtype = self._check(operands)
        named = self.named(operands)
        require_with_lengths(named["query"], [self.queries], "attention's query")
        require_with_lengths(named["key"], [self.keys], "attention's key")
        require_with_lengths(named["value"], [self.keys], "attention's value")
        if any((name in named) != bool(self.distances) for name in RELATIVE):
            raise DimcError(f"attention takes {', '.join(RELATIVE)} exactly if it has distances")
        if self.distances:
            named["relative_query"].require([self.queries, self.key_dim], "attention's relative query")
            named["relative_table"].require([*self.distances, self.key_dim], "attention's table")
        return TensorType((self.queries, *self.heads(operands), self.value_dim), dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys([*roles, *self.distances], Whole(None)) for roles in super().roles(operands)]

    def _relative_terms(self, operands: Sequence[Named]) -> list[Named]:
        if not self.distances:
            return []
        named = self.named(operands)
        table = self._product(named["relative_query"], named["relative_table"])
        heads = table.type.without([self.queries, *self.distances])
        scores = table.aligned([*heads, self.queries, *self.distances])
        if not scores.shape[-1]:
            return [Named(np.zeros((), np.float32), ())]
        query = positions(table, self.queries).array[:, None]
        distance = positions(named["key"], self.keys).array - query + named["relative_offset"].array
        return [Named(scores[..., query, distance.clip(0, scores.shape[-1] - 1)], (*heads, self.queries, self.keys))]


@dataclass(frozen=True)
class Attention(ManyQueries):
    """Attention on padded tensors. All dims but `queries`, `keys` and `batch` (one dim, or none) are static."""

    batch: tuple[DimExpr, ...]

    traits = AnyAttention.traits | Trait.COMPUTE_BOUND

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        result = super().infer(operands)
        result.require(self.batch, "attention")
        return TensorType((*self.batch, *result.without(self.batch)), result.dtype)

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return self._attend(operands, run.valid(self.keys), run, *self._relative_terms(operands)).aligned(result.dims)


@dataclass(frozen=True)
class CachedAttention(Attention):
    """Attention whose keys and values are the timesteps of paged caches. Packed, it reads them where they lie."""


@dataclass(frozen=True)
class PackedAttention(ManyQueries):
    """Attention within each row of packed tensors; `queries` and `keys` count the tokens of all rows.

    Four int32 vectors say where each row's queries start, their number, and the same for its keys. `padded` are the
    dims that the queries and the keys had before packing. The key range and the captured operands still have those.
    """

    padded: tuple[DimExpr, ...]

    REQUIRED: ClassVar[Sequence[str]] = (*FACTORS, *ROWS)

    def batch(self, operands: Sequence[TensorType]) -> DimExpr:
        return self.named(operands)["key_count"].dims[0]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        result = super().infer(operands)
        rows = {self.named(operands)[name].dims for name in ROWS}
        if [len(dims) for dims in rows] != [1]:
            raise DimcError(f"packed attention's {', '.join(ROWS)} are vectors over one dim")
        require_static([*self.heads(operands), self.key_dim, self.value_dim], "packed attention")
        return result

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys([*self.padded, *roles], Whole(None)) for roles in super().roles(operands)]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        # In self attention the keys are the same tokens as the queries.
        op = replace(self, keys=DimExpr(name="keys"))
        named = self.named(operands)
        batch = self.batch([operand.type for operand in operands])
        out = np.zeros([run.extent(dim) for dim in result.dims], np.float32)
        for row in range(run.extent(batch)):
            query_start, query_count, key_start, key_count = (named[name].array[row] for name in ROWS)
            queries = slice(query_start, query_start + query_count)
            keys = self._timesteps(named, row, np.arange(key_start, key_start + key_count))
            corner: dict[DimExpr, _Index] = {batch: row}
            corner |= zip(self.padded, (slice(query_count), slice(key_count)), strict=True)
            parts = []
            for position, operand in enumerate(operands):
                match self.operand_names[position : position + 1]:
                    case ["query" | "relative_query" | "second_query"]:
                        parts.append(_part(operand, {self.queries: queries}, {}))
                    case ["key" | "value" | "second_key"]:
                        parts.append(_part(operand, {self.keys: keys}, {self.keys: op.keys}))
                    case _:
                        parts.append(_part(operand, corner, dict(zip(self.padded, (op.queries, op.keys), strict=True))))
            exists = Named(np.ones(key_count, bool), (op.keys,))
            out[queries] = op._attend(parts, exists, run, *op._relative_terms(parts)).aligned(result.dims)
        return out

    def _timesteps(self, named: Mapping[str, Named], row: int, positions: Array) -> Array:
        """Where the keys at these positions lie."""
        return positions


@dataclass(frozen=True)
class PagedAttention(PackedAttention):
    """Attention of packed queries to the timesteps of pools, which `keys` counts.

    A row's keys are those of its stream from the position `key_start` on. Its line of `pages` is a ring of
    `columns`, which says where each page of the stream lies. A query's bits depend on no other query, nor on how many
    of the keys that it cannot see the row has.
    """

    REQUIRED = (*FACTORS, *ROWS, *PAGES)
    OPTIONAL = KEY_RANGE

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        roles = [*super().roles(operands)]
        position = self.operand_names.index("pages")
        roles[position] = dict.fromkeys(operands[position].without([self.batch(operands)]), Whole(None))
        return roles

    def head_dims(self, value: Value) -> tuple[list[DimExpr], list[DimExpr]]:
        """Split the result's head dims into those that the keys or the values have, and those of a group of queries
        that share them.
        """
        pooled = {dim for pool in value.operands[1 : self.FACTOR_COUNT] for dim in pool.dims}
        heads = value.dims[1:-1]
        return [dim for dim in heads if dim in pooled], [dim for dim in heads if dim not in pooled]

    def _timesteps(self, named: Mapping[str, Named], row: int, positions: Array) -> Array:
        (batch,) = named["key_count"].dims
        pages = named["pages"].aligned([batch, *named["pages"].type.without([batch])])[row]
        page, offset = np.divmod(positions, PAGE_SIZE)
        return np.asarray(pages[page % named["columns"].array] * PAGE_SIZE + offset)


def _part(operand: Named, key: Mapping[DimExpr, _Index], renamed: Mapping[DimExpr, DimExpr]) -> Named:
    dims = (renamed.get(dim, dim) for dim in operand.dims if not isinstance(key.get(dim), int))
    return Named(np.asarray(operand.array[tuple(key.get(dim, slice(None)) for dim in operand.dims)]), tuple(dims))
