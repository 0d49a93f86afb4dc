"""Computes a fused op's region inside an MLIR kernel. A 16-bit float is held as a float32 of the same value."""

from collections.abc import Callable, Container, Mapping, Sequence

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.ir.traits import Trait
from dimc.targets.common.emit.code import Code, Ssa
from dimc.targets.common.emit.mlir_types import F32, I1, I32
from dimc.targets.common.emit.rounding import rounded

Functions = Mapping[str, Callable[[Ssa], Ssa]]

_HELD_AS = {"bool": I1, "int32": I32, "float32": F32, "float16": F32, "bfloat16": F32}
# These need guards that only the StableHLO lowering has.
_GUARDED = (ops.Binary("pow"), ops.Binary("rem"), ops.Unary("sin"), ops.Unary("cos"), ops.Cast("int32"))
_ON_FLOATS = {"neg": "arith.negf", "abs": "math.absf", "round": "math.roundeven"}
_BINARY: dict[str, Callable[[Ssa, Ssa], Ssa]] = {
    "add": Ssa.__add__,
    "sub": Ssa.__sub__,
    "mul": Ssa.__mul__,
    "scale": lambda a, b: a.compare("ne", 0).select(a * b, 0),
    "div": Ssa.__truediv__,
    "max": lambda a, b: a | b if a.element == I1 else a.max(b),
    "min": lambda a, b: a & b if a.element == I1 else a.min(b),
    "and": Ssa.__and__,
    "or": Ssa.__or__,
}


def is_held(dtype: str) -> bool:
    """Whether a kernel can compute in the dtype."""
    return dtype in _HELD_AS


def is_computable(step: Value) -> bool:
    """Whether a kernel can compute the op in a region."""
    if not step.op.has(Trait.FUSIBLE):
        return False
    if any(each.dtype not in _HELD_AS for each in (step, *step.operands)):
        return False
    if step.op == ops.Cast("int32"):
        return step.operands[0].dtype == "bool"
    return step.op not in _GUARDED and (step.op, step.dtype) != (ops.Binary("div"), "int32")


def steps_to(result: Value, known: Container[Value]) -> list[Value]:
    """What it takes to compute a value from those that are known, each after its operands."""
    steps: dict[Value, None] = {}
    pending = [result]
    while pending:
        value = pending[-1]
        missing = [] if value in known else [each for each in value.operands if each not in known and each not in steps]
        if missing:
            pending.append(missing[0])
        elif pending.pop() not in known:
            steps[value] = None
    return [*steps]


def compute(code: Code, result: Value, known: dict[Value, Ssa], functions: Functions) -> Ssa:
    """A value of a region, from those that are `known`. Scalars and vectors mix freely.

    `functions` are the kernel's own forms of unary ops.
    """
    for step in steps_to(result, known):
        exact = _step(code, step, [known[operand] for operand in step.operands], functions)
        known[step] = exact if isinstance(step.op, ops.Constant | ops.Select) else rounded(exact, step.dtype)
    return known[result]


def apply_region(code: Code, region: Block, arguments: Sequence[Ssa], functions: Functions) -> Ssa:
    return compute(code, region.results[0], dict(zip(region.arguments, arguments, strict=True)), functions)


def _step(code: Code, step: Value, operands: Sequence[Ssa], functions: Functions) -> Ssa:
    match step.op:
        case ops.Constant(literal):
            return code.constant(float(literal.array), _HELD_AS[literal.dtype])
        case ops.Unary(kind):
            return functions[kind](operands[0]) if kind in functions else _unary(kind, operands[0])
        case ops.Binary(kind):
            return _BINARY[kind](*operands)
        case ops.Compare(kind):
            return operands[0].compare(kind, operands[1])
        case ops.Select():
            return operands[0].select(*operands[1:])
        case ops.Cast(dtype):
            return _cast(operands[0], dtype)
    raise NotImplementedError(f"no kernel computes {step}")


def _unary(kind: str, x: Ssa) -> Ssa:
    if kind == "not":
        return ~x
    if x.is_float:
        return x.call(_ON_FLOATS.get(kind, f"math.{kind}"))
    negated = x.like(0) - x
    return negated if kind == "neg" else x.max(negated)


def _cast(x: Ssa, dtype: str) -> Ssa:
    if dtype == "bool":
        return x.compare("ne", 0)
    if x.element == I1:
        return x.select(x.code.constant(1, _HELD_AS[dtype]), 0)
    is_widened = not x.is_float and dtype in ("float32", *HALVES)
    return x.convert("arith.sitofp", F32) if is_widened else x
