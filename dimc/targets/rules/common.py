"""The table of rules, and what several of them need."""

import typing
from collections.abc import Callable, Mapping, Sequence

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Op, Value
from dimc.ir.types import Scalar
from dimc.targets.code import Ssa
from dimc.targets.lowering import Lowering, Rule
from dimc.targets.storage import without_renames
from dimc.targets.tensors import Tensor, TensorCode

RULES: dict[type[Op], Rule] = {}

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


def rule(function: Rule) -> Rule:
    RULES[typing.get_type_hints(function)["op"]] = function
    return function


def unless_empty(code: TensorCode, tensor: Tensor, dims: Sequence[Dim], instead: Scalar) -> Tensor:
    """What was folded or read along an empty dim came from its one slot of garbage."""
    is_empty = code.is_empty(dims)
    return code.select(code.from_host(is_empty, "bool"), instead, tensor) if is_empty else tensor


def reader(low: Lowering, value: Value) -> Callable[[Mapping[Dim, Ssa]], Ssa]:
    """Reads one element of a value. A parameter that is stored in panels is read where it lies."""
    code, origin = low.code, without_renames(value).op
    buffer, panels = low.module.storage.places[origin.name] if isinstance(origin, ops.Parameter) else (None, None)
    if not buffer or not panels:
        return lambda at: code.element(low[value], [at[dim] for dim in low[value].dims])
    stored, depth_dims = low.load(buffer), [value.dims[axis] for axis in panels.depth_axes]

    def read(at: Mapping[Dim, Ssa]) -> Ssa:
        column = code.flat_position(value.type.without(depth_dims), at.__getitem__) + panels.first_column
        depth = code.flat_position(depth_dims, at.__getitem__)
        return code.element(stored, [column // panels.width, depth, column % panels.width])

    return read
