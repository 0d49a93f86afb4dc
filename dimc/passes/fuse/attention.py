"""Recognises contraction, score function, softmax and contraction as attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique, with_outer_dims
from dimc.ir.graph import Block, Value
from dimc.ir.kernels import computes
from dimc.ir.ops.attention import FACTORS
from dimc.ir.ops.contraction import PRECISIONS
from dimc.ir.patterns import is_cached, paged_timesteps, softmax_steps
from dimc.passes.fuse.fusion import Fusion
from dimc.passes.fuse.positions import key_range
from dimc.passes.fuse.scores import RelativeTerm, Scores, unscaled


@dataclass(frozen=True)
class _Match:
    query: Value
    key: Value
    value: Value
    scores: Scores
    key_dim: DimExpr
    value_dim: DimExpr
    scale: float
    operand_type: str


class FuseAttention(Fusion):
    """Replaces each match with the attention op that suits it: for many queries, for one, or over a paged cache."""

    def rewrite(self, value: Value) -> Value | None:
        outcome = _match_attention(self.old, value)
        if isinstance(outcome, _Match):
            return self._fused(value, outcome) or super().rewrite(value)
        if outcome:
            self.note(value, "attention", outcome)
        return super().rewrite(value)

    def _fused(self, result: Value, match: _Match) -> Value | None:
        """Fuse attention in the best form that a kernel takes.

        Only the first form takes a relative term apart. The others treat it as any other bias.
        """
        without_relative = replace(match, scores=replace(match.scores, relative=None))
        forms = [partial(self._many_queries, match)] if match.scores.relative else []
        forms += [partial(self._many_queries, without_relative), partial(self._one_query, without_relative)]
        if is_cached(match.key):  # The other forms would copy the cache.
            forms = [partial(self._paged, without_relative), forms[-1]]
        reasons = []
        for form in forms:
            if isinstance(outcome := form(), Value):
                return outcome
            reasons.append(outcome)
        self.note(result, "attention", reasons[-1])
        return None

    def _factors(self, match: _Match) -> dict[str, Value]:
        return dict(zip(FACTORS, map(self.new, (match.query, match.key, match.value)), strict=True))

    def _one_query(self, match: _Match) -> Value | str:
        named = self._factors(match) | {"key_count": self.emit(ops.Length(match.scores.keys))}
        return self._attention(ops.DecodeAttention, match, named)

    def _paged(self, match: _Match) -> Value | str:
        keys, values = map(paged_timesteps, (match.key, match.value))
        if not keys or not values or keys[1:] != values[1:] or match.scores.keys.over != keys.pages.dims[:1]:
            return "its keys and values are not the timesteps of one stream"
        if not (found := _queries_and_batch(match)) or found[0].is_static():
            return "its queries are not the timesteps of a chunk"
        return self._many_queries(match, ops.CachedAttention)

    def _many_queries(self, match: _Match, kind: type[ops.Attention] = ops.Attention) -> Value | str:
        if not (found := _queries_and_batch(match)):
            return "its queries do not lie along one dim"
        queries, batch = found
        named = {name: self.broadcast(each, with_outer_dims(each.dims)) for name, each in self._factors(match).items()}
        relative = match.scores.relative
        if relative:
            named |= self._relative_operands(relative)
        distances = (relative.distances,) if relative else ()
        return self._attention(kind, match, named, queries=queries, distances=distances, batch=batch)

    def _relative_operands(self, relative: RelativeTerm) -> dict[str, Value]:
        offset = self.constant(0, "int32")
        for term, sign in relative.offsets:
            offset = self.binary("add" if sign > 0 else "sub", offset, self.new(term))
        return {
            "relative_query": self.new(relative.query),
            "relative_table": self.new(relative.table),
            "relative_offset": offset,
        }

    def _attention(
        self, kind: type[ops.AnyAttention], match: _Match, named: Mapping[str, Value], **fields: Any
    ) -> Value | str:
        scores = match.scores
        if not (found := scores.region(partial(computes, self.kernels, kind))):
            return "no kernel of the target computes every step of its scores"
        score, captured = found
        named = {**named, **key_range(self, scores.result, scores.keys)}
        dims = scores.keys, match.key_dim, match.value_dim
        op = kind(*dims, match.scale, score, tuple(named), operand_type=match.operand_type, **fields)
        operands = [*named.values(), *map(self.new, captured)]
        return self.refusal(op, operands) or self.emit(op, *operands)


def _match_attention(function: Block, result: Value) -> _Match | str | None:
    """Return, for a contraction with a softmax, the attention that it is, or why it is none."""
    if not isinstance(result.op, ops.Dot) or len(result.op.dims) != 1:
        return None
    for weights, value in (result.operands, result.operands[::-1]):
        # The contraction would round the weights anyway.
        casts = [weights] if weights.op == ops.Cast(result.op.operand_type) else []
        softmax = softmax_steps(weights.operands[0] if casts else weights)
        if softmax and softmax[1].op == ops.Reduce("sum", result.op.dims):
            return _match(function, result, [*casts, *softmax], value, result.op.dims[0])
    return None


def _match(function: Block, result: Value, softmax: Sequence[Value], value: Value, keys: DimExpr) -> _Match | str:
    """Match the parts of attention around a softmax, or say why they are no attention."""
    if {result.dtype, softmax[-1].dtype} != {"float32"}:
        return "its sums are not in float32"
    if any(keys in dim.over for dim in result.dims):
        return "which keys count differs along another dim"
    scores = Scores.behind(function, softmax[-1], keys)
    if not scores or not isinstance(scores.product.op, ops.Dot):
        return "its scores are not an elementwise function of a product of queries and keys"
    weights = softmax[0]
    own = value.type.without(weights.dims)
    if len(own) != 1 or not own[0].dimension or any(dim.dimension == 0 for dim in weights.dims):
        return "its values do not have one static dim of their own"
    # If anything else reads the weights, they have to exist in memory after all.
    inside = set(softmax[:-1])
    users = {user for each in inside for user in function.users[each]}
    if value in inside or not users <= {result, *inside} or not inside.isdisjoint(function.returned):
        return "its weights are used elsewhere too"
    if not (operand_type := _operand_type(scores.product, result)):
        return "its two contractions differ in precision"
    query, key = sorted(scores.product.operands, key=lambda each: keys in each.dims)
    scale = scores.scaled()[1]
    if operand_type == "float32":  # Else the factors are rounded after they were scaled.
        query, query_scale = unscaled(query)
        key, key_scale = unscaled(key)
        scale *= query_scale * key_scale
    return _Match(query, key, value, scores, scores.product.op.dims[0], own[0], scale, operand_type)


def _operand_type(product: Value, result: Value) -> str | None:
    """Return an operand type that is right for both contractions, if there is one."""
    assert isinstance(product.op, ops.Dot) and isinstance(result.op, ops.Dot)
    if product.op.arithmetic == result.op.arithmetic and result.op.operand_type in PRECISIONS:
        return result.op.operand_type
    is_exact = all(each.dtype == product.op.operand_type for each in product.operands)
    is_alike = product.dtype == result.op.operand_type == "float32"
    return "float32" if is_exact and is_alike else None


def _queries_and_batch(match: _Match) -> tuple[DimExpr, tuple[DimExpr, ...]] | None:
    found = queries_and_batch(match.query, match.key, match.value, match.scores.keys, match.key_dim)
    if found and (relative := match.scores.relative):
        queries, batch = found
        heads = {*match.query.dims, *match.key.dims} - {queries, match.scores.keys, *batch}
        fits = relative.queries == queries and {*relative.query.dims} == {*match.query.dims}
        if not fits or not {*relative.table.dims} <= {*heads, relative.distances}:
            return None
    return found


def queries_and_batch(
    query: Value, key: Value, value: Value, keys: DimExpr, key_dim: DimExpr
) -> tuple[DimExpr, tuple[DimExpr, ...]] | None:
    """Find the dim of the queries, which is the largest that only the query has, and the batch dim if there is one."""
    own = query.type.without([*key.dims, *value.dims])
    if not own:
        return None
    queries = max(own, key=lambda dim: (len(dim.over), dim.is_dynamic(), dim.dimension or 0))
    others = [dim for dim in unique([*query.dims, *key.dims]) if dim not in (queries, keys, key_dim)]
    batch = unique([*queries.over, *keys.over, *(dim for dim in others if dim.is_dynamic())])
    if len(batch) > 1 or not set(batch) <= set(others) or any(dim.over for dim in batch):
        return None
    return queries, batch
