"""A kernel that works out an element of a value from the elements of its operands, so that those reach no memory."""

from collections.abc import Container, Mapping, Sequence
from itertools import accumulate

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.regions import compute
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering

At = Mapping[DimExpr, Ssa]
Known = dict[object, Ssa]


def is_source(value: Value) -> bool:
    """Whether the kernel needs no tensor for it."""
    return isinstance(value.op, ops.Iota | ops.Length) or (isinstance(value.op, ops.Constant) and not value.dims)


class ElementKernel(Workgroup):
    """It computes the `inlined` values, and loads any others."""

    def __init__(self, low: Lowering, name: str, threads: int, inlined: Container[Value]) -> None:
        super().__init__(low, name, threads)
        self._inlined = inlined

    def width(self, dim: DimExpr) -> Size:
        return self.stride(self.low.code.width(dim))

    def count(self, dim: DimExpr) -> Size:
        return self.stride(self.low.code.size(dim))

    def clamped(self, place: Ssa, dim: DimExpr) -> Ssa:
        return place.min(self.width(dim) - 1)

    def position(self, number: Ssa, dims: Sequence[DimExpr]) -> At:
        """Of the element with that number, in row-major order."""
        at = {}
        for dim in reversed(dims[1:]):
            at[dim] = number % self.width(dim)
            number //= self.width(dim)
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
            case ops.Gather(axes):
                places = [self.element(index, at, known).max(0).to_index() for index in value.operands[1:]]
                return source(dict(zip(axes, map(self.clamped, places, axes), strict=True)))
            case ops.Concat(parts, whole):
                starts = accumulate([0, *(part.size for part in parts)])
                result = None
                for operand, part, start in zip(value.operands, parts, starts, strict=False):
                    own = self.element(operand, {**at, part: self.clamped((at[whole] - start).max(0), part)}, known)
                    result = at[whole].compare("ge", start).select(own, result) if result else own
                assert result
                return result
        return compute(self, value, {each: self.element(each, at, known) for each in value.operands}, {})
