"""Ops that work element by element."""

from dimc.format.dtypes import FLOATS, INTEGERS
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit import float64
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree import workarounds
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import NAMES, rule


def _in_float64(low: Lowering, kind: str, value: Value) -> SsaTensor:
    return low.code.generate(value.dims, "float64", low.operands(value), lambda _, each: float64.FUNCTIONS[kind](*each))


@rule
def _unary(low: Lowering, op: ops.Unary, value: Value) -> SsaTensor:
    (source,) = low.operands(value)
    if value.dtype == "float64" and op.kind in float64.FUNCTIONS:
        return _in_float64(low, op.kind, value)
    if op.kind == "not":
        return low.code.map("xor", source, 1)
    if op.kind in ("sin", "cos") and source.dtype == "float32":
        return workarounds.bounded_wave(low.code, NAMES[op.kind], source)
    return low.code.map(NAMES.get(op.kind, op.kind), source)


@rule
def _binary(low: Lowering, op: ops.Binary, value: Value) -> SsaTensor:
    if value.dtype == "float64" and op.kind in float64.FUNCTIONS:
        return _in_float64(low, op.kind, value)
    if op.kind == "scale":
        left, right = low.operands(value)
        return low.code.select(low.code.compare("ne", left, 0), low.code.map("multiply", left, right), 0)
    if op.kind == "pow":
        return workarounds.signed_power(low.code, *low.operands(value))
    if op.kind == "sub" and value.dtype in INTEGERS:
        return workarounds.integer_difference(low.code, *low.operands(value))
    return low.code.map(NAMES.get(op.kind, op.kind), *low.operands(value))


@rule
def _compare(low: Lowering, op: ops.Compare, value: Value) -> SsaTensor:
    return low.code.compare(op.kind, *low.operands(value))


@rule
def _select(low: Lowering, op: ops.Select, value: Value) -> SsaTensor:
    return low.code.select(*low.operands(value))


@rule
def _cast(low: Lowering, op: ops.Cast, value: Value) -> SsaTensor:
    (source,) = low.operands(value)
    if op.dtype == "bool":
        return low.code.compare("ne", source, 0)
    if source.dtype in FLOATS and op.dtype in INTEGERS:
        return workarounds.saturating_convert(low.code, source, op.dtype)
    if {source.dtype, op.dtype} == {"float16", "bfloat16"}:
        source = low.code.convert(source, "float32")
    return low.code.convert(source, op.dtype)


@rule
def _threefry(low: Lowering, op: ops.Threefry, value: Value) -> SsaTensor:
    def rotate(word: Ssa, bits: int) -> Ssa:
        return word.call("arith.shli", bits) | word.call("arith.shrui", 32 - bits)

    return low.code.generate(value.dims, "int32", low.operands(value), lambda _, words: op.encrypt(words, rotate))
