"""A shard of a dim is one more dim, with lengths of its own. This makes those dims, and moves tensors between them.

Every rank also knows the lengths of every whole dim. So all ranks agree on each check, branch and loop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dimc.format.mesh import DimSharding, Mesh
from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr, Origin, with_origin
from dimc.ir.graph import Value
from dimc.ir.types import Scalar
from dimc.passes.shard.layout import TensorSharding, within
from dimc.passes.shard.rules import is_contiguous, is_uneven


@dataclass(frozen=True)
class Part:
    """A dim that is a contiguous range of a longer one."""

    dim: DimExpr
    start: Value


class Shards:
    """Emits the dims of this rank's shards, the index arithmetic between a shard and its whole dim, and resharding."""

    def __init__(self, builder: Builder, mesh: Mesh, static_dims: dict[tuple[DimExpr, DimSharding], DimExpr]) -> None:
        """A program's functions share `static_dims`, as they share parameters."""
        self._builder = builder
        self._mesh = mesh
        self._static_dims = static_dims

    def dim(self, dim: DimExpr, sharding: TensorSharding) -> DimExpr:
        """What a rank holds of a dim."""
        build = self._builder
        dim_shardings = within(sharding, [dim])
        if not dim_shardings:
            return dim
        dim_sharding = dim_shardings.get(dim)
        name = f"{dim.name}@{self._mesh.names[dim_sharding.axis]}" if dim_sharding else dim.name
        origin = Origin("shard", dim.name)
        if dim_sharding and dim.is_static():
            shard = with_origin(DimExpr(dim_sharding.shard_size(dim.size), name=name), origin)
            return self._static_dims.setdefault((dim, dim_sharding), shard)
        original = build.original(dim)
        if original != dim and original.is_dynamic() and set(original.over) == set(dim.over):
            # An alias stays one, so that the two share a packing.
            theirs = {original if each == dim else each: its for each, its in dim_shardings.items()}
            lengths = build.emit(ops.Length(self.dim(original, theirs)))
        else:
            lengths = self._split(build.emit(ops.Length(dim)), dim.over, {}, within(dim_shardings, dim.over))
            if dim_sharding:
                left = build.binary("max", build.binary("sub", lengths, self.start(dim, dim_sharding)), 0)
                lengths = build.binary("min", left, self._chunk(dim, dim_sharding))
        shard = with_origin(DimExpr(name=name, over=self.dims(dim.over, dim_shardings), max=dim.max), origin)
        return build.dim_for((dim, frozenset(dim_shardings.items())), lengths, lambda: shard)

    def dims(self, dims: Sequence[DimExpr], sharding: TensorSharding) -> tuple[DimExpr, ...]:
        return tuple(self.dim(dim, sharding) for dim in dims)

    def extent(self, dim: DimExpr) -> Value:
        """The dim's longest length."""
        build = self._builder
        if dim.is_static():
            return build.constant(dim.size, "int32")
        lengths = build.emit(ops.Length(dim))
        return build.binary("max", build.emit(ops.Reduce("max", dim.over), lengths), 0) if dim.over else lengths

    def _chunk(self, dim: DimExpr, dim_sharding: DimSharding) -> Value:
        build = self._builder
        count = self._mesh.sizes[dim_sharding.axis]
        if dim_sharding.chunk:
            return build.constant(dim_sharding.chunk, "int32")
        return build.binary("div", build.binary("add", self.extent(dim), count - 1), count)

    def start(self, dim: DimExpr, dim_sharding: DimSharding | None) -> Value:
        """Where this rank's chunk starts in its block."""
        build = self._builder
        if not dim_sharding:
            return build.constant(0, "int32")
        return build.binary("mul", build.emit(ops.MeshIndex(dim_sharding.axis)), self._chunk(dim, dim_sharding))

    def part(self, dim: DimExpr, sharding: TensorSharding) -> Part:
        return Part(self.dim(dim, sharding), self.start(dim, sharding.get(dim)))

    def positions(self, dim: DimExpr, sharding: TensorSharding) -> Value:
        """Where a shard's elements lie in the whole dim."""
        return self.to_whole(self._builder.emit(ops.Iota(self.dim(dim, sharding))), dim, sharding.get(dim))

    def to_whole(self, index: Value, dim: DimExpr, dim_sharding: DimSharding | None) -> Value:
        build = self._builder
        if dim_sharding and not is_contiguous(dim, dim_sharding):
            skipped = build.binary(
                "mul", build.binary("div", index, dim_sharding.chunk), dim_sharding.block - dim_sharding.chunk
            )
            index = build.binary("add", index, skipped)
        return build.binary("add", index, self.start(dim, dim_sharding)) if dim_sharding else index

    def to_shard(self, index: Value, dim: DimExpr, dim_sharding: DimSharding) -> Value:
        """Where an element of the whole dim lies in this rank's shard, or -1 if it is another rank's."""
        build = self._builder
        is_plain = is_contiguous(dim, dim_sharding)
        in_block = index if is_plain else build.binary("rem", index, dim_sharding.block)
        local = build.binary("sub", in_block, self.start(dim, dim_sharding))
        has_begun = self.compare("ge", local, 0)
        is_own = build.binary("and", has_begun, self.compare("lt", local, self._chunk(dim, dim_sharding)))
        if not is_plain:
            block = build.binary("div", index, dim_sharding.block)
            local = build.binary("add", local, build.binary("mul", block, dim_sharding.chunk))
        return self.where(is_own, local, -1)

    def compare(self, kind: str, left: Value, right: Value | int) -> Value:
        right = right if isinstance(right, Value) else self._builder.constant(right, "int32")
        return self._builder.emit(ops.Compare(kind), left, right)

    def where(self, condition: Value, value: Value, otherwise: Scalar) -> Value:
        chosen = self._builder.emit(ops.Select(), condition, value, self._builder.constant(otherwise, value.dtype))
        return self._builder.broadcast(chosen, [*chosen.type.without(value.dims), *value.dims])

    def mask_shard_padding(self, value: Value, dim: DimExpr, dim_sharding: DimSharding, fill: Scalar) -> Value:
        """Fill the part of this rank's chunks that reaches beyond their blocks."""
        if not is_uneven(dim_sharding, self._mesh):
            return value
        build = self._builder
        within_chunk = build.binary("rem", build.emit(ops.Iota(self.dim(dim, {dim: dim_sharding}))), dim_sharding.chunk)
        is_real = self.compare(
            "lt", build.binary("add", within_chunk, self.start(dim, dim_sharding)), dim_sharding.block
        )
        return self.where(is_real, value, fill)

    def collective(self, kind: str, axes: Sequence[int], value: Value, moves: Mapping[Part, Part]) -> Value:
        old, new = (tuple(part.dim for part in side) for side in (moves, moves.values()))
        starts = [part.start for part in (*moves, *moves.values())]
        return self._builder.emit(ops.Collective(kind, tuple(sorted({*axes})), old, new), value, *starts)

    def moves(self, dims: Sequence[DimExpr], source: TensorSharding, target: TensorSharding) -> dict[Part, Part]:
        """Map the part that this rank holds of each dim whose sharding changes to the part that it is to hold."""
        changed = [dim for dim in dims if within(source, [dim]) != within(target, [dim])]
        return {self.part(dim, source): self.part(dim, target) for dim in changed}

    def move(self, value: Value, dims: Sequence[DimExpr], source: TensorSharding, target: TensorSharding) -> Value:
        """Reshard a tensor from `source` to `target`. `dims` are its unsharded dims."""
        for dim, dim_sharding in list(source.items()):
            if target.get(dim) != dim_sharding and not is_contiguous(dim, dim_sharding):
                value, source = self._gather_blocks(value, dims, source, dim)
        if axes := [dim_sharding.axis for dim, dim_sharding in source.items() if target.get(dim) != dim_sharding]:
            kept = {dim: dim_sharding for dim, dim_sharding in source.items() if target.get(dim) == dim_sharding}
            taken = {
                dim: dim_sharding
                for dim, dim_sharding in target.items()
                if dim_sharding.axis in axes and is_contiguous(dim, dim_sharding)
            }
            kind = "all-to-all" if taken else "all-gather"
            value = self.collective(kind, axes, value, self.moves(dims, source, kept | taken))
            source = kept | taken
        return self._split(value, dims, source, target)

    def _gather_blocks(
        self, value: Value, dims: Sequence[DimExpr], source: TensorSharding, dim: DimExpr
    ) -> tuple[Value, TensorSharding]:
        """Make a dim of several blocks whole on every rank. Returns the tensor, and the sharding that is left."""
        build = self._builder
        dim_sharding = source[dim]
        rest = {each: its for each, its in source.items() if each != dim}
        blocks, chunk, block = (
            DimExpr(size, name=dim.name)
            for size in (dim.size // dim_sharding.block, dim_sharding.chunk, dim_sharding.block)
        )
        value = build.emit(ops.Split(self.dim(dim, source), (blocks, chunk)), value)
        moves = self.moves([each for each in dims if each != dim], source, rest)
        moves[Part(chunk, self.start(dim, dim_sharding))] = Part(block, self.start(dim, None))
        gathered = self.collective("all-gather", [dim_sharding.axis], value, moves)
        return build.emit(ops.Merge((blocks, block), dim), gathered), rest

    def _split(self, value: Value, dims: Sequence[DimExpr], source: TensorSharding, target: TensorSharding) -> Value:
        """Shard further dims, which needs no other rank."""
        build = self._builder
        at = {}
        for dim in dims:
            if within(source, [dim]) != within(target, [dim]):
                cells = build.emit(ops.Iota(self.dim(dim, target)))
                at[self.dim(dim, source)] = cells if dim in source else self.to_whole(cells, dim, target.get(dim))
        return build.emit(ops.Gather(tuple(at), masked=False), value, *at.values()) if at else value
