"""Rewrites a function into the one that every rank runs. It takes and returns whole tensors."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.builder import Scope
from dimc.ir.dims import Dim
from dimc.ir.graph import Argument, Block, Op, Reduced, Value
from dimc.ir.rewrite import Rewriter
from dimc.passes.shard.along import Along, Local
from dimc.passes.shard.layout import Placement, within
from dimc.passes.shard.placements import Placements
from dimc.passes.shard.shards import Shards
from dimc.passes.shard.ways import Way, combiner_of
from dimc.runtime.mesh import Cut, Mesh


class Spmd(Rewriter):
    def __init__(
        self,
        old: Block,
        mesh: Mesh,
        placements: Placements,
        static_dims: dict[tuple[Dim, Cut], Dim],
        written: Collection[str],
    ) -> None:
        super().__init__(old)
        self._mesh, self._placements, self._written = mesh, placements, written
        self._shards = Shards(self, mesh, static_dims)
        self._along = Along(self, self._shards, mesh)
        self._locals: dict[Value, list[Local]] = {}

    def handed_on(self, values: Sequence[Value], control: Value | None) -> list[Value]:
        placed = zip(values, self._placements.handed_on(values, control), strict=True)
        return [self.broadcast(self.at(value, cuts), self._shards.dims(value.dims, cuts)) for value, cuts in placed]

    def rewrite(self, value: Value) -> None:
        if (demands := self._placements.demands.get(value)) is None:
            self._locals[value] = [self._summed(value) or self._run(value, self._placements.way(value))]
        else:
            self._locals[value] = [self._run(value, self._placements.local_way(value, each)) for each in demands]

    def at(self, value: Value, placement: Placement) -> Value:
        """An old value as it lies in a placement."""
        placement = within(placement, value.dims)
        if isinstance(value.op, Argument) or value.op.regions:
            return self._shards.move(self.new(value), value.dims, {}, placement)

        def distance(local: Local) -> tuple[bool, int]:
            return not local.placement.items() <= placement.items(), -len(local.placement)

        user, self.location = self.location, value.location
        local = self._folded(min(self._locals[value], key=distance), value.dims)
        self.location = user
        result = self._shards.move(local.value, value.dims, local.placement, placement)
        if isinstance(value.op, ops.Mask) and result is not local.value:  # A move does not keep padding.
            result = self.emit(
                ops.Mask(self._shards.dim(value.op.dim, placement)), result, self.at(value.operands[1], {})
            )
        return result

    def _folded(self, local: Local, dims: Sequence[Dim]) -> Local:
        if not local.axes:
            return local
        placement = {dim: cut for dim, cut in local.placement.items() if cut.axis not in local.axes}
        moves = self._shards.moves(dims, local.placement, placement)
        folded = self._shards.collective(local.fold, [*local.axes], local.value, moves)
        return Local(self.binary("add", folded, local.rest) if local.rest else folded, placement)

    def _pending(self, value: Value) -> Local | None:
        """A partial sum that nothing else needs folded."""
        local = self._locals.get(value, [])[:1]
        is_private = len(self.old.users[value]) == 1 and value not in self.old.returned
        return local[0] if local and local[0].axes and local[0].fold == "sum" and is_private else None

    def _summed(self, value: Value) -> Local | None:
        """Partial sums are added before they are folded, even with other terms between them."""
        pending = [self._pending(each) if set(each.dims) == set(value.dims) else None for each in value.operands]
        first = next(filter(None, pending), None)
        if not first or any(cut.axis in first.axes for cut in first.placement.values()):
            return None
        if isinstance(value.op, ops.Broadcast | ops.Marker):
            return pending[0]
        if value.op != ops.Binary("add"):
            return None
        parts, rests = list[Value](), list[Value]()
        for operand, local in zip(value.operands, pending, strict=True):
            if local and (local.axes, local.placement) == (first.axes, first.placement):
                parts.append(local.value)
                rests += filter(None, [local.rest])
            elif self._placements[operand].items() <= first.placement.items():
                rests.append(self.at(operand, first.placement))
            else:
                return None
        return replace(first, value=self._sum(parts), rest=self._sum(rests) if rests else None)

    def _sum(self, terms: Sequence[Value]) -> Value:
        return self.binary("add", *terms) if len(terms) == 2 else terms[0]

    def _renamed_sum(self, op: ops.Rename, value: Value) -> Local | None:
        local = self._pending(value.operands[0])
        if not local or local.rest or not op.old.is_static() or not op.new.is_static() or op.old in local.placement:
            return None
        return replace(local, value=self.emit(op, local.value))

    def _run(self, value: Value, way: Way) -> Local:
        op, shards = value.op, self._shards
        if isinstance(op, ops.Rename) and (renamed := self._renamed_sum(op, value)):
            return renamed
        operands = [*map(self.at, value.operands, way.operands)]
        cuts = {dim: cut for placement in (*way.operands, way.result) for dim, cut in placement.items()}
        match op:
            case ops.Marker():
                return Local(operands[0], way.result)
            case ops.Iota(dim):
                return Local(shards.positions(dim, cuts), way.result)
            case ops.Print():
                return Local(self._print_once(op, operands[0]), {})
            case ops.Gather():
                return self._along.gather(op, operands, way)
            case ops.Cumulate(dim) if dim in cuts:
                return self._along.cumulate(op, operands, way)
            case ops.Sort(dim) if dim in cuts:
                return self._along.top(op, operands, way)
        folded: set[int] = set()
        for position, roles in enumerate(value.roles()):
            for dim, role in roles.items():
                if isinstance(role, Reduced) and (cut := cuts.get(dim)):
                    folded.add(cut.axis)
                    if role.fill or not self._ends_in_zeros(operands[position]):
                        operands[position] = shards.fill_overhang(operands[position], dim, cut, role.fill)
        if isinstance(op, ops.Scatter) and op.slots in way.result:
            return self._along.scatter(op, operands, way)
        result = self.emit(self._on_shards(op, way, cuts), *operands)
        return Local(result, way.result, combiner_of(value) or "sum", frozenset(folded))

    def _ends_in_zeros(self, value: Value) -> bool:
        """A read-only weight does, and a mask would keep it from its kernel's layout."""
        while isinstance(value.op, ops.Cast | ops.Rename):
            value = value.operands[0]
        return isinstance(value.op, ops.Parameter) and value.op.name not in self._written

    def _on_shards(self, op: Op, way: Way, cuts: Placement) -> Op:
        """A reshape may have one dim on both sides, cut in two ways."""
        before, after = (way.operands or [{}])[0], way.result
        dim, dims = self._shards.dim, self._shards.dims
        match op:
            case ops.Split(whole, parts):
                return ops.Split(dim(whole, before), dims(parts, after))
            case ops.Merge(parts, whole):
                return ops.Merge(dims(parts, before), dim(whole, after))
            case ops.Slice(whole, part, start) if cut := before.get(whole):
                return ops.Slice(dim(whole, before), dim(part, after), cut.shard_size(start))
        return op.map_dims(lambda each: dim(each, cuts))

    def _print_once(self, op: ops.Print, operand: Value) -> Value:
        place, branches = self.constant(0, "int32"), []
        for axis in range(len(self._mesh.sizes)):
            place = self.binary("add", place, self.emit(ops.MeshIndex(axis)))
        for prints in (True, False):
            with self.inside(Scope()):
                if prints:
                    self.emit(op, operand)
                branches.append(self.finish([]))
        return self.emit(ops.Cond(*branches), self._shards.compare("eq", place, 0))
