"""Ops that work element by element. Their operands broadcast by dim."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import DTYPES, FLOATS, INTEGERS, IR_DTYPES, Array, numpy_dtype
from dimc.ir.dims import unique
from dimc.ir.graph import Op
from dimc.ir.ops.type_checks import common_dtype
from dimc.ir.traits import Trait
from dimc.ir.types import Named, TensorType, highest, lowest

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


_NUMBERS = (*INTEGERS, *FLOATS)


@dataclass(frozen=True)
class Elementwise(Op, abstract=True):
    traits = Trait.SPECULATABLE

    def result_dtype(self, operands: Sequence[TensorType]) -> str:
        raise NotImplementedError

    def apply(self, arrays: Sequence[Array]) -> Any:
        raise NotImplementedError

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        return TensorType(unique(dim for operand in operands for dim in operand.dims), self.result_dtype(operands))

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return np.asarray(self.apply([operand.aligned(result.dims) for operand in operands]))


@dataclass(frozen=True)
class _OneOfMany(Elementwise, abstract=True):
    """An elementwise op whose `kind` names its function."""

    kind: str

    ARITY: ClassVar[int]
    # For each kind, its NumPy function and the dtypes that it takes.
    KINDS: ClassVar[dict[str, tuple[Callable[..., Any], Sequence[str]]]]

    traits = Elementwise.traits | Trait.FUSIBLE

    def result_dtype(self, operands: Sequence[TensorType]) -> str:
        if self.kind not in self.KINDS or len(operands) != self.ARITY:
            raise DimcError(f"there is no {self.mnemonic} op {self.kind!r} with {len(operands)} operands")
        return common_dtype(self.kind, operands, self.KINDS[self.kind][1])

    def apply(self, arrays: Sequence[Array]) -> Any:
        return self.KINDS[self.kind][0](*arrays)


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.name in FLOATS:
        return a / b
    return np.where(b == 0, -1, (a - np.fmod(a, b)) // b)


def _remainder(a: Array, b: Array) -> Any:
    return np.fmod(a, b) if a.dtype.name in FLOATS else np.where(b == 0, a, np.fmod(a, b))


@dataclass(frozen=True)
class Unary(_OneOfMany):
    ARITY = 1
    KINDS: ClassVar = {
        "neg": (np.negative, _NUMBERS),
        "abs": (np.abs, _NUMBERS),
        "exp": (np.exp, FLOATS),
        "expm1": (np.expm1, FLOATS),
        "log": (np.log, FLOATS),
        "log1p": (np.log1p, FLOATS),
        "sqrt": (np.sqrt, FLOATS),
        "rsqrt": (lambda x: 1 / np.sqrt(x), FLOATS),
        "tanh": (np.tanh, FLOATS),
        "erf": (np.vectorize(math.erf, otypes=[float]), FLOATS),
        "sin": (np.sin, FLOATS),
        "cos": (np.cos, FLOATS),
        "floor": (np.floor, FLOATS),
        "ceil": (np.ceil, FLOATS),
        "round": (np.rint, FLOATS),
        "not": (np.logical_not, ["bool"]),
    }


@dataclass(frozen=True)
class Binary(_OneOfMany):
    """An elementwise op of two operands.

    As in StableHLO, integer `div` truncates and gives -1 for a divisor of 0, and `rem` has the dividend's sign.

    `scale` is a product that is 0 wherever its first factor is, even if the second is not finite.
    """

    ARITY = 2
    KINDS: ClassVar = {
        "add": (np.add, _NUMBERS),
        "sub": (np.subtract, _NUMBERS),
        "mul": (np.multiply, _NUMBERS),
        "scale": (lambda a, b: np.where(a == 0, a, a * b), FLOATS),
        "div": (_divide, _NUMBERS),
        "rem": (_remainder, _NUMBERS),
        "pow": (np.power, FLOATS),
        "max": (np.maximum, DTYPES),
        "min": (np.minimum, DTYPES),
        "and": (np.logical_and, ["bool"]),
        "or": (np.logical_or, ["bool"]),
    }


@dataclass(frozen=True)
class Compare(_OneOfMany):
    ARITY = 2
    KINDS: ClassVar = {
        "eq": (np.equal, DTYPES),
        "ne": (np.not_equal, DTYPES),
        "lt": (np.less, DTYPES),
        "le": (np.less_equal, DTYPES),
        "gt": (np.greater, DTYPES),
        "ge": (np.greater_equal, DTYPES),
    }

    def result_dtype(self, operands: Sequence[TensorType]) -> str:
        super().result_dtype(operands)
        return "bool"


@dataclass(frozen=True)
class Select(Elementwise):
    traits = Elementwise.traits | Trait.FUSIBLE | Trait.DATA_MOVEMENT

    def result_dtype(self, operands: Sequence[TensorType]) -> str:
        condition, if_true, if_false = operands
        common_dtype("a condition", [condition], ["bool"])
        return common_dtype("select", [if_true, if_false], IR_DTYPES)

    def apply(self, arrays: Sequence[Array]) -> Any:
        return np.where(arrays[0], arrays[1], arrays[2])


@dataclass(frozen=True)
class Cast(Elementwise):
    """Converts to another dtype. A float becomes an integer by truncating and saturating, and NaN becomes 0."""

    dtype: str

    traits = Elementwise.traits | Trait.FUSIBLE

    def result_dtype(self, operands: Sequence[TensorType]) -> str:
        (source,) = operands
        return common_dtype("cast", [TensorType(source.dims, self.dtype)], DTYPES)

    def apply(self, arrays: Sequence[Array]) -> Any:
        (x,) = arrays
        if x.dtype.name in FLOATS and self.dtype in INTEGERS:
            x = x.astype(np.float64)
            low = lowest(self.dtype)
            high = highest(self.dtype)
            inside = np.where(np.abs(x) < -float(low), x, 0).astype(self.dtype)
            return np.where(x <= low, low, np.where(x >= -float(low), high, inside))
        return x.astype(numpy_dtype(self.dtype))
