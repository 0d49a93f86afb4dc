"""A kernel that works out an element of a value from the elements of its operands, so that those reach no memory."""

import math
from collections.abc import Container, Mapping, Sequence
from functools import reduce
from itertools import accumulate

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.summation import COMBINERS
from dimc.targets.common.regions import compute
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.bisection import bit_length, count_leading
from dimc.targets.iree.rules.common import NAMES

At = Mapping[DimExpr, Ssa]  # A position.
Known = dict[object, Ssa]  # The elements that have been emitted already, by value and position.

_MOST_UNROLLED = 16


def is_source(value: Value) -> bool:
    """Return whether the value is a position, a length or a scalar constant, for which a kernel loads nothing."""
    return isinstance(value.op, ops.Iota | ops.Length) or (isinstance(value.op, ops.Constant) and not value.dims)


class ElementKernel(Workgroup):
    """A kernel that works element by element. It computes the `inlined` values, and loads any others."""

    def __init__(self, low: Lowering, name: str, threads: int, inlined: Container[Value]) -> None:
        super().__init__(low, name, threads)
        self._inlined = inlined

    def extent(self, dim: DimExpr) -> Size:
        return self.stride(self.low.code.extent(dim))

    def count(self, dim: DimExpr) -> Size:
        return self.stride(self.low.code.size(dim))

    def clamped(self, place: Ssa, dim: DimExpr) -> Ssa:
        return place.min(self.extent(dim) - 1)

    def position(self, number: Ssa, dims: Sequence[DimExpr]) -> At:
        """Return the position of the element with that number, in row-major order."""
        at = {}
        for dim in reversed(dims[1:]):
            at[dim] = number % self.extent(dim)
            number //= self.extent(dim)
        return at | dict.fromkeys(dims[:1], number)

    def element(self, value: Value, at: At, known: Known) -> Ssa:
        key = (value, *(at[dim] for dim in value.dims))
        if key not in known:
            if value in self._inlined or is_source(value):
                known[key] = self._computed(value, at, known)
            else:
                known[key] = self.load(
                    Strided.of(self.low, value, *([dim] for dim in value.dims)), *map(at.__getitem__, value.dims)
                )
        return known[key]

    def _computed(self, value: Value, at: At, known: Known) -> Ssa:
        """Compute one element of a value from those of its operands."""

        def source(own: At) -> Ssa:
            return self.element(value.operands[0], {**at, **own}, known)

        match op := value.op:
            case ops.Iota(dim):
                return at[dim].to_int32()
            case ops.Length(dim):
                return self.index(self.count(dim)).to_int32()
            case ops.Broadcast():
                return source({})
            case ops.Rename(old, new) | ops.Slice(old, new) | ops.Resize(old, new):
                return source({old: self.clamped(at[new] + (0 if isinstance(op, ops.Rename) else op.start), old)})
            case ops.Merge(parts, whole):
                return source(self.position(at[whole], parts))
            case ops.Split(whole, parts):
                number = self.index(0)
                for part in parts:
                    number = number * part.size + at[part]
                return source({whole: number})
            case ops.Gather(axes, masked):
                places = [self.element(index, at, known).max(0).to_index() for index in value.operands[1:]]
                element = source(dict(zip(axes, map(self.clamped, places, axes), strict=True)))
                for axis in (
                    axis for axis in axes if masked and axis.is_dynamic() and not self.low.module.has_capacities
                ):
                    element = self.index(self.count(axis)).compare("gt", 0).select(element, 0)
                return element
            case ops.SearchSorted():
                return self._search(op, value, at, known)
            case ops.Reduce():
                return self._reduced(op, value.operands[0], at, known)
            case ops.Concat(parts, whole):
                starts = accumulate([0, *(part.size for part in parts)])
                result = None
                for operand, part, start in zip(value.operands, parts, starts, strict=False):
                    own = self.element(operand, {**at, part: self.clamped((at[whole] - start).max(0), part)}, known)
                    result = at[whole].compare("ge", start).select(own, result) if result else own
                assert result
                return result
        return compute(self, value, {each: self.element(each, at, known) for each in value.operands}, {})

    def _search(self, op: ops.SearchSorted, value: Value, at: At, known: Known) -> Ssa:
        ordered, wanted = value.operands
        key = self.element(wanted, at, known)
        size = self.index(self.count(op.dim))

        def counts(along: Ssa) -> Ssa:
            return self.element(ordered, {**at, op.dim: along}, dict(known)).compare(
                "le" if op.inclusive else "lt", key
            )

        return count_leading(size, bit_length(size), counts).to_int32()

    def _reduced(self, op: ops.Reduce, source: Value, at: At, known: Known) -> Ssa:
        """Reduce floats, along static dims."""
        combine = COMBINERS[NAMES[op.kind]]
        count = math.prod(dim.size for dim in op.dims)

        def term(number: Ssa, known: Known) -> Ssa:
            return self.element(source, {**at, **self.position(number, op.dims)}, known)

        if count <= _MOST_UNROLLED:
            return reduce(combine, (term(self.index(number), known) for number in range(count)))
        first = [self.constant(op.identity("float32"), F32)]
        (total,) = self.fori_loop(0, count, 1, first, lambda at, so_far: [combine(so_far[0], term(at, {**known}))])
        return total
