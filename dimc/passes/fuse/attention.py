"""Recognises contraction, softmax, contraction as attention."""

import math
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import Dim, unique, with_outer_dims
from dimc.ir.graph import Block, Op, Value
from dimc.ir.rewrite import Rewriter


class FuseAttention(Rewriter):
    def rewrite(self, value: Value) -> Value | None:
        if not (match := _match(self.old, value)):
            return super().rewrite(value)
        operands = [self.broadcast(new, with_outer_dims(new.dims)) for new in map(self.new, match.operands)]
        return self.emit(match.op, *operands)


@dataclass(frozen=True)
class _Match:
    op: ops.Attention
    operands: tuple[Value, Value, Value]


def _match(function: Block, result: Value) -> _Match | None:
    if not isinstance(result.op, ops.Dot) or len(result.op.dims) != 1 or result.dtype != "float32":
        return None
    (keys,) = result.op.dims
    for weights, value in (result.operands, result.operands[::-1]):
        if not (softmax := _softmax(weights, keys)):
            continue
        scalings, scale = _scalings(softmax[-1])
        scores = scalings[-1]
        # If anything else reads the scores or the weights, they have to exist in memory after all.
        inside = {result, *softmax, *scalings}
        if any(not inside.issuperset(function.users[each]) or each in function.results for each in inside - {result}):
            continue
        if isinstance(scores.op, ops.Dot) and len(scores.op.dims) == 1 and value not in inside:
            query, key = sorted(scores.operands, key=lambda operand: keys in operand.dims)
            (*_, query), query_scale = _scalings(query)
            (*_, key), key_scale = _scalings(key)
            if op := _attention(query, key, value, keys, scores.op.dims[0], scale * query_scale * key_scale):
                return _Match(op, (query, key, value))
    return None


def _softmax(weights: Value, dim: Dim) -> list[Value] | None:
    """The values of `exp(x - max(x)) / sum(exp(x - max(x)))`, with `x` last."""

    def operands(value: Value, op: Op) -> tuple[Value, ...]:
        return value.operands if value.op == op else ()

    match operands(weights, ops.Binary("div")):
        case (powers, total) if operands(total, ops.Reduce("sum", (dim,))) == (powers,):
            for shifted in operands(powers, ops.Unary("exp")):
                match operands(shifted, ops.Binary("sub")):
                    case (scores, largest) if operands(largest, ops.Reduce("max", (dim,))) == (scores,):
                        return [weights, total, powers, shifted, largest, scores]
    return None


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


def _attention(query: Value, key: Value, value: Value, keys: Dim, key_dim: Dim, scale: float) -> ops.Attention | None:
    """Sort the dims into their parts, if the kernel can take them."""
    scored = [dim for dim in unique([*query.dims, *key.dims]) if dim != key_dim]
    value_dims = value.type.without(scored)
    own = [dim for dim in query.type.without([key_dim]) if dim not in key.dims and dim not in value.dims]
    if keys in query.dims or len(value_dims) != 1 or not own:
        return None
    queries = max(own, key=lambda dim: (len(dim.over), dim.is_dynamic(), dim.dimension or 0))
    others = [dim for dim in scored if dim not in (queries, keys)]
    batch = unique([*queries.over, *keys.over, *(dim for dim in others if dim.is_dynamic())])
    if len(batch) > 1 or not set(batch) <= set(others) or any(dim.over for dim in batch):
        return None
    if not key_dim.dimension or not value_dims[0].dimension or any(dim.dimension == 0 for dim in scored):
        return None
    return ops.Attention(queries, keys, key_dim, value_dims[0], scale, batch)
