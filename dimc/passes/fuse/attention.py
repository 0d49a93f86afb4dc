"""Recognises contraction, softmax, contraction as attention."""

import math
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import Dim, unique, with_outer_dims
from dimc.ir.graph import Block, Value
from dimc.ir.patterns import softmax_steps
from dimc.ir.rewrite import Rewriter
from dimc.ir.types import Literal

_FEW_QUERIES = 8


class FuseAttention(Rewriter):
    def rewrite(self, value: Value) -> Value | None:
        if not (match := _match(self.old, value)):
            return super().rewrite(value)
        if match.last_seen is None and (op := _many_queries(match)):
            return self.emit(
                op, *(self.broadcast(new, with_outer_dims(new.dims)) for new in map(self.new, match.operands))
            )
        counts = self.emit(ops.Length(match.op.keys))
        if match.last_seen:
            counts = self.binary("add", self.binary("min", self.new(match.last_seen), self.binary("sub", counts, 1)), 1)
        return self.emit(match.op, *map(self.new, match.operands), counts)


@dataclass(frozen=True)
class _Match:
    op: ops.PrefixAttention
    operands: tuple[Value, Value, Value]
    last_seen: Value | None  # Under a causal mask, each query's last key.


def _match(function: Block, result: Value) -> _Match | None:
    if not isinstance(result.op, ops.Dot) or len(result.op.dims) != 1 or result.dtype != "float32":
        return None
    (keys,) = result.op.dims
    if any(keys in dim.over for dim in result.dims):  # Then which keys count would differ along that dim.
        return None
    for weights, value in (result.operands, result.operands[::-1]):
        if not (softmax := softmax_steps(weights)) or softmax[1].op != ops.Reduce("sum", (keys,)):
            continue
        visible, last_seen = _unhidden(softmax[-1], keys)
        scalings, scale = _scalings(visible)
        scores = scalings[-1]
        # If anything else reads the scores or the weights, they have to exist in memory after all.
        inside = {result, *softmax, *scalings}
        if any(not inside.issuperset(function.users[each]) or each in function.returned for each in inside - {result}):
            continue
        if isinstance(scores.op, ops.Dot) and len(scores.op.dims) == 1 and value not in inside:
            query, key = sorted(scores.operands, key=lambda operand: keys in operand.dims)
            (*_, query), query_scale = _scalings(query)
            (*_, key), key_scale = _scalings(key)
            (key_dim,), own = scores.op.dims, value.type.without(weights.dims)
            is_plain = keys in key.dims and keys not in query.dims and len(own) == 1 and key_dim not in weights.dims
            if is_plain and key_dim.dimension and own[0].dimension and all(dim.dimension != 0 for dim in weights.dims):
                op = ops.PrefixAttention(keys, key_dim, own[0], scale * query_scale * key_scale)
                return _Match(op, (query, key, value), last_seen)
    return None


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
    return ops.Attention(queries, op.keys, op.key_dim, op.value_dim, op.scale, batch)
