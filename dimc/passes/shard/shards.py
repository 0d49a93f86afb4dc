"""A shard of a dim is one more dim, with lengths of its own. This makes those dims, and moves tensors between them.

Every rank also knows the lengths of every whole dim. So all ranks agree on each check, branch and loop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import Dim, Origin, with_origin
from dimc.ir.graph import Value
from dimc.ir.types import Scalar
from dimc.passes.shard.layout import Placement, within
from dimc.passes.shard.ways import is_contiguous, overhangs
from dimc.runtime.mesh import Cut, Mesh


@dataclass(frozen=True)
class Part:
    """A dim that is a stretch of a longer one."""

    dim: Dim
    start: Value


class Shards:
    def __init__(self, builder: Builder, mesh: Mesh, static_dims: dict[tuple[Dim, Cut], Dim]) -> None:
        """A program's functions share `static_dims`, as they share parameters."""
        self._builder, self._mesh, self._static_dims = builder, mesh, static_dims

    def dim(self, dim: Dim, placement: Placement) -> Dim:
        """What a rank holds of a dim."""
        build, cuts = self._builder, within(placement, [dim])
        if not cuts:
            return dim
        cut = cuts.get(dim)
        name = f"{dim.name}@{self._mesh.names[cut.axis]}" if cut else dim.name
        origin = Origin("shard", dim.name)
        if cut and dim.is_static():
            shard = with_origin(Dim(cut.shard_size(dim.size), name=name), origin)
            return self._static_dims.setdefault((dim, cut), shard)
        original = build.original(dim)
        if original != dim and original.is_dynamic() and set(original.over) == set(dim.over):
            # An alias stays one, so that the two share a packing.
            theirs = {original if each == dim else each: its for each, its in cuts.items()}
            lengths = build.emit(ops.Length(self.dim(original, theirs)))
        else:
            lengths = self._split(build.emit(ops.Length(dim)), dim.over, {}, within(cuts, dim.over))
            if cut:
                left = build.binary("max", build.binary("sub", lengths, self.start(dim, cut)), 0)
                lengths = build.binary("min", left, self._chunk(dim, cut))
        shard = with_origin(Dim(name=name, over=self.dims(dim.over, cuts), max=dim.max), origin)
        return build.dim_for((dim, frozenset(cuts.items())), lengths, lambda: shard)

    def dims(self, dims: Sequence[Dim], placement: Placement) -> tuple[Dim, ...]:
        return tuple(self.dim(dim, placement) for dim in dims)

    def width(self, dim: Dim) -> Value:
        """The dim's longest length."""
        build = self._builder
        if dim.is_static():
            return build.constant(dim.size, "int32")
        lengths = build.emit(ops.Length(dim))
        return build.binary("max", build.emit(ops.Reduce("max", dim.over), lengths), 0) if dim.over else lengths

    def _chunk(self, dim: Dim, cut: Cut) -> Value:
        build, count = self._builder, self._mesh.sizes[cut.axis]
        if cut.chunk:
            return build.constant(cut.chunk, "int32")
        return build.binary("div", build.binary("add", self.width(dim), count - 1), count)

    def start(self, dim: Dim, cut: Cut | None) -> Value:
        """Where this rank's chunk starts in its block."""
        build = self._builder
        if not cut:
            return build.constant(0, "int32")
        return build.binary("mul", build.emit(ops.MeshIndex(cut.axis)), self._chunk(dim, cut))

    def part(self, dim: Dim, placement: Placement) -> Part:
        return Part(self.dim(dim, placement), self.start(dim, placement.get(dim)))

    def positions(self, dim: Dim, placement: Placement) -> Value:
        """Where a shard's elements lie in the whole dim."""
        return self.to_whole(self._builder.emit(ops.Iota(self.dim(dim, placement))), dim, placement.get(dim))

    def to_whole(self, index: Value, dim: Dim, cut: Cut | None) -> Value:
        build = self._builder
        if cut and not is_contiguous(dim, cut):
            skipped = build.binary("mul", build.binary("div", index, cut.chunk), cut.block - cut.chunk)
            index = build.binary("add", index, skipped)
        return build.binary("add", index, self.start(dim, cut)) if cut else index

    def to_shard(self, index: Value, dim: Dim, cut: Cut) -> Value:
        """Where an element of the whole dim lies in this rank's shard, or -1 if it is another rank's."""
        build, is_plain = self._builder, is_contiguous(dim, cut)
        local = build.binary("sub", index if is_plain else build.binary("rem", index, cut.block), self.start(dim, cut))
        is_own = build.binary("and", self.compare("ge", local, 0), self.compare("lt", local, self._chunk(dim, cut)))
        if not is_plain:
            local = build.binary("add", local, build.binary("mul", build.binary("div", index, cut.block), cut.chunk))
        return self.where(is_own, local, -1)

    def compare(self, kind: str, left: Value, right: Value | int) -> Value:
        right = right if isinstance(right, Value) else self._builder.constant(right, "int32")
        return self._builder.emit(ops.Compare(kind), left, right)

    def where(self, condition: Value, value: Value, otherwise: Scalar) -> Value:
        chosen = self._builder.emit(ops.Select(), condition, value, self._builder.constant(otherwise, value.dtype))
        return self._builder.broadcast(chosen, [*chosen.type.without(value.dims), *value.dims])

    def fill_overhang(self, value: Value, dim: Dim, cut: Cut, fill: Scalar) -> Value:
        if not overhangs(cut, self._mesh):
            return value
        build = self._builder
        within_chunk = build.binary("rem", build.emit(ops.Iota(self.dim(dim, {dim: cut}))), cut.chunk)
        is_real = self.compare("lt", build.binary("add", within_chunk, self.start(dim, cut)), cut.block)
        return self.where(is_real, value, fill)

    def collective(self, kind: str, axes: Sequence[int], value: Value, moves: Mapping[Part, Part]) -> Value:
        old, new = (tuple(part.dim for part in side) for side in (moves, moves.values()))
        starts = [part.start for part in (*moves, *moves.values())]
        return self._builder.emit(ops.Collective(kind, tuple(sorted({*axes})), old, new), value, *starts)

    def moves(self, dims: Sequence[Dim], source: Placement, target: Placement) -> dict[Part, Part]:
        changed = [dim for dim in dims if within(source, [dim]) != within(target, [dim])]
        return {self.part(dim, source): self.part(dim, target) for dim in changed}

    def move(self, value: Value, dims: Sequence[Dim], source: Placement, target: Placement) -> Value:
        """A tensor over the whole `dims`, from one placement to another."""
        for dim, cut in list(source.items()):
            if target.get(dim) != cut and not is_contiguous(dim, cut):
                value, source = self._gather_blocks(value, dims, source, dim)
        if axes := [cut.axis for dim, cut in source.items() if target.get(dim) != cut]:
            kept = {dim: cut for dim, cut in source.items() if target.get(dim) == cut}
            taken = {dim: cut for dim, cut in target.items() if cut.axis in axes and is_contiguous(dim, cut)}
            kind = "all-to-all" if taken else "all-gather"
            value, source = self.collective(kind, axes, value, self.moves(dims, source, kept | taken)), kept | taken
        return self._split(value, dims, source, target)

    def _gather_blocks(self, value: Value, dims: Sequence[Dim], source: Placement, dim: Dim) -> tuple[Value, Placement]:
        build, cut, rest = self._builder, source[dim], {each: its for each, its in source.items() if each != dim}
        blocks, chunk, block = (Dim(size, name=dim.name) for size in (dim.size // cut.block, cut.chunk, cut.block))
        value = build.emit(ops.Split(self.dim(dim, source), (blocks, chunk)), value)
        moves = self.moves([each for each in dims if each != dim], source, rest)
        moves[Part(chunk, self.start(dim, cut))] = Part(block, self.start(dim, None))
        return build.emit(
            ops.Merge((blocks, block), dim), self.collective("all-gather", [cut.axis], value, moves)
        ), rest

    def _split(self, value: Value, dims: Sequence[Dim], source: Placement, target: Placement) -> Value:
        """Add cuts, which needs no other rank."""
        build, at = self._builder, {}
        for dim in dims:
            if within(source, [dim]) != within(target, [dim]):
                slots = build.emit(ops.Iota(self.dim(dim, target)))
                at[self.dim(dim, source)] = slots if dim in source else self.to_whole(slots, dim, target.get(dim))
        return build.emit(ops.Gather(tuple(at), masked=False), value, *at.values()) if at else value
