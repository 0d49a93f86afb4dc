"""The ops that work along a cut dim without gathering it. Each gets its operands as its `Way` asks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import Dim, with_outer_dims
from dimc.ir.graph import Value
from dimc.ir.types import highest
from dimc.passes.shard.layout import Placement
from dimc.passes.shard.shards import Part, Shards
from dimc.passes.shard.ways import Way
from dimc.runtime.mesh import Cut, Mesh


@dataclass(frozen=True)
class Local:
    """What a rank holds of a value. It may yet have to be folded along mesh axes, and then have `rest` added."""

    value: Value
    placement: Placement
    fold: str = "sum"
    axes: frozenset[int] = frozenset()
    rest: Value | None = None


@dataclass(frozen=True)
class Along:
    build: Builder
    shards: Shards
    mesh: Mesh

    def gather(self, op: ops.Gather, operands: Sequence[Value], way: Way) -> Local:
        build, shards, (source, *indices), held = self.build, self.shards, operands, way.operands[0]
        at, axes = dict(zip(shards.dims(op.axes, held), indices, strict=True)), {}
        halos: dict[Part, Part] = {}
        for dim, index in zip(op.axes, indices, strict=True):
            if cut := held.get(dim):
                own = shards.part(dim, held)
                last = build.binary("sub", shards.width(dim), 1)
                index = build.binary("max", build.binary("min", index, last), 0)
                if any(cut.axis == each.axis for each in way.result.values()):
                    halos[own] = halo = self._reach(index, dim)
                    at[own.dim] = build.binary("sub", index, halo.start)
                else:
                    at[own.dim] = axes[cut.axis] = self._own(index, dim, cut, own.dim)
        if halos:
            for own in halos:
                source = build.mask(source, own.dim, 0) if op.masked and own.dim.over else source
            is_shift = len({dim for index in indices for dim in index.dims}) <= len(op.axes)
            mesh_axes = [held[dim].axis for dim in op.axes if dim in held and held[dim].axis not in axes]
            source = shards.collective("permute" if is_shift else "halo", mesh_axes, source, halos)
        fetched = {own.dim: halo.dim for own, halo in halos.items()}
        result = build.emit(replace(op, axes=tuple(fetched.get(dim, dim) for dim in at)), source, *at.values())
        for index in axes.values():
            result = shards.where(shards.compare("ge", index, 0), result, 0)
        return Local(result, way.result, "max" if result.dtype == "bool" else "sum", frozenset(axes))

    def _own(self, index: Value, dim: Dim, cut: Cut, shard: Dim) -> Value:
        """Like `to_shard`, but never beyond the shard's buffer, where a gather would clamp."""
        local = self.shards.to_shard(index, dim, cut)
        return self.shards.where(self.shards.compare("lt", local, self.shards.width(shard)), local, -1)

    def _reach(self, index: Value, dim: Dim) -> Part:
        """The stretch of a dim that this rank's indices point into."""
        build = self.build
        index = build.broadcast(index, with_outer_dims(index.dims))
        first, last = (
            build.emit(ops.Reduce(kind, index.dims), index) if index.dims else index for kind in ("min", "max")
        )
        width = self.shards.width(dim)
        first = build.binary("max", build.binary("min", first, width), 0)
        end = build.binary("add", build.binary("min", last, build.binary("sub", width, 1)), 1)
        count = build.binary("sub", build.binary("max", end, first), first)
        return Part(build.dim_for(("halo", dim), count, lambda: Dim(name=dim.name)), first)

    def scatter(self, op: ops.Scatter, operands: Sequence[Value], way: Way) -> Local:
        """Into slots that are cut."""
        build, shards, (source, index), cut = self.build, self.shards, operands, way.result[op.slots]
        dims, own = shards.dims(op.dims, way.operands[0]), shards.part(op.slots, way.result)
        axes = frozenset(its.axis for dim, its in way.operands[0].items() if dim in op.dims)
        if cut.axis not in axes:
            local = shards.where(shards.compare("ge", index, 0), shards.to_shard(index, op.slots, cut), -1)
            return Local(build.emit(ops.Scatter(op.kind, dims, own.dim), source, local), way.result, op.kind, axes)
        is_dropped = shards.compare("lt", index, 0)
        halo = self._reach(build.emit(ops.Select(), is_dropped, self._greatest(index), index), op.slots)
        local = build.binary("sub", build.binary("max", index, -1), halo.start)
        reached = build.emit(ops.Scatter(op.kind, dims, halo.dim), source, local)
        return Local(shards.collective(op.kind, [cut.axis], reached, {halo: own}), way.result)

    def _greatest(self, index: Value) -> Value:
        index = self.build.broadcast(index, with_outer_dims(index.dims))
        return self.build.emit(ops.Reduce("max", index.dims), index)

    def cumulate(self, op: ops.Cumulate, operands: Sequence[Value], way: Way) -> Local:
        """Each shard's own running sum, plus the totals of the shards before it."""
        build, shards, (source,), cut = self.build, self.shards, operands, way.result[op.dim]
        dim, one = shards.dim(op.dim, way.result), Dim(1, name="rank")
        if set(dim.over) <= set(source.dims):
            total = build.emit(ops.Reduce("sum", (dim,)), source)
        else:  # Without its rows, a ragged dim is as long as the longest.
            dense = build.dim_for("dense", shards.width(dim), lambda: Dim(name=dim.name))
            total = build.emit(ops.Reduce("sum", (dense,)), build.emit(ops.Rename(dim, dense), source))
        totals, ranks = self._everyones(build.broadcast(total, [one, *total.dims]), one, cut)
        is_before = shards.compare("lt", build.emit(ops.Iota(ranks)), build.emit(ops.MeshIndex(cut.axis)))
        before = build.emit(ops.Reduce("sum", (ranks,)), shards.where(is_before, totals, 0))
        return Local(build.binary("add", build.emit(ops.Cumulate(dim), source), before), way.result)

    def _everyones(self, value: Value, dim: Dim, cut: Cut) -> tuple[Value, Dim]:
        """The tensors of all ranks along the cut's axis, joined along a dim that is as long on each."""
        build, joined = self.build, dim * self.mesh.sizes[cut.axis]
        start = build.binary("mul", build.emit(ops.MeshIndex(cut.axis)), self.shards.width(dim))
        moves = {Part(dim, start): Part(joined, build.constant(0, "int32"))}
        return self.shards.collective("all-gather", [cut.axis], value, moves), joined

    def top(self, op: ops.Sort, operands: Sequence[Value], way: Way) -> Local:
        """The best of each shard's best. Sorting those by position first keeps ties in order."""
        build, shards, (keys,), cut = self.build, self.shards, operands, way.operands[0][op.dim]
        dim, best = shards.dim(op.dim, way.operands[0]), self._alias(op.ranks)
        fill = op.roles([keys.type])[0][op.dim].fill
        assert fill is not None

        def read(source: Value, along: Dim, index: Value) -> Value:
            return build.emit(ops.Gather((along,), masked=False), source, index)

        keys, length = shards.fill_overhang(keys, op.dim, cut, fill), build.emit(ops.Length(op.dim))
        order = build.emit(ops.Sort(dim, best, op.descending), keys)
        places = shards.to_whole(order, op.dim, cut)
        is_own = shards.compare("lt", order, build.emit(ops.Length(dim)))
        is_real = build.binary("and", is_own, shards.compare("lt", places, length))
        keys, joined = self._everyones(shards.where(is_real, read(keys, dim, order), fill), best, cut)
        places, _ = self._everyones(shards.where(is_real, places, highest("int32")), best, cut)
        by_place = build.emit(ops.Sort(joined, ordered := self._alias(joined)), places)
        by_key = build.emit(ops.Sort(ordered, op.ranks, op.descending), read(keys, joined, by_place))
        found, rank = read(read(places, joined, by_place), ordered, by_key), build.emit(ops.Iota(op.ranks))
        return Local(build.emit(ops.Select(), shards.compare("lt", rank, length), found, rank), way.result)

    def _alias(self, dim: Dim) -> Dim:
        if dim.is_static():
            return Dim(dim.size, name=dim.name)
        return self.build.dim_for(object(), self.build.emit(ops.Length(dim)), lambda: Dim(name=dim.name))
