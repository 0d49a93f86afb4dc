"""Composites that both differentiation and the passes recognise."""

from dimc.ir import ops
from dimc.ir.graph import Op, Value


def softmax_steps(weights: Value) -> list[Value] | None:
    """The values of `exp(x - max(x)) / sum(exp(x - max(x)))` along one dim: the result, the sum, and so on to `x`."""

    def operands(value: Value, op: Op) -> tuple[Value, ...]:
        return value.operands if value.op == op else ()

    match operands(weights, ops.Binary("div")):
        case (powers, Value(op=ops.Reduce("sum", (dim,))) as total) if total.operands == (powers,):
            for shifted in operands(powers, ops.Unary("exp")):
                match operands(shifted, ops.Binary("sub")):
                    case (scores, largest) if operands(largest, ops.Reduce("max", (dim,))) == (scores,):
                        return [weights, total, powers, shifted, largest, scores]
    return None
