"""Writes a fused op's region as a Triton function. A 16-bit float is held as a float32 of the same value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from dimc.format.dtypes import FLOATS, HALVES
from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.targets.common.regions import steps_to
from dimc.targets.common.softmax import LOG2_E

_HELD_AS = {"bool": "tl.int1", "int32": "tl.int32"} | dict.fromkeys(FLOATS, "tl.float32")
# Triton's own exp, division and square root are approximations. Other kinds have their name in libdevice.
_UNARY = {"abs": "tl.abs({})", "not": "~{}", "sqrt": "tl.sqrt_rn({})", "round": "libdevice.rint({})"}
_BINARY = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "scale": "tl.where({0} != 0, {0} * {1}, 0.0)",
    "div": "tl.div_rn({}, {})",
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


@dataclass(frozen=True)
class RegionFunction:
    """Computes `result` from a tuple of the `arguments`, as they were loaded."""

    arguments: Sequence[Value]
    result: Value
    has_coarse_exp: bool = False  # Whether `exp` may be approximate, as it may in a softmax.

    @classmethod
    def of(cls, region: Block) -> "RegionFunction":
        return cls(region.arguments, region.results[0])

    def source(self, name: str) -> str:
        names = {argument: f"a{number}" for number, argument in enumerate(self.arguments)}
        lines = [
            f"{names[each]} = {_converted(f'arguments[{at}]', each.dtype)}" for at, each in enumerate(self.arguments)
        ]
        is_coarse = self.result.dtype in HALVES and isinstance(self.result.op, ops.Cast)
        for number, step in enumerate(steps_to(self.result, names)):
            may_be_coarse = is_coarse or (self.has_coarse_exp and step.op == ops.Unary("exp"))
            coarse = _coarse(step, names, self.result) if may_be_coarse and step.dtype == "float32" else None
            expression = coarse or _expression(step, [names[operand] for operand in step.operands])
            names[step] = f"v{number}"
            rounding = f"({expression}).to(tl.{step.dtype}).to(tl.float32)" if step.dtype in HALVES else expression
            lines.append(f"{names[step]} = {rounding}")
        lines.append(f"return {names[self.result]}")
        return "\n    ".join([f"@triton.jit\ndef {name}(arguments):", *lines]) + "\n"


def _coarse(step: Value, names: Mapping[Value, str], result: Value) -> str | None:
    """A cheaper form of the step, whose error vanishes when the result is rounded to 16 bits."""
    operands = [names[operand] for operand in step.operands]
    match step:
        case Value(ops.Binary("div")):
            return "{} / {}".format(*operands)
        case Value(ops.Unary("exp")):
            return f"coarse_exp2({operands[0]} * {LOG2_E})"
        case Value(ops.Binary("mul"), (half, Value(ops.Binary("add"), terms))) if step in result.operands:
            for one, erf in permutations(terms):  # This matches GELU, as `half * (1 + erf(x * scale))`.
                match one, erf:
                    case Value(ops.Constant(number)), Value(ops.Unary("erf"), (Value(ops.Binary("mul"), factors),)):
                        x, scale = sorted(factors, key=lambda each: isinstance(each.op, ops.Constant))
                        if number.array == 1 and isinstance(scale.op, ops.Constant) and 0.1 < scale.op.value.array < 10:
                            return f"coarse_gelu({names[half]}, {names[x]}, {float(scale.op.value.array)})"
    return None


def _converted(text: str, dtype: str) -> str:
    return f"{text} != 0" if dtype == "bool" else f"{text}.to({_HELD_AS[dtype]})"


def _expression(step: Value, operands: Sequence[str]) -> str:
    """Write one elementwise op as a Triton expression."""
    match step.op:
        case ops.Constant(value):
            number = float(value.array) if value.dtype in FLOATS else int(value.array)
            return f"tl.full((), {literal(number)}, {_HELD_AS[value.dtype]})"
        case ops.Unary("neg"):  # Triton's minus subtracts from 0, which loses the sign of 0.
            return f"{operands[0]} * -1"
        case ops.Unary(kind):
            return _UNARY.get(kind, f"libdevice.{kind}({{}})").format(*operands)
        case ops.Binary("max" | "min" as kind) if step.dtype == "bool":
            return _BINARY["or" if kind == "max" else "and"].format(*operands)
        case ops.Binary(kind):
            return _BINARY[kind].format(*operands)
        case ops.Compare(kind) if step.operands[0].dtype == "bool":
            return f" {_COMPARISONS[kind]} ".join(_converted(each, "int32") for each in operands)
        case ops.Compare(kind):
            return f" {_COMPARISONS[kind]} ".join(operands)
        case ops.Select():
            return "tl.where({}, {}, {})".format(*operands)
        case ops.Cast(dtype):
            return _converted(operands[0], dtype)
    raise NotImplementedError(f"no kernel computes {step}")
