"""Removes ragged dims. Each becomes a dense dim as wide as its longest row, and its lengths a plain tensor."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.ir import ops
from dimc.ir.dims import DimExpr, Root, root_dim
from dimc.ir.graph import Block, Value
from dimc.ir.rewrite import Rewriter
from dimc.passes.mask import missing_masks


def lengths(function: Block) -> Block:
    return _Lengths(function).run()


class _Lengths(Rewriter):
    """Replaces each ragged dim with a dense one, and each mask with a select."""

    def __init__(self, old: Block) -> None:
        super().__init__(old)
        self._ragged_roots: dict[Root, Value] = {}

    def rewrite(self, value: Value) -> Value | None:
        if any(map(missing_masks, value.operands, value.roles())):
            raise DimcError(f"dim.{value.op.mnemonic} reads padding: run mask before lengths")
        operands = [*map(self.new, value.operands)]
        match value.op:
            case ops.Attention():
                raise DimcError("dim.attention needs its rows packed: run pack before lengths")
            case ops.Bind(dim) if dim.over and dim.root:
                self._ragged_roots[dim.root] = operands[0]
                return None
            case ops.Length(dim):
                return self.lengths(dim)
            case ops.Mask(dim):
                return self.masked(operands[0], dim, operands[1])
        return self.emit(value.op.map_dims(self.dense), *operands)

    def new_dims(self, dims: Sequence[DimExpr]) -> Sequence[DimExpr]:
        return [self.dense(dim) for dim in dims]

    def lengths(self, dim: DimExpr) -> Value:
        def of_root(root: Root) -> Value:
            if root.size is not None:
                return self.constant(root.size, "int32")
            return self._ragged_roots.get(root) or self.bound_lengths(root) or self.emit(ops.Length(root_dim(root)))

        if dim.is_dynamic() and not dim.over and not any(map(self.bound_lengths, dim.roots)):
            return self.emit(ops.Length(dim))  # The host has the arguments' sizes, and needs no dispatch.
        computed = dim.compute(of_root, lambda size: self.constant(size, "int32"), self.binary)
        return self.broadcast(computed, self.new_dims(dim.over))

    def masked(self, source: Value, dim: DimExpr, fill: Value) -> Value:
        is_valid = self.emit(ops.Compare("gt"), self.lengths(dim), self.emit(ops.Iota(self.dense(dim))))
        return self.emit(ops.Select(), is_valid, source, fill)

    def dense(self, dim: DimExpr) -> DimExpr:
        if not dim.over:
            return dim
        lengths = self.lengths(dim)
        for outer in dim.over:
            if outer.over:
                lengths = self.masked(lengths, outer, self.constant(0, "int32"))
        longest = self.binary("max", self.emit(ops.Reduce("max", lengths.dims), lengths), 0)
        return self.dim_for(dim, longest, lambda: DimExpr(name=dim.name, max=dim.max))
