"""The ops that the fuse pass makes, attention aside. Each becomes one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.ir.dims import DimExpr, show, unique
from dimc.ir.graph import Block, Op, Reduced, Roles, Whole
from dimc.ir.ops.contraction import GROUP_SIZE, PRECISIONS, Contraction, Dot, SegmentedDot
from dimc.ir.ops.indexing import Gather
from dimc.ir.ops.reduction import Reduce
from dimc.ir.ops.type_checks import common_dtype, require_region, require_static
from dimc.ir.traits import Trait
from dimc.ir.types import Named, Scalar, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator

T = TypeVar("T")


@dataclass(frozen=True)
class FusedLinear(Contraction):
    """A contraction with a static weight, and an elementwise epilogue.

    The operands are the input, the weight and whatever else the epilogue reads. `dims` of the input meet `weight_dims`
    of the weight one by one. The epilogue's arguments are the product and the further operands, all as scalars.

    With `argmax`, the weight has one further dim, and the result is the position of the largest along it, as a float.

    With several `groups`, the matrix is block diagonal. The input's last contracted dim is that many times as large as
    the weight's, and each group of the columns meets only its own part of it.

    With `has_group_scales`, scales and zero points follow the weight, which stands for `(weight - zero) * scale`. They
    are shaped like it, but have one element for each group of the last contracted dim.

    With `has_open_rows`, a last operand of truth values says which rows are needed. The others may hold anything.

    With a dim of `experts`, the product is a `SegmentedDot`, whose index is the last operand. Of an operand that has
    this dim, the epilogue reads the part of each row's expert.
    """

    dims: tuple[DimExpr, ...]
    weight_dims: tuple[DimExpr, ...]
    epilogue: Block
    argmax: bool = False
    groups: int = 1
    has_open_rows: bool = False
    has_group_scales: bool = False
    experts: tuple[DimExpr, ...] = ()
    is_partial: bool = False

    traits = Trait.COMPUTE_BOUND | Trait.FRESH_BUFFER

    @property
    def blocks(self) -> int:
        """How many matrices lie side by side in the weight: one for each group or expert."""
        return self.experts[0].size if self.experts else self.groups

    def columns(self, weight: TensorType) -> tuple[DimExpr, ...]:
        """The dims that the weight gives to the product."""
        return weight.without([*self.weight_dims, *self.experts])

    def matrices(self, operands: Sequence[T]) -> Sequence[T]:
        """The weight, and any scales and zero points."""
        return operands[1 : 4 if self.has_group_scales else 2]

    def captured(self, operands: Sequence[T]) -> Sequence[T]:
        """What the epilogue reads beside the product."""
        return operands[1 + len(self.matrices(operands)) : -1 if self.has_open_rows or self.experts else None]

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, weight, *_ = operands
        others = self.captured(operands)
        source.require(self.dims, "linear")
        weight.require(self.weight_dims, "linear")
        require_static(weight.dims, "linear's weight")
        sizes = [dim.size for dim in self.weight_dims]
        if [dim.dimension for dim in self.dims] != [*sizes[:-1], *(size * self.groups for size in sizes[-1:])]:
            raise DimcError(f"linear cannot contract {show(self.dims)} with {show(self.weight_dims)}")
        for each in self.matrices(operands)[1:]:
            by_group = [dim.size // GROUP_SIZE if dim == self.weight_dims[-1] else dim.size for dim in weight.dims]
            if [dim.dimension for dim in each.dims] != by_group or sizes[-1] % GROUP_SIZE:
                raise DimcError(f"{each} does not have an element for each group of {weight}")
        if self.has_open_rows:
            common_dtype("linear's open rows", operands[-1:], ["bool"])
            TensorType(source.without(self.dims), "bool").require(operands[-1].dims, "linear's open rows")
        rows = source.without(self.dims)
        if self.experts:
            weight.require(self.experts, "linear")
            common_dtype("linear's index", operands[-1:], ["int32"])
            if self.argmax or self.groups > 1 or self.has_open_rows:
                raise DimcError("a linear layer with experts has no argmax, groups or open rows")
            rows = unique([*rows, *operands[-1].dims])
        columns = self.columns(weight)
        dims = rows + columns
        result = TensorType(dims, self.sum_dtype([source, weight], "linear"))
        result.require([dim for other in others for dim in other.without(self.experts)], "linear's epilogue")
        dtype = require_region(self.epilogue, [result, *others], [], PRECISIONS)
        if (self.argmax or self.groups > 1) and (len(columns) != 1 or columns[0].size % self.groups):
            raise DimcError(f"linear's argmax and its {self.groups} groups lie along one dim, not {show(columns)}")
        return TensorType(dims[:-1], "float32") if self.argmax else TensorType(dims, dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        contracted = [dict.fromkeys(dims, Reduced(0)) for dims in (self.dims, self.weight_dims)]
        return [*contracted, *({} for _ in operands[2:])]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        source = self.quantized(operands[0], self.dims)
        weight, *by_group = self.matrices(operands)
        if by_group:
            axis = weight.dims.index(self.weight_dims[-1])
            scales, zero_points = (each.array.astype(np.float32).repeat(GROUP_SIZE, axis) for each in by_group)
            weight = Named((weight.array - zero_points) * scales, weight.dims)
        if self.experts:
            return self._by_expert(source, weight, operands, run).aligned(result.dims)
        rows = source.type.without(self.dims)
        columns = self.columns(weight.type)
        inputs = np.split(self.rounded(source.aligned([*rows, *self.dims])), self.groups, -1)
        blocks = np.split(self.rounded(weight.aligned([*self.weight_dims, *columns])), self.groups, -1)
        products = [np.tensordot(*factors, len(self.dims)) for factors in zip(inputs, blocks, strict=True)]
        product = Named((np.concatenate(products, -1) if columns else products[0]).astype(np.float32), rows + columns)
        (finished,) = run.block(self.epilogue, [product, *self.captured(operands)])
        array = np.broadcast_to(finished.aligned(product.dims), product.array.shape)
        return np.asarray(array.argmax(-1), np.float32) if self.argmax else array

    def _by_expert(self, source: Named, weight: Named, operands: Sequence[Named], run: Evaluator) -> Named:
        """Compute the result, from a source that has had any quantization to int8 or float8."""
        index = operands[-1]
        names = dict(zip(self.dims, self.weight_dims, strict=True))
        source = Named(self.rounded(source.array).astype(np.float32), tuple(names.get(dim, dim) for dim in source.dims))
        weight = Named(self.rounded(weight.array).astype(np.float32), weight.dims)
        product = run.apply(SegmentedDot(self.weight_dims, self.experts[0]), [source, weight, index])
        captured = [
            run.apply(Gather(self.experts), [each, index]) if self.experts[0] in each.dims else each
            for each in self.captured(operands)
        ]
        return run.block(self.epilogue, [product, *captured])[0]


@dataclass(frozen=True)
class Depthwise(Contraction):
    """A `FusedLinear` in which each of the `channels` has weights of its own along `dims`, and meets no other."""

    dims: tuple[DimExpr, ...]
    channels: DimExpr
    epilogue: Block

    traits = Trait.COMPUTE_BOUND | Trait.FRESH_BUFFER

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        source, weight, *others = operands
        require_static(weight.dims, "a depthwise weight")
        if set(weight.dims) != {*self.dims, self.channels}:
            raise DimcError(f"a depthwise weight has {show([*self.dims, self.channels])}, unlike {weight}")
        result = Dot(self.dims, **self.arithmetic).infer([source, weight])
        result.require([dim for other in others for dim in other.dims], "a depthwise epilogue")
        return TensorType(source.without(self.dims), require_region(self.epilogue, [result, *others], [], PRECISIONS))

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        contracted = dict.fromkeys(self.dims, Reduced(0))  # Partial sums would not survive the epilogue.
        return [contracted, contracted, *({} for _ in operands[2:])]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        product = Dot(self.dims, **self.arithmetic).contract(*operands[:2])
        return run.block(self.epilogue, [product, *operands[2:]])[0].aligned(result.dims)


@dataclass(frozen=True)
class RaggedMatmul(Contraction):
    """A `Dot` that takes the lengths of its `ragged` dims as further operands, and reads no padding."""

    dims: tuple[DimExpr, ...]
    ragged: tuple[DimExpr, ...]

    traits = Trait.FRESH_BUFFER

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        common_dtype("a product's lengths", operands[2:], ["int32"])
        return Dot(self.dims, **self.arithmetic).infer(operands[:2])

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [dict.fromkeys(self.dims, Whole(None)) for _ in operands]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        left, right, *lengths = operands
        for dim, counts in zip(self.ragged, lengths, strict=True):
            left = _filled(left, dim, counts, 0) if dim in left.dims else left
            right = _filled(right, dim, counts, 0) if dim in right.dims else right
        return Dot(self.dims, **self.arithmetic).evaluate([left, right], result, run)


def _filled(source: Named, dim: DimExpr, counts: Named, fill: Scalar) -> Named:
    dims = unique([*source.dims, *counts.dims])
    is_seen = Named(np.arange(source.extent(dim)), (dim,)).aligned(dims) < counts.aligned(dims)
    return Named(np.where(is_seen, source.aligned(dims), np.asarray(fill, source.array.dtype)), dims)


@dataclass(frozen=True)
class RowReduction(Op):
    """Elementwise ops and reductions over one dim, row by row: layer norm, RMS norm, softmax and their kin.

    The body gives a row, or one number for it. The last operand is not the body's: it holds the rows' lengths.
    """

    dim: DimExpr
    body: Block

    traits = Trait.COMPUTE_BOUND | Trait.FRESH_BUFFER

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        dtype = require_region(self.body, operands[:-1], [self.dim], PRECISIONS)
        common_dtype("a row reduction's lengths", operands[-1:], ["int32"])
        rows = unique(dim for operand in operands for dim in operand.without([self.dim]))
        row = [self.dim] if self.body.results[0].dims else []
        return TensorType((*rows, *row), dtype)

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        return [{self.dim: Whole(None)} for _ in operands]

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array:
        known = dict(zip(self.body.arguments, operands, strict=False))
        for value in self.body.values:
            op = value.op
            sources = [known[operand] for operand in value.operands]
            if isinstance(op, Reduce):
                source = _filled(sources[0], self.dim, operands[-1], op.identity("float32"))
                op = Reduce(op.kind, (self.dim,))
                sources = [source]
            known[value] = run.apply(op, sources)
        return known[self.body.results[0]].aligned(result.dims)
