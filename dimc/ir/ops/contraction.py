"""Sums of products, and the types in which they are computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, TypedDict

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import FLOAT8, HALVES, INTEGERS, Array, numpy_dtype
from dimc.ir.dims import DimExpr, show, unique
from dimc.ir.graph import Op, Reduced, Roles
from dimc.ir.ops.reduction import accumulable
from dimc.ir.ops.type_checks import common_dtype, require_static, require_with_lengths
from dimc.ir.traits import Trait
from dimc.ir.types import Named, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator

# The types to which the operands of a float32 sum can be rounded.
PRECISIONS = ("float32", "bfloat16", "float16")
# Integers share a scale in groups of this many features, so an outlier coarsens only its own group.
GROUP_SIZE = 32
# Without VNNI, x86 sums a group's products in two 16-bit lanes, which take its pairs of features in turn.
# - A pair's two products with unsigned bytes must not saturate, so its levels of one sign add up to 128 at most.
# - A lane's sum may wrap around on the way, but must fit in the end. By Cauchy and Schwarz it does, if the Euclidean
#   norms of the lane's inputs and of its weights are both at most 181.
# Rounding adds up to 1 to the first limit, and up to 2 to the second.
LANE_SHAPE = (2, 2)  # The lanes, and the members of a pair.
PAIR_LEVELS = 127
LANE_NORM = 179
LANE_WEIGHT = (PAIR_LEVELS / LANE_NORM) ** 2  # Makes a lane's squared norm comparable to a pair's squared sum.
LEAST_RANGE = 2.0**-100  # It keeps the inverse of a group's scale finite.
LARGEST_FLOAT8 = 448
SCALED_TYPES = ("int8", FLOAT8)  # An input is rounded to multiples of a scale.
_SEGMENT = DimExpr(name="segment")


def group_size(depth: Sequence[DimExpr]) -> int:
    """Return how many features of an input share a scale in int8. Its groups lie along the last contracted dim."""
    return math.gcd(depth[-1].size, GROUP_SIZE)


def require_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise DimcError(f"precision is one of {', '.join(PRECISIONS)}, not {precision!r}")


class Arithmetic(TypedDict):
    operand_type: str
    accumulator_type: str


def arithmetic_in(dtype: str) -> Arithmetic:
    """Return the arithmetic for operands of this type. Sums of 16-bit floats are kept in float32."""
    return {"operand_type": dtype, "accumulator_type": "float32" if dtype in HALVES else dtype}


@dataclass(frozen=True)
class Contraction(Op, abstract=True):
    """The base of ops that sum products.

    The factors are rounded to `operand_type`, and their products are summed in `accumulator_type`.

    A factor of a float32 sum may come in any type up to 32 bits: a weight may be int8, and an input already rounded.

    An `operand_type` of int8 concerns the first factor alone. Each group of its features is rounded to multiples
    of the least scale that keeps them within `PAIR_LEVELS` and `LANE_NORM`. A second factor of 8-bit levels must be
    within `LANE_NORM` too.

    Float8 also concerns the first factor alone. Each row has one scale, which takes its largest magnitude to
    `LARGEST_FLOAT8`. The second factor must hold values of float8 already.

    Int16 lets attention's kernel round each factor to about 12 bits of its token's largest magnitude.
    """

    operand_type: str = field(default="float32", kw_only=True)
    accumulator_type: str = field(default="float32", kw_only=True)

    FACTOR_COUNT: ClassVar[int] = 2  # The factors are the first operands.

    @property
    def arithmetic(self) -> Arithmetic:
        return {"operand_type": self.operand_type, "accumulator_type": self.accumulator_type}

    def sum_dtype(self, factors: Sequence[TensorType], what: str) -> str:
        """Check the factors, and return the accumulator's type."""
        if self.accumulator_type == "float32" and self.operand_type in (*PRECISIONS, *SCALED_TYPES, "int16"):
            for factor in factors:
                common_dtype(what, [factor], ("int8", *PRECISIONS))
            return "float32"
        dtype = common_dtype(what, factors, (*INTEGERS, "float32", "float64"))
        if self.arithmetic != arithmetic_in(dtype):
            raise DimcError(f"{what} cannot round {dtype} to {self.operand_type} and sum it in {self.accumulator_type}")
        return dtype

    def rounded(self, factor: Array) -> Array:
        """A factor as it is multiplied, in a type that loses nothing in the sum."""
        dtype = self.operand_type if self.operand_type in HALVES else self.accumulator_type
        return accumulable(factor.astype(numpy_dtype(dtype), copy=False))

    def quantized(self, first: Named, depth: Sequence[DimExpr]) -> Named:
        """The first factor, after any quantization to int8 or float8."""
        if self.operand_type == FLOAT8:
            return _in_float8(first, depth)
        if self.operand_type != "int8":
            return first
        dims = (*first.type.without(depth[-1:]), depth[-1])
        wide = first.aligned(dims).astype(np.float32)
        groups = wide.reshape(-1, group_size(depth))
        of_pairs = np.square(_in_lanes(groups).sum(-1)).max((1, 2, 3))
        of_lanes = largest_lane_square(groups) * np.float32(LANE_WEIGHT)
        largest = np.sqrt(np.max([np.square(groups).max(1), of_pairs, of_lanes], 0, initial=LEAST_RANGE))[:, None]
        levels = np.rint(groups * (np.float32(PAIR_LEVELS) / largest))
        return Named((levels * (largest * np.float32(1 / PAIR_LEVELS))).reshape(wide.shape), dims)


def _in_lanes(features: Array) -> Array:
    """Split the last axis into [group, line, lane, member of a pair], and pad the last group with zeros."""
    *others, count = features.shape
    if count % GROUP_SIZE:
        features = np.pad(features, [*[(0, 0)] * len(others), (0, -count % GROUP_SIZE)])
    return features.reshape(*others, -(-count // GROUP_SIZE), GROUP_SIZE // math.prod(LANE_SHAPE), *LANE_SHAPE)


def largest_lane_square(features: Array) -> Array:
    """Return the largest squared norm of a 16-bit lane's share of a group, along the last axis."""
    lanes = _in_lanes(features)
    largest: Array = np.einsum("...glkm,...glkm->...gk", lanes, lanes).max((-2, -1))
    return largest


def _in_float8(factor: Named, depth: Sequence[DimExpr]) -> Named:
    wide = factor.array.astype(np.float32)
    largest = np.abs(wide).max(tuple(map(factor.dims.index, depth)), keepdims=True, initial=LEAST_RANGE)
    levels = (wide * (np.float32(LARGEST_FLOAT8) / largest)).astype(numpy_dtype(FLOAT8))
    return Named(levels.astype(np.float32) * (largest * np.float32(1 / LARGEST_FLOAT8)), factor.dims)


@dataclass(frozen=True)
class Dot(Contraction):
    """The product of two tensors, summed along `dims`.

    The result has the shared dims, then the left operand's own, then the right one's.
    """

    dims: tuple[DimExpr, ...]

    traits = Trait.COMPUTE_BOUND | Trait.NEVER_REMATERIALIZED

    def groups(self, left: Sequence[DimExpr], right: Sequence[DimExpr]) -> tuple[tuple[DimExpr, ...], ...]:
        shared = tuple(dim for dim in left if dim in right and dim not in self.dims)
        return shared, tuple(dim for dim in left if dim not in right), tuple(dim for dim in right if dim not in left)

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        left, right = operands
        for operand in operands:
            require_with_lengths(operand, self.dims, "matmul")
        return TensorType(sum(self.groups(left.dims, right.dims), ()), self.sum_dtype(operands, "matmul"))

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        # Both sides are masked, since 0 times NaN is NaN.
        return [dict.fromkeys(self.dims, Reduced(0, "sum"))] * 2

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        return self.contract(*operands).aligned(result.dims)

    def contract(self, left: Named, right: Named) -> Named:
        shared, rows, columns = self.groups(left.dims, right.dims)
        left = self.quantized(left, self.dims)

        def matrices(operand: Named, *groups: Sequence[DimExpr]) -> Array:
            ordered = self.rounded(operand.aligned([dim for group in groups for dim in group]))
            return ordered.reshape([math.prod(map(operand.extent, group)) for group in groups])

        product = matrices(left, shared, rows, self.dims) @ matrices(right, shared, self.dims, columns)
        shape = [*map(left.extent, shared + rows), *map(right.extent, columns)]
        return Named(np.asarray(product.reshape(shape), self.accumulator_type), shared + rows + columns)


@dataclass(frozen=True)
class SegmentedDot(Contraction):
    """Multiplies each row of the source by the matrix of one expert. The rows of an expert are its segment.

    The operands are the source, a static weight that has the dim `experts`, and the index of each row's expert. The
    result has the source's own dims, then the index's, then the weight's.

    An index is clamped. But with `is_partial`, a row whose index is negative is left out, and may hold anything.
    """

    dims: tuple[DimExpr, ...]
    experts: DimExpr
    is_partial: bool = False

    traits = Trait.COMPUTE_BOUND | Trait.NEVER_REMATERIALIZED

    @property
    def dense(self) -> Dot:
        """The product with all experts, or with a single one's matrix."""
        return Dot(self.dims, **self.arithmetic)

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, weight, index = operands
        what = "segmented_matmul"
        source.require(self.dims, what)
        weight.require([*self.dims, self.experts], f"{what}'s weight")
        require_static(weight.dims, f"{what}'s weight")
        common_dtype(f"{what}'s index", [index], ["int32"])
        rows = unique([*source.without(self.dims), *index.dims])
        if self.experts in self.dims or not self.experts.size:
            raise DimcError(f"{what} cannot choose among {self.experts}, which it reduces or which is empty")
        if shared := [dim for dim in weight.dims if dim in rows]:
            raise DimcError(f"{what}'s weight may share only the reduced dims with its rows, and not {show(shared)}")
        columns = weight.without([*self.dims, self.experts])
        return TensorType((*rows, *columns), self.sum_dtype([source, weight], what))

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        summed = Reduced(0, "sum")
        return [dict.fromkeys(self.dims, summed), dict.fromkeys([*self.dims, self.experts], summed), {}]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        source, weight, index = operands
        matrices = weight.aligned([self.experts, *weight.type.without([self.experts])])
        columns = weight.type.without([*self.dims, self.experts])
        out = np.zeros([*map(run.extent, result.dims)], result.dtype)
        rows = result.without(columns)
        shape = out.shape[: len(rows)]
        inputs = np.broadcast_to(source.aligned([*rows, *self.dims]), (*shape, *map(source.extent, self.dims)))
        chosen = np.broadcast_to(index.aligned(rows), shape).clip(0, len(matrices) - 1)
        for expert in np.unique(chosen):
            segment = Named(inputs[chosen == expert], (_SEGMENT, *self.dims))
            matrix = Named(matrices[expert], weight.type.without([self.experts]))
            out[chosen == expert] = self.dense.contract(segment, matrix).aligned([_SEGMENT, *columns])
        return out
