"""Recognises contraction, softmax, contraction as attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from dimc.ir import ops
from dimc.ir.dims import Dim, unique, with_outer_dims
from dimc.ir.graph import Block, Value
from dimc.ir.patterns import softmax_steps
from dimc.ir.rewrite import Rewriter
from dimc.ir.types import Literal

_FEW_QUERIES = 8


class FuseAttention(Rewriter):
    def rewrite(self, value: Value) -> Value | None:
        if not isinstance(match := match_attention(self.old, value), _Match):
            return super().rewrite(value)
        operands = [*map(self.new, match.operands)]
        if op := _many_queries(match):
            operands = [self.broadcast(each, with_outer_dims(each.dims)) for each in operands]
            biases = [
                self.binary("mul", self.new(each), factor) if factor != 1 else self.new(each)
                for each, factor in match.biases
            ]
            operands += [reduce(partial(self.binary, "add"), biases)] if biases else []
            if relative := match.relative:
                # The table is the smaller side to scale.
                table = self.binary("mul", self.new(relative.table), relative.scale)
                offsets = [self.binary("mul", self.new(each), sign) for each, sign in relative.offsets]
                offset = reduce(partial(self.binary, "add"), offsets, self.constant(0, "int32"))
                operands += [self.new(relative.query), table, offset]
            return self.emit(op, *operands)
        counts = self.emit(ops.Length(match.op.keys))
        if match.last_seen:
            counts = self.binary("add", self.binary("min", self.new(match.last_seen), self.binary("sub", counts, 1)), 1)
        return self.emit(match.op, *operands, counts)


@dataclass(frozen=True)
class _Relative:
    """Scores with a table, read at the key's position less the query's, plus some scalars."""

    query: Value
    table: Value
    scale: float
    queries: Dim
    distances: Dim
    offsets: Sequence[tuple[Value, int]]


@dataclass(frozen=True)
class _Match:
    op: ops.PrefixAttention
    operands: tuple[Value, Value, Value]
    last_seen: Value | None  # Under a causal mask, each query's last key.
    biases: Sequence[tuple[Value, float]]
    relative: _Relative | None


def match_attention(function: Block, result: Value) -> _Match | str | None:
    """For a contraction with a softmax, the attention that it is, or why it has no kernel."""
    if not isinstance(result.op, ops.Dot) or len(result.op.dims) != 1:
        return None
    (keys,) = result.op.dims
    for weights, value in (result.operands, result.operands[::-1]):
        if (softmax := softmax_steps(weights)) and softmax[1].op == ops.Reduce("sum", (keys,)):
            return _match(function, result, softmax, value, keys)
    return None


def _match(function: Block, result: Value, softmax: Sequence[Value], value: Value, keys: Dim) -> _Match | str:
    if result.dtype != "float32":
        return "it is not in float32"
    if any(keys in dim.over for dim in result.dims):
        return "which keys count differs along another dim"
    (visible, last_seen), weights, inside = _unhidden(softmax[-1], keys), softmax[0], {*softmax}
    terms = _terms(visible, inside)
    content = next(
        (each for each in terms if _is_plain_product(each[0], keys) and {*each[0].dims} == {*weights.dims}), None
    )
    if not content or not isinstance(content[0].op, ops.Dot):
        return "its scores are not a product of queries and keys, with terms added or under a causal mask"
    terms.remove(content)
    (key_dim,), own = content[0].op.dims, value.type.without(weights.dims)
    if len(own) != 1 or not own[0].dimension or any(dim.dimension == 0 for dim in weights.dims):
        return "its values do not have one static dim of their own"
    (query, query_scale), (key, key_scale) = map(
        _unscaled, sorted(content[0].operands, key=lambda each: keys in each.dims)
    )
    # If anything else reads the scores or the weights, they have to exist in memory after all.
    inside.add(content[0])
    if value in inside or any(
        not {result, *inside}.issuperset(function.users[each]) or each in function.returned for each in inside
    ):
        return "its scores or weights are used elsewhere too"
    op = ops.PrefixAttention(keys, key_dim, own[0], content[1] * query_scale * key_scale)
    match = _Match(op, (query, key, value), last_seen, terms, None)
    for term in terms:
        others = [each for each in terms if each is not term]
        if _many_queries(better := replace(match, biases=others, relative=_relative(*term, op))) and better.relative:
            return better
    return match if not terms or _many_queries(match) else "only the kernel for many queries adds terms to its scores"


def _terms(scores: Value, inside: set[Value]) -> list[tuple[Value, float]]:
    """What the scores are a sum of, each with its factor. The steps between join `inside`."""
    (*steps, term), scale = _scalings(scores)
    if term.op == ops.Binary("add") and any(map(_holds_product, term.operands)):
        inside.update(steps, [term])
        return [(each, scale * factor) for operand in term.operands for each, factor in _terms(operand, inside)]
    if not isinstance(term.op, ops.Dot):
        return [(scores, 1.0)]
    inside.update(steps)
    return [(term, scale)]


def _holds_product(value: Value, depth: int = 4) -> bool:
    term = _unscaled(value)[0]
    is_sum = depth > 0 and term.op == ops.Binary("add")
    return isinstance(term.op, ops.Dot) or (is_sum and any(_holds_product(each, depth - 1) for each in term.operands))


def _is_plain_product(scores: Value, keys: Dim) -> bool:
    """Over one static dim, of one operand that has the keys and one that has not."""
    is_product = isinstance(scores.op, ops.Dot) and [bool(dim.dimension) for dim in scores.op.dims] == [True]
    return is_product and keys in scores.dims and sum(keys in each.dims for each in scores.operands) == 1


def _relative(term: Value, scale: float, op: ops.PrefixAttention) -> _Relative | None:
    if not isinstance(term.op, ops.Gather) or len(term.op.axes) != 1 or term.op.axes[0].over:
        return None
    (product, index), (distances,) = term.operands, term.op.axes
    if product.op != ops.Dot((op.key_dim,)) or not _is_plain_product(product, distances):
        return None
    summands = _summands(index, 1)
    match sorted((sign, number) for number, (each, sign) in enumerate(summands) if each.dims):
        case [(-1, own), (1, other)] if summands[other][0].op == ops.Iota(op.keys):
            if isinstance(queries := summands[own][0].op, ops.Iota):
                query, table = sorted(product.operands, key=lambda each: distances in each.dims)
                return _Relative(
                    query, table, scale, queries.dim, distances, [each for each in summands if not each[0].dims]
                )
    return None


def _summands(index: Value, sign: int) -> list[tuple[Value, int]]:
    if not index.dims or index.op not in (ops.Binary("add"), ops.Binary("sub")):
        return [(index, sign)]
    left, right = index.operands
    return _summands(left, sign) + _summands(right, sign if index.op == ops.Binary("add") else -sign)


def _unscaled(value: Value) -> tuple[Value, float]:
    chain, scale = _scalings(value)
    return chain[-1], scale


def _unhidden(scores: Value, keys: Dim) -> tuple[Value, Value | None]:
    """Of `where(position of the key > last, -inf, x)`, or `where(position <= last, x, -inf)`: `x` and `last`."""
    if isinstance(scores.op, ops.Select) and isinstance(scores.operands[0].op, ops.Compare):
        condition, if_true, if_false = scores.operands
        kind, (left, right) = scores.operands[0].op.kind, condition.operands
        key, last = (left, right) if kind in ("gt", "le") else (right, left)
        hidden, visible = (if_true, if_false) if kind in ("gt", "lt") else (if_false, if_true)
        is_hidden = hidden.op == ops.Constant(Literal.of(-math.inf, "float32"))
        if is_hidden and kind not in ("eq", "ne") and key.op == ops.Iota(keys) and keys not in last.dims:
            return visible, last
    return scores, None


def _scalings(value: Value) -> tuple[list[Value], float]:
    """`value`, then whatever it is a constant multiple of, in turn; and the product of those constants."""
    chain, scale = [value], 1.0
    while value.op in (ops.Binary("mul"), ops.Binary("div")):
        source, factor = value.operands
        if value.op == ops.Binary("mul") and not _number(factor):
            source, factor = factor, source
        if not (number := _number(factor)):
            break
        scale *= number if value.op == ops.Binary("mul") else 1 / number
        chain.append(value := source)
    return chain, scale


def _number(value: Value) -> float | None:
    if isinstance(value.op, ops.Constant) and not value.dims and math.isfinite(value.op.value.array):
        return float(value.op.value.array)
    return None


def _many_queries(match: _Match) -> ops.Attention | None:
    """Sort the dims into their parts, if there are queries enough to lie across a vector's lanes."""
    (query, key, value), op = match.operands, match.op
    own = [dim for dim in query.type.without([op.key_dim]) if dim not in key.dims and dim not in value.dims]
    if not (own := [dim for dim in own if dim.is_dynamic() or dim.size > _FEW_QUERIES]):
        return None
    queries = max(own, key=lambda dim: (len(dim.over), dim.is_dynamic(), dim.dimension or 0))
    others = [dim for dim in unique([*query.dims, *key.dims]) if dim not in (queries, op.keys, op.key_dim)]
    batch = unique([*queries.over, *op.keys.over, *(dim for dim in others if dim.is_dynamic())])
    if len(batch) > 1 or not set(batch) <= set(others) or any(dim.over for dim in batch):
        return None
    if match.last_seen and match.last_seen.op != ops.Iota(queries):
        return None
    if relative := match.relative:
        fits = relative.queries == queries and {*relative.query.dims} == {*query.dims}
        if not fits or not {*relative.table.dims} <= {*others, relative.distances, op.key_dim} - {*batch}:
            return None
    distances = (relative.distances,) if relative else ()
    terms = bool(match.last_seen), bool(match.biases), distances
    return ops.Attention(queries, op.keys, op.key_dim, op.value_dim, op.scale, *terms, batch)
