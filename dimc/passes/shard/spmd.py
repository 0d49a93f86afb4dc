"""Rewrites a function into the one that every rank runs. It takes and returns whole tensors, except pools."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from dimc.format.dtypes import FLOAT8
from dimc.format.mesh import DimSharding, Mesh
from dimc.ir import ops
from dimc.ir.builder import Scope
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Argument, Block, Op, Reduced, Value
from dimc.ir.rewrite import Rewriter
from dimc.ir.types import TensorType
from dimc.passes.shard.layout import TensorSharding, within
from dimc.passes.shard.partitioned_ops import LocalValue, OwnedElements, PartitionedOps
from dimc.passes.shard.propagation import ShardingPropagation
from dimc.passes.shard.rules import OpSharding, combiner_of
from dimc.passes.shard.shards import Shards


class Spmd(Rewriter):
    """Rewrites each op to run on this rank's shards. A partial sum is all-reduced only when a user needs it."""

    def __init__(
        self,
        old: Block,
        mesh: Mesh,
        shardings: ShardingPropagation,
        static_dims: dict[tuple[DimExpr, DimSharding], DimExpr],
        written: Collection[str],
    ) -> None:
        super().__init__(old)
        self._mesh = mesh
        self._shardings = shardings
        self._written = written
        self._shards = Shards(self, mesh, static_dims)
        self._partitioned_ops = PartitionedOps(self, self._shards, mesh)
        self._locals: dict[Value, list[LocalValue]] = {}
        self._own_segments: set[Value] = set()  # Each says of some rows whether this rank has their experts.

    def argument_type(self, argument: Value) -> TensorType:
        (sharding,) = self._shardings.handed_on([argument], None)
        return replace(argument.type, dims=self._shards.dims(argument.dims, sharding)) if sharding else argument.type

    def handed_on(self, values: Sequence[Value], control: Value | None) -> list[Value]:
        placed = zip(values, self._shardings.handed_on(values, control), strict=True)
        return [
            self.broadcast(self.at(value, dim_shardings), self._shards.dims(value.dims, dim_shardings))
            for value, dim_shardings in placed
        ]

    def rewrite(self, value: Value) -> None:
        if (demands := self._shardings.demands.get(value)) is None:
            op_sharding = self._shardings.op_sharding(value)
            self._locals[value] = [
                self._on_owners(value, op_sharding) or self._summed(value) or self._run(value, op_sharding)
            ]
        else:
            self._locals[value] = [self._run(value, self._shardings.local_op_sharding(value, each)) for each in demands]

    def at(self, value: Value, sharding: TensorSharding) -> Value:
        """Return this rank's part of an old value in the given sharding, with any collectives that this takes."""
        sharding = within(sharding, value.dims)
        if isinstance(value.op, Argument) or value.op.regions:
            (given,) = self._shardings.handed_on([value], None)
            return self._shards.move(self.new(value), value.dims, given, sharding)

        def distance(local: LocalValue) -> tuple[bool, int]:
            return not local.sharding.items() <= sharding.items(), -len(local.sharding)

        user = self.location
        self.location = value.location
        local = self._all_reduced(min(self._locals[value], key=distance), value.dims)
        self.location = user
        result = self._shards.move(local.value, value.dims, local.sharding, sharding)
        if isinstance(value.op, ops.Mask) and result is not local.value:  # A move does not keep padding.
            result = self.emit(
                ops.Mask(self._shards.dim(value.op.dim, sharding)), result, self.at(value.operands[1], {})
            )
        return result

    def _all_reduced(self, local: LocalValue, dims: Sequence[DimExpr]) -> LocalValue:
        if not local.axes:
            return local
        sharding = {
            dim: dim_sharding for dim, dim_sharding in local.sharding.items() if dim_sharding.axis not in local.axes
        }
        moves = self._shards.moves(dims, local.sharding, sharding)
        reduced = self._shards.collective(local.combine, [*local.axes], local.value, moves)
        return LocalValue(self.binary("add", reduced, local.rest) if local.rest else reduced, sharding)

    def _owned(self, value: Value, sharding: TensorSharding) -> LocalValue | None:
        """Return the local value if each of its rows lies on its expert's rank, and it has this sharding."""
        for local in self._locals.get(value, []):
            if local.owned and local.owned.is_own in self._own_segments:
                return local if local.sharding == within(sharding, value.dims) else None
        return None

    def _on_owners(self, value: Value, op_sharding: OpSharding) -> LocalValue | None:
        """Compute a value only on the ranks that own its rows.

        Rows stay with their experts until they are summed, so a mixture takes one all-reduce.
        """
        placed = [*zip(value.operands, op_sharding.operands, strict=False)]
        first = next(filter(None, (self._owned(*each) for each in placed)), None)
        if not first or not first.owned or any(each.axis in first.axes for each in op_sharding.result.values()):
            return None
        op = self._on_shards(value.op, op_sharding, op_sharding.result)
        if isinstance(value.op, ops.Reduce) and value.op.kind == "sum" and first.sharding == op_sharding.result:
            return LocalValue(self.emit(op, first.value), op_sharding.result, "sum", first.axes)
        if not isinstance(op, ops.Elementwise | ops.Broadcast):
            return None
        is_own = first.owned.is_own
        result = self.emit(op, *(self._own_rows(operand, sharding, is_own) for operand, sharding in placed))
        return LocalValue.of_owned(self._shards, OwnedElements(result, is_own), op_sharding.result, first.axes)

    def _own_rows(self, value: Value, sharding: TensorSharding, is_own: Value) -> Value:
        """Like `at`, but without an all-reduce if this rank already has the rows that `is_own` marks."""
        local = self._owned(value, sharding)
        return local.owned.value if local and local.owned and local.owned.is_own is is_own else self.at(value, sharding)

    def _pending(self, value: Value) -> LocalValue | None:
        """Return the local value if it is a partial sum with a single user, so that its all-reduce can wait."""
        local = self._locals.get(value, [])[:1]
        is_private = len(self.old.users[value]) == 1 and value not in self.old.returned
        return local[0] if local and local[0].axes and local[0].combine == "sum" and is_private else None

    def _summed(self, value: Value) -> LocalValue | None:
        """Keep a sum of partial sums partial.

        Partial sums are added before they are all-reduced, even with other terms between them.
        """
        pending = [self._pending(each) if set(each.dims) == set(value.dims) else None for each in value.operands]
        first = next(filter(None, pending), None)
        if not first or any(dim_sharding.axis in first.axes for dim_sharding in first.sharding.values()):
            return None
        if isinstance(value.op, ops.Broadcast | ops.Marker):
            return pending[0]
        if value.op != ops.Binary("add"):
            return None
        parts: list[Value] = []
        rests: list[Value] = []
        for operand, local in zip(value.operands, pending, strict=True):
            if local and (local.axes, local.sharding) == (first.axes, first.sharding):
                parts.append(local.value)
                rests += filter(None, [local.rest])
            elif self._shardings[operand].items() <= first.sharding.items():
                rests.append(self.at(operand, first.sharding))
            else:
                return None
        return replace(first, value=self._sum(parts), rest=self._sum(rests) if rests else None)

    def _sum(self, terms: Sequence[Value]) -> Value:
        return self.binary("add", *terms) if len(terms) == 2 else terms[0]

    def _renamed_sum(self, op: ops.Rename, value: Value) -> LocalValue | None:
        local = self._pending(value.operands[0])
        if not local or local.rest or not op.old.is_static() or not op.new.is_static() or op.old in local.sharding:
            return None
        return replace(local, value=self.emit(op, local.value))

    def _run(self, value: Value, op_sharding: OpSharding) -> LocalValue:
        """Bring the operands to the shardings that the op needs, and apply it to this rank's shards."""
        op = value.op
        shards = self._shards
        if isinstance(op, ops.Rename) and (renamed := self._renamed_sum(op, value)):
            return renamed
        operands = [*map(self.at, value.operands, op_sharding.operands)]
        dim_shardings = {
            dim: dim_sharding
            for sharding in (*op_sharding.operands, op_sharding.result)
            for dim, dim_sharding in sharding.items()
        }
        match op:
            case ops.Marker():
                return LocalValue(operands[0], op_sharding.result)
            case ops.Iota(dim):
                return LocalValue(shards.positions(dim, dim_shardings), op_sharding.result)
            case ops.Print():
                return LocalValue(self._print_once(op, operands[0]), {})
            case ops.Gather():
                return self._partitioned_ops.gather(op, operands, op_sharding)
            case ops.Cumulate(dim) if dim in dim_shardings:
                return self._partitioned_ops.cumulate(op, operands, op_sharding)
            case ops.Sort(dim) if dim in dim_shardings:
                return self._partitioned_ops.top_k(op, operands, op_sharding)
        is_own = None
        if isinstance(op, ops.SegmentedDot) and op.experts in dim_shardings:
            operands[2] = self._partitioned_ops.own_experts(operands[2], op.experts, dim_shardings)
            is_own = shards.compare("ge", operands[2], 0)
            self._own_segments.add(is_own)
            operands[0] = self._own_rows(value.operands[0], op_sharding.operands[0], is_own)
            op = replace(op, is_partial=True)
        reduced: set[int] = set()
        for position, roles in enumerate(value.roles()):
            for dim, role in roles.items():
                is_chosen = isinstance(op, ops.SegmentedDot) and dim == op.experts  # No index names its padding.
                if isinstance(role, Reduced) and not is_chosen and (dim_sharding := dim_shardings.get(dim)):
                    reduced.add(dim_sharding.axis)
                    if role.fill or not self._ends_in_zeros(operands[position]):
                        operands[position] = shards.mask_shard_padding(operands[position], dim, dim_sharding, role.fill)
        if isinstance(op, ops.Scatter) and op.bins in op_sharding.result:
            return self._partitioned_ops.scatter(op, operands, op_sharding)
        local = self._on_shards(op, op_sharding, dim_shardings)
        if isinstance(local, ops.Dot | ops.SegmentedDot) and local.operand_type == FLOAT8 and reduced:
            result = self._partitioned_ops.dot_in_float8(local, operands, reduced)
        else:
            result = self.emit(local, *operands)
        if isinstance(op, ops.SegmentedDot) and is_own:
            axes = {*reduced, dim_shardings[op.experts].axis}
            whole = LocalValue.of_owned(shards, OwnedElements(result, is_own), op_sharding.result, axes)
            return replace(whole, owned=None) if reduced else whole
        return LocalValue(result, op_sharding.result, combiner_of(value) or "sum", frozenset(reduced))

    def _ends_in_zeros(self, value: Value) -> bool:
        """Return whether a value's last shards are padded with zeros.

        A read-only weight's are, and a mask would keep it from its kernel's layout.
        """
        while isinstance(value.op, ops.Cast | ops.Rename):
            value = value.operands[0]
        return isinstance(value.op, ops.ReadParameter) and value.op.name not in self._written

    def _on_shards(self, op: Op, op_sharding: OpSharding, dim_shardings: TensorSharding) -> Op:
        """Rename an op's dims to those of the shards. A reshape may have one dim on both sides, with two shardings."""
        before = (op_sharding.operands or [{}])[0]
        after = op_sharding.result
        dim = self._shards.dim
        dims = self._shards.dims
        match op:
            case ops.Split(whole, parts):
                return ops.Split(dim(whole, before), dims(parts, after))
            case ops.Merge(parts, whole):
                return ops.Merge(dims(parts, before), dim(whole, after))
            case ops.Slice(whole, part, start) if dim_sharding := before.get(whole):
                return ops.Slice(dim(whole, before), dim(part, after), dim_sharding.shard_size(start))
        return op.map_dims(lambda each: dim(each, dim_shardings))

    def _print_once(self, op: ops.Print, operand: Value) -> Value:
        place = self.constant(0, "int32")
        branches = []
        for axis in range(len(self._mesh.sizes)):
            place = self.binary("add", place, self.emit(ops.MeshIndex(axis)))
        for prints in (True, False):
            with self.inside(Scope()):
                if prints:
                    self.emit(op, operand)
                branches.append(self.finish([]))
        return self.emit(ops.Cond(*branches), self._shards.compare("eq", place, 0))
