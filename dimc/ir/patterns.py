"""Composites that differentiation or the passes recognise."""

from math import inf
from typing import NamedTuple

from dimc.format.caches import PAGE_SIZE
from dimc.ir import ops
from dimc.ir.graph import Op, Value


def softmax_steps(weights: Value) -> list[Value] | None:
    """Match `exp(x - max(x)) / sum(exp(x - max(x)))` along one dim. Return its values, from the result back to `x`."""

    def operands(value: Value, op: Op) -> tuple[Value, ...]:
        return value.operands if value.op == op else ()

    match operands(weights, ops.Binary("div")):
        case (powers, Value(op=ops.Reduce("sum", (dim,))) as total) if total.operands == (powers,):
            for shifted in operands(powers, ops.Unary("exp")):
                match operands(shifted, ops.Binary("sub")):
                    case (scores, largest) if operands(largest, ops.Reduce("max", (dim,))) == (scores,):
                        return [weights, total, powers, shifted, largest, scores]
    return None


def argmax_steps(first: Value) -> list[Value] | None:
    """Match `min(where((x == max(x)) | (x != x), position, nowhere))` along one dim.

    Return its values, from the result back to `x`.
    """
    match first:
        case Value(ops.Reduce("min", (dim,)), (Value(ops.Select(), (either, position, nowhere)) as chosen,)):
            is_position = position.op == ops.Cast("float32") and position.operands[0].op == ops.Iota(dim)
            is_beyond = (
                isinstance(nowhere.op, ops.Constant) and (nowhere.op.value.array >= (dim.dimension or inf)).all()
            )
            match either:
                case Value(ops.Binary("or"), (Value(ops.Compare("eq"), (x, largest)) as equal, unequal)):
                    steps = [(each.op, each.operands) for each in (largest, unequal)]
                    is_extreme = steps == [(ops.Reduce("max", (dim,)), (x,)), (ops.Compare("ne"), (x, x))]
                    if is_position and is_beyond and is_extreme:
                        return [first, chosen, either, unequal, equal, largest, x]
    return None


def is_cached(value: Value) -> bool:
    """Whether the value is timesteps that are read from a cache's pool."""
    match value:
        case Value(ops.Gather(), (Value(ops.Overwrite()), _)):
            return True
    return False


class PagedTimesteps(NamedTuple):
    """A stream's timesteps from the position `start` on, or from 0. `pages` is a ring of `columns` entries."""

    pool: Value
    pages: Value
    columns: Value
    start: Value | None


def paged_timesteps(value: Value) -> PagedTimesteps | None:
    """The parts of `pool[pages[position // 16 % columns] * 16 + position % 16]`, for consecutive positions."""

    def by_page(each: Value, kind: str) -> Value | None:
        match each:
            case Value(ops.Binary(found), (source, Value(ops.Constant(size, ())))) if found == kind:
                return source if size.array == PAGE_SIZE else None
        return None

    match value:
        case Value(ops.Gather(), (pool, Value(ops.Binary("add"), (first, offset)))) if is_cached(value):
            position = by_page(offset, "rem")
        case _:
            return None
    match by_page(first, "mul"), position:
        case Value(ops.Gather(), (pages, Value(ops.Binary("rem"), (page, columns)))), Value(ops.Iota()):
            start = None
        case (
            Value(ops.Gather(), (pages, Value(ops.Binary("rem"), (page, columns)))),
            Value(ops.Binary("add"), (start, Value(ops.Iota(keys)))),
        ) if keys not in start.dims:
            pass
        case _:
            return None
    return PagedTimesteps(pool, pages, columns, start) if by_page(page, "div") is position else None


def is_lookup(value: Value) -> bool:
    """Whether the value is rows of a parameter, as an embedding takes them."""
    match value:
        case Value(ops.Gather((_,)), (Value(ops.ReadParameter()), _)):
            return True
    return False
