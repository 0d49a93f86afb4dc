"""The table of rules, and what several of them need."""

import typing
from collections.abc import Callable, Mapping, Sequence

from dimc.format.dtypes import FLOAT8
from dimc.format.panels import steps_per_line
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Op, Value
from dimc.ir.types import Scalar
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, element_type
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.common.emit.words import from_field, from_float8
from dimc.targets.common.storage import as_stored
from dimc.targets.iree.lowering.functions import Lowering, LoweringRule

RULES: dict[type[Op], LoweringRule] = {}

# The kinds that StableHLO spells differently.
NAMES = {
    "neg": "negate",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "erf": "chlo.erf",
    "round": "round_nearest_even",
    "sin": "sine",
    "cos": "cosine",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "max": "maximum",
    "min": "minimum",
    "sum": "add",
}


def rule(function: LoweringRule) -> LoweringRule:
    RULES[typing.get_type_hints(function)["op"]] = function
    return function


def unless_empty(code: TensorCode, tensor: SsaTensor, dims: Sequence[DimExpr], instead: Scalar) -> SsaTensor:
    """Replace a tensor by `instead` if one of `dims` is empty.

    What was reduced or read along an empty dim came from its one element of garbage.
    """
    if not (is_empty := code.is_empty(dims)):
        return tensor
    inputs = [code.literal(instead, tensor.dtype), tensor]
    return code.generate(tensor.dims, tensor.dtype, inputs, lambda _, given: is_empty.select(*given))


def reader(low: Lowering, value: Value) -> Callable[[Mapping[DimExpr, Ssa]], Ssa]:
    """Return a function that reads one element of a value.

    A parameter is read where it lies, in whatever layout and dtype.
    """
    code = low.code
    origin = as_stored(value).op
    if isinstance(cut := value.op, ops.Slice) and not cut.start and cut.whole.is_dynamic():
        of_whole = reader(low, value.operands[0])  # Cutting out an argument's longest row would be a copy.
        return lambda at: of_whole({**at, cut.whole: at[cut.part]})
    if not isinstance(origin, ops.ReadParameter):
        return lambda at: code.element(low[value], [at[dim] for dim in low[value].dims])
    buffer, panels = low.module.storage.places[origin.name]
    stored = low.load(buffer)

    def as_value(element: Ssa) -> Ssa:
        if buffer.dtype == FLOAT8:
            return from_float8(element)
        return element if buffer.dtype == value.dtype else element.convert("arith.extf", F32)

    if not panels:
        return lambda at: as_value(code.element(stored, [at[dim] for dim in value.dims]))
    depth_dims = [value.dims[axis] for axis in panels.depth_axes]

    def read(at: Mapping[DimExpr, Ssa]) -> Ssa:
        column = code.flat_position(value.type.without(depth_dims), at.__getitem__) + panels.first_column
        step = code.flat_position(depth_dims, at.__getitem__)
        place = [column // panels.width, step // steps_per_line(panels.bits), column % panels.width]
        if not panels.bits:
            return as_value(code.element(stored, place))
        number = from_field(code.element(stored, place), step, panels.bits)
        narrowing = "arith.fptosi" if value.dtype == "int8" else "arith.truncf"
        return number if value.dtype == "float32" else number.convert(narrowing, element_type(value.dtype))

    return read
