"""Values with operators, so that a derivative reads like its formula."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Op, Value
from dimc.ir.ops.contraction import Arithmetic
from dimc.ir.types import Scalar, TensorType


@dataclass(frozen=True, eq=False)
class Term:
    """A value together with its builder, so that operators on it emit ops."""

    builder: Builder
    value: Value

    @classmethod
    def zeros(cls, builder: Builder, type: TensorType) -> Term:
        return cls(builder, builder.constant(0, type.dtype)).spread(type.dims)

    @property
    def dims(self) -> tuple[DimExpr, ...]:
        return self.value.dims

    def new(self, op: Op, *operands: Term) -> Term:
        return Term(self.builder, self.builder.emit(op, *(operand.value for operand in operands)))

    def apply(self, op: Op, *others: Term | Scalar) -> Term:
        return self.new(op, self, *map(self.like, others))

    def like(self, other: Term | Scalar) -> Term:
        return other if isinstance(other, Term) else Term(self.builder, self.builder.constant(other, self.value.dtype))

    def __add__(self, other: Term | Scalar) -> Term:
        return self.binary("add", other)

    def __sub__(self, other: Term | Scalar) -> Term:
        return self.binary("sub", other)

    def __mul__(self, other: Term | Scalar) -> Term:
        return self.binary("mul", other)

    def __truediv__(self, other: Term | Scalar) -> Term:
        return self.binary("div", other)

    def __rsub__(self, other: Scalar) -> Term:
        return self.like(other) - self

    def __rtruediv__(self, other: Scalar) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.unary("neg")

    def unary(self, kind: str) -> Term:
        return self.apply(ops.Unary(kind))

    def binary(self, kind: str, other: Term | Scalar) -> Term:
        return self.apply(ops.Binary(kind), other)

    def compare(self, kind: str, other: Term | Scalar) -> Term:
        return self.apply(ops.Compare(kind), other)

    def where(self, condition: Term, otherwise: Term | Scalar = 0) -> Term:
        return self.new(ops.Select(), condition, self, self.like(otherwise))

    def cast(self, dtype: str) -> Term:
        return self if dtype == self.value.dtype else self.apply(ops.Cast(dtype))

    def chain(self, derivative: Term) -> Term:
        """Multiply this cotangent by a derivative. Where the result was not used, the derivative may be anything."""
        return self * derivative if is_number(derivative.value) else self.binary("scale", derivative)

    def spread(self, dims: Iterable[DimExpr]) -> Term:
        return self.apply(ops.Broadcast(tuple(dims)))

    def renamed(self, names: Mapping[DimExpr, DimExpr]) -> Term:
        for old, new in names.items():
            self = self.apply(ops.Rename(old, new)) if old != new and old in self.dims else self
        return self

    def masked(self, dims: Iterable[DimExpr]) -> Term:
        """Return this term with zeros in whatever padding it has along `dims`."""
        for dim in dims:
            self = self.apply(ops.Mask(dim), 0) if dim.over and set(dim.over) <= set(self.dims) else self
        return self

    def positions(self, dim: DimExpr) -> Term:
        return self.new(ops.Iota(dim))

    def lengths(self, dim: DimExpr) -> Term:
        """How far this tensor reaches along a dim."""
        return self.new(ops.Length(self.extent(dim)))

    def extent(self, dim: DimExpr) -> DimExpr:
        """Return the dim whose lengths say how far this term reaches along `dim`.

        Without some of the dims that a dim is ragged over, a tensor reaches as far as the longest of those rows.
        """
        return widest(self.builder, dim, [outer for outer in dim.over if outer not in self.dims])

    def sum(self, dims: Sequence[DimExpr]) -> Term:
        if not dims:
            return self
        names = {dim: self.extent(dim) for dim in dims}
        dtype = self.value.dtype
        wide = self.cast("float32" if dtype in HALVES else dtype).renamed(names)
        return wide.apply(ops.Reduce("sum", tuple(names.values()))).cast(dtype)

    def beside(self, other: Term, dims: Sequence[DimExpr]) -> Term:
        """Broadcast this term to those of the other's dims that the lengths of `dims` range over."""
        return self.spread(unique([*(each for dim in dims for each in dim.over if each in other.dims), *self.dims]))

    def dot(self, other: Term, dims: Sequence[DimExpr], arithmetic: Arithmetic) -> Term:
        left = self.beside(other, dims)
        right = other.beside(self, dims)
        names = {dim: left.extent(dim) for dim in dims}
        return left.renamed(names).apply(ops.Dot(tuple(names.values()), **arithmetic), right.renamed(names))


def widest(builder: Builder, dim: DimExpr, across: Sequence[DimExpr]) -> DimExpr:
    """A dim as wide as `dim`, whose lengths are the longest across some of its outer dims."""
    if not across:
        return dim
    longest = builder.binary("max", builder.emit(ops.Reduce("max", tuple(across)), builder.emit(ops.Length(dim))), 0)
    return builder.dim_for(("widest", dim), longest, lambda: DimExpr(name=dim.name, over=longest.dims, max=dim.max))


def is_number(value: Value) -> bool:
    return isinstance(value.op, ops.Constant) and not value.dims and abs(float(value.op.value.array)) < float("inf")
