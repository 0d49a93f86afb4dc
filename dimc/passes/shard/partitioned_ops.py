"""The ops that work along a sharded dim without gathering it. Each gets its operands as its `OpSharding` asks."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple, Self

from dimc.format.mesh import DimSharding, Mesh
from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr, with_outer_dims
from dimc.ir.float8 import largest_magnitude, levels_and_scale
from dimc.ir.graph import Value
from dimc.ir.types import highest
from dimc.passes.shard.layout import TensorSharding
from dimc.passes.shard.rules import OpSharding
from dimc.passes.shard.shards import Part, Shards


@dataclass(frozen=True)
class LocalValue:
    """What a rank holds of a value. It may yet have to be all-reduced along mesh axes, and then have `rest` added.

    If each element has one owner among those ranks, `owned` says which are this rank's, and the others are zeros.
    """

    value: Value
    sharding: TensorSharding
    combine: str = "sum"
    axes: frozenset[int] = frozenset()
    rest: Value | None = None
    owned: "OwnedElements | None" = None

    @classmethod
    def of_owned(cls, shards: Shards, owned: "OwnedElements", sharding: TensorSharding, axes: Iterable[int]) -> Self:
        combine = "max" if owned.value.dtype == "bool" else "sum"
        return cls(shards.where(owned.is_own, owned.value, 0), sharding, combine, frozenset(axes), owned=owned)


class OwnedElements(NamedTuple):
    """Where `is_own` is false, `value` may hold anything."""

    value: Value
    is_own: Value


@dataclass(frozen=True)
class PartitionedOps:
    """Emits each such op as work on the rank's own shard, with the collectives that complete it."""

    build: Builder
    shards: Shards
    mesh: Mesh

    def gather(self, op: ops.Gather, operands: Sequence[Value], op_sharding: OpSharding) -> LocalValue:
        """Gather from a sharded source. A rank reads its own shard, or that with a halo."""
        build = self.build
        shards = self.shards
        (source, *indices) = operands
        held = op_sharding.operands[0]
        at = dict(zip(shards.dims(op.axes, held), indices, strict=True))
        axes = {}
        halos: dict[Part, Part] = {}
        for dim, index in zip(op.axes, indices, strict=True):
            if dim_sharding := held.get(dim):
                own = shards.part(dim, held)
                index = self._clamped(index, dim)
                if any(dim_sharding.axis == each.axis for each in op_sharding.result.values()):
                    halo = self._reach(index, dim)
                    halos[own] = halo
                    at[own.dim] = build.binary("sub", index, halo.start)
                else:
                    at[own.dim] = self._own(index, dim, dim_sharding, own.dim)
                    axes[dim_sharding.axis] = at[own.dim]
        if halos:
            for own in halos:
                source = build.mask(source, own.dim, 0) if op.masked and own.dim.over else source
            is_shift = len({dim for index in indices for dim in index.dims}) <= len(op.axes)
            mesh_axes = [held[dim].axis for dim in op.axes if dim in held and held[dim].axis not in axes]
            source = shards.collective("permute" if is_shift else "halo", mesh_axes, source, halos)
        fetched = {own.dim: halo.dim for own, halo in halos.items()}
        result = build.emit(replace(op, axes=tuple(fetched.get(dim, dim) for dim in at)), source, *at.values())
        if not axes:
            return LocalValue(result, op_sharding.result)
        is_own = reduce(partial(build.binary, "and"), (shards.compare("ge", index, 0) for index in axes.values()))
        return LocalValue.of_owned(shards, OwnedElements(result, is_own), op_sharding.result, axes)

    def own_experts(self, index: Value, experts: DimExpr, held: TensorSharding) -> Value:
        """The place of each row's expert in this rank's shard, or -1."""
        return self._own(self._clamped(index, experts), experts, held[experts], self.shards.part(experts, held).dim)

    def _clamped(self, index: Value, dim: DimExpr) -> Value:
        last = self.build.binary("sub", self.shards.extent(dim), 1)
        return self.build.binary("max", self.build.binary("min", index, last), 0)

    def dot_in_float8(self, op: ops.Dot | ops.SegmentedDot, operands: Sequence[Value], axes: Collection[int]) -> Value:
        """Compute this rank's partial sum of a float8 product.

        The ranks agree on each row's scale, and multiply its levels as bfloat16, which holds them exactly.
        """
        build = self.build
        source, *others = operands
        largest = self.shards.collective("max", [*axes], largest_magnitude(build, source, *op.dims), {})
        levels, scale = levels_and_scale(build, source, largest)
        return build.binary("mul", build.emit(replace(op, operand_type="bfloat16"), levels, *others), scale)

    def _own(self, index: Value, dim: DimExpr, dim_sharding: DimSharding, shard: DimExpr) -> Value:
        """Like `to_shard`, but never beyond the shard's buffer, where a gather would clamp."""
        local = self.shards.to_shard(index, dim, dim_sharding)
        return self.shards.where(self.shards.compare("lt", local, self.shards.extent(shard)), local, -1)

    def _reach(self, index: Value, dim: DimExpr) -> Part:
        """The range of a dim that this rank's indices point into."""
        build = self.build
        index = build.broadcast(index, with_outer_dims(index.dims))
        first, last = (
            build.emit(ops.Reduce(kind, index.dims), index) if index.dims else index for kind in ("min", "max")
        )
        extent = self.shards.extent(dim)
        first = build.binary("max", build.binary("min", first, extent), 0)
        end = build.binary("add", build.binary("min", last, build.binary("sub", extent, 1)), 1)
        count = build.binary("sub", build.binary("max", end, first), first)
        return Part(build.dim_for(("halo", dim), count, lambda: DimExpr(name=dim.name)), first)

    def scatter(self, op: ops.Scatter, operands: Sequence[Value], op_sharding: OpSharding) -> LocalValue:
        """Scatter into bins that are sharded."""
        build = self.build
        shards = self.shards
        (source, index) = operands
        dim_sharding = op_sharding.result[op.bins]
        dims = shards.dims(op.dims, op_sharding.operands[0])
        own = shards.part(op.bins, op_sharding.result)
        axes = frozenset(its.axis for dim, its in op_sharding.operands[0].items() if dim in op.dims)
        if dim_sharding.axis not in axes:
            local = shards.where(shards.compare("ge", index, 0), shards.to_shard(index, op.bins, dim_sharding), -1)
            return LocalValue(
                build.emit(ops.Scatter(op.kind, dims, own.dim), source, local), op_sharding.result, op.kind, axes
            )
        is_dropped = shards.compare("lt", index, 0)
        halo = self._reach(build.emit(ops.Select(), is_dropped, self._greatest(index), index), op.bins)
        local = build.binary("sub", build.binary("max", index, -1), halo.start)
        reached = build.emit(ops.Scatter(op.kind, dims, halo.dim), source, local)
        return LocalValue(shards.collective(op.kind, [dim_sharding.axis], reached, {halo: own}), op_sharding.result)

    def _greatest(self, index: Value) -> Value:
        index = self.build.broadcast(index, with_outer_dims(index.dims))
        return self.build.emit(ops.Reduce("max", index.dims), index)

    def cumulate(self, op: ops.Cumulate, operands: Sequence[Value], op_sharding: OpSharding) -> LocalValue:
        """Each shard's own running sum, plus the totals of the shards before it."""
        build = self.build
        shards = self.shards
        (source,) = operands
        dim_sharding = op_sharding.result[op.dim]
        dim = shards.dim(op.dim, op_sharding.result)
        one = DimExpr(1, name="rank")
        if set(dim.over) <= set(source.dims):
            total = build.emit(ops.Reduce("sum", (dim,)), source)
        else:  # Without its rows, a ragged dim is as long as the longest.
            dense = build.dim_for("dense", shards.extent(dim), lambda: DimExpr(name=dim.name))
            total = build.emit(ops.Reduce("sum", (dense,)), build.emit(ops.Rename(dim, dense), source))
        totals, ranks = self._all_gather(build.broadcast(total, [one, *total.dims]), one, dim_sharding)
        is_before = shards.compare("lt", build.emit(ops.Iota(ranks)), build.emit(ops.MeshIndex(dim_sharding.axis)))
        before = build.emit(ops.Reduce("sum", (ranks,)), shards.where(is_before, totals, 0))
        return LocalValue(build.binary("add", build.emit(ops.Cumulate(dim), source), before), op_sharding.result)

    def _all_gather(self, value: Value, dim: DimExpr, dim_sharding: DimSharding) -> tuple[Value, DimExpr]:
        """The tensors of all ranks along the sharding's mesh axis, joined along a dim that is as long on each."""
        build = self.build
        joined = dim * self.mesh.sizes[dim_sharding.axis]
        start = build.binary("mul", build.emit(ops.MeshIndex(dim_sharding.axis)), self.shards.extent(dim))
        moves = {Part(dim, start): Part(joined, build.constant(0, "int32"))}
        return self.shards.collective("all-gather", [dim_sharding.axis], value, moves), joined

    def top_k(self, op: ops.Sort, operands: Sequence[Value], op_sharding: OpSharding) -> LocalValue:
        """Find each shard's top k, and then the top k of those. Sorting them by position first keeps ties in order."""
        build = self.build
        shards = self.shards
        (keys,) = operands
        dim_sharding = op_sharding.operands[0][op.dim]
        dim = shards.dim(op.dim, op_sharding.operands[0])
        best = self._alias(op.ranks)
        fill = op.roles([keys.type])[0][op.dim].fill
        assert fill is not None

        def read(source: Value, along: DimExpr, index: Value) -> Value:
            return build.emit(ops.Gather((along,), masked=False), source, index)

        keys = shards.mask_shard_padding(keys, op.dim, dim_sharding, fill)
        length = build.emit(ops.Length(op.dim))
        order = build.emit(ops.Sort(dim, best, op.descending), keys)
        places = shards.to_whole(order, op.dim, dim_sharding)
        is_own = shards.compare("lt", order, build.emit(ops.Length(dim)))
        is_real = build.binary("and", is_own, shards.compare("lt", places, length))
        keys, joined = self._all_gather(shards.where(is_real, read(keys, dim, order), fill), best, dim_sharding)
        places, _ = self._all_gather(shards.where(is_real, places, highest("int32")), best, dim_sharding)
        by_place = build.emit(ops.Sort(joined, ordered := self._alias(joined)), places)
        by_key = build.emit(ops.Sort(ordered, op.ranks, op.descending), read(keys, joined, by_place))
        found = read(read(places, joined, by_place), ordered, by_key)
        rank = build.emit(ops.Iota(op.ranks))
        return LocalValue(build.emit(ops.Select(), shards.compare("lt", rank, length), found, rank), op_sharding.result)

    def _alias(self, dim: DimExpr) -> DimExpr:
        if dim.is_static():
            return DimExpr(dim.size, name=dim.name)
        return self.build.dim_for(object(), self.build.emit(ops.Length(dim)), lambda: DimExpr(name=dim.name))
