"""The sharding rules, which say how each op can run on shards. Most ops say all that is needed through their roles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.format.mesh import DimSharding, Mesh
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Reduced, Value
from dimc.ir.traits import Trait
from dimc.passes.shard.layout import TensorSharding, extended, within

Original = Callable[[DimExpr], DimExpr]


@dataclass(frozen=True)
class OpSharding:
    """Where an op's operands must lie, and where its result then does."""

    operands: Sequence[TensorSharding]
    result: TensorSharding


@dataclass(frozen=True)
class ShardingRules:
    """Chooses how an op runs on shards. `original` maps an alias to the dim whose lengths it has."""

    mesh: Mesh
    original: Original

    def choose(self, value: Value, wanted: TensorSharding, held: Sequence[TensorSharding]) -> OpSharding:
        """The sharding that moves least, if the operands lie as `held` and the result is `wanted`."""
        op = value.op
        whole = _whole_dims(value)
        parallel = {dim: dim_sharding for dim, dim_sharding in wanted.items() if dim not in whole}
        if op.has(Trait.RESHAPE):
            return self._reshape(value, wanted, held, whole)
        if isinstance(op, ops.Gather):
            return _gather(op, value, wanted, held[0])
        if isinstance(op, ops.Scatter) and (op_sharding := _scatter_with_halo(op, value, parallel, held)):
            return op_sharding
        if (
            isinstance(op, ops.Cumulate)
            and (dim_sharding := held[0].get(op.dim))
            and is_contiguous(op.dim, dim_sharding)
        ):
            parallel = parallel if _has_rows(value, op.dim) else extended(parallel, [(op.dim, dim_sharding)])
        reduced = [
            (dim, sharding.get(dim))
            for sharding, roles in zip(held, value.roles(), strict=True)
            for dim, role in roles.items()
            if isinstance(role, Reduced) and dim not in whole
        ]
        if isinstance(op, ops.Sort) and self._has_few_ranks(op, value, held[0]):
            reduced = [(op.dim, held[0][op.dim])]
        dim_shardings = extended(parallel, reduced)
        return OpSharding(
            [within(dim_shardings, operand.dims) for operand in value.operands], within(dim_shardings, value.dims)
        )

    def _has_few_ranks(self, op: ops.Sort, value: Value, held: TensorSharding) -> bool:
        """Whether to take each shard's best, and then the best of those."""
        dim_sharding = held.get(op.dim)
        if (
            not dim_sharding
            or op.ranks.over
            or _has_rows(value, op.dim)
            or self.original(op.ranks) == self.original(op.dim)
        ):
            return False
        is_few = not dim_sharding.chunk or (op.ranks.dimension or 0) < dim_sharding.shard_size(op.dim.size)
        return is_few and (is_contiguous(op.dim, dim_sharding) or not is_uneven(dim_sharding, self.mesh))

    def _reshape(
        self, value: Value, wanted: TensorSharding, held: Sequence[TensorSharding], whole: set[DimExpr]
    ) -> OpSharding:
        """Shard a reshape.

        The operand's sharding is kept where it can be, even if it is not wanted: moving it later never costs more.
        """
        result: TensorSharding = {}
        operands: list[TensorSharding] = [{} for _ in held]
        for dim, dim_sharding in [*self.forward(value, held[0]).items(), *wanted.items()]:
            sources = self._backward(value, dim, dim_sharding) if dim in whole else [(dim, dim_sharding)] * len(held)
            if sources and dim not in result and dim in extended(result, [(dim, dim_sharding)]):
                more = [*map(extended, operands, ([source] for source in sources))]
                if all(len(new) > len(old) for new, old in zip(more, operands, strict=True)):
                    result = result | {dim: dim_sharding}
                    operands = more
        return OpSharding(operands, result)

    def forward(self, value: Value, held: TensorSharding) -> TensorSharding:
        """What the shardings of an op's operand become in its result."""
        whole = _whole_dims(value)
        through = {dim: dim_sharding for dim, dim_sharding in held.items() if dim not in whole and dim in value.dims}
        for dim, dim_sharding in held.items():
            match value.op:
                case ops.Rename(old, new) if dim == old:
                    through[new] = dim_sharding
                case ops.Slice(old, new) if dim == old:
                    through[new] = dim_sharding
                case ops.Concat(parts, new) if dim in parts:
                    through[new] = dim_sharding
                case ops.Merge(parts, new) if dim in parts:
                    through.setdefault(new, _merged(parts, dim, dim_sharding))
                case ops.Split(old, parts) if dim == old:
                    through |= _unmerged(parts, dim_sharding)
        return {
            dim: dim_sharding
            for dim, dim_sharding in through.items()
            if dim not in whole or self._backward(value, dim, dim_sharding)
        }

    def _backward(self, value: Value, dim: DimExpr, dim_sharding: DimSharding) -> list[tuple[DimExpr, DimSharding]]:
        """Return, for each operand of a reshape, the sharding that gives this one of the result.

        Nothing, if none does.
        """
        if any(_has_rows(value, each) for each in value.op.named_dims()):
            return []
        match value.op:
            case ops.Rename(old, new) if dim == new:
                are_alike = old.is_static() and new.is_static()
                are_alike |= set(old.over) == set(new.over) and self.original(old) == self.original(new)
                return [(old, dim_sharding)] if are_alike and old.is_static() == new.is_static() else []
            case ops.Slice(old, new, start) if dim == new and old.is_static() and new.is_static():
                return (
                    []
                    if old.size % dim_sharding.block or new.size % dim_sharding.block or start % dim_sharding.block
                    else [(old, dim_sharding)]
                )
            case ops.Concat(parts, new) if dim == new:
                is_aligned = all(part.size and part.size % dim_sharding.block == 0 for part in parts)
                return [(part, dim_sharding) for part in parts] if is_aligned else []
            case ops.Merge(parts, new) if dim == new:
                return [*_unmerged(parts, dim_sharding).items()]
            case ops.Split(old, parts) if dim in parts:
                return [(old, _merged(parts, dim, dim_sharding))]
        return []


def is_contiguous(dim: DimExpr, dim_sharding: DimSharding) -> bool:
    return dim_sharding.block in (0, dim.dimension)


def is_uneven(dim_sharding: DimSharding, mesh: Mesh) -> bool:
    """Whether the last shards of a static dim end in places that stand for no element."""
    return dim_sharding.chunk * mesh.sizes[dim_sharding.axis] > dim_sharding.block


def _merged(parts: Sequence[DimExpr], dim: DimExpr, dim_sharding: DimSharding) -> DimSharding:
    stride = math.prod(part.size for part in parts[parts.index(dim) + 1 :])
    return DimSharding(dim_sharding.axis, dim_sharding.block * stride, dim_sharding.chunk * stride)


def _unmerged(parts: Sequence[DimExpr], dim_sharding: DimSharding) -> TensorSharding:
    for position, part in enumerate(parts):
        stride = math.prod(each.size for each in parts[position + 1 :])
        if (
            stride
            and dim_sharding.block % stride == dim_sharding.chunk % stride == 0
            and part.size % (dim_sharding.block // stride) == 0
        ):
            return {part: DimSharding(dim_sharding.axis, dim_sharding.block // stride, dim_sharding.chunk // stride)}
    return {}


def _has_rows(value: Value, dim: DimExpr) -> bool:
    """Whether the op meets a dim that is ragged over this one."""
    return any(dim in each.over for tensor in (value, *value.operands) for each in tensor.dims)


def combiner_of(value: Value) -> str | None:
    """How the op's results on shards of its reduced dims make up its result, if they do."""
    roles = [role for by_dim in value.roles() for role in by_dim.values()]
    combiners = {role.combine for role in roles if isinstance(role, Reduced)}
    return combiners.pop() if len(combiners) == 1 else None


def _dims_needed_at_once(value: Value) -> set[DimExpr]:
    return {dim for roles in value.roles() for dim, role in roles.items() if not isinstance(role, Reduced)}


def _whole_dims(value: Value) -> set[DimExpr]:
    """The dims that the op cannot simply run on shards of."""
    op = value.op
    with_role = {dim for roles in value.roles() for dim in roles}
    whole = set(with_role) if combiner_of(value) is None else _dims_needed_at_once(value)
    if not op.has(Trait.PARALLEL_IN_NAMED_DIMS):
        whole.update(dim for dim in op.named_dims() if dim not in with_role)
    if isinstance(op, ops.Scatter) and op.bins in op.dims:
        whole.add(op.bins)
    if isinstance(op, ops.Rename | ops.Slice):
        old, new = op.named_dims()
        # These rely on a buffer's extent, which a shard of the rows does not have.
        if set(old.over) != set(new.over) and (old.over or isinstance(op, ops.Rename)):
            whole.update(old.over, new.over)
    return whole


def _gather(op: ops.Gather, value: Value, wanted: TensorSharding, held: TensorSharding) -> OpSharding:
    """Shard a gather, keeping the source's gathered axes sharded where it can.

    Each rank then reads the elements that it has, or fetches a halo if the result is sharded on the same mesh axis.
    """
    source, *indices = value.operands
    kept = source.type.without(op.axes)
    tied = {outer for dim in kept for outer in dim.over}
    # A dim that comes without its rows may be read beyond the longest of a shard's rows.
    loose = {outer for dim in op.axes for outer in dim.over if outer not in kept}
    result = {dim: dim_sharding for dim, dim_sharding in wanted.items() if dim not in tied & {*op.axes, *loose}}
    dim_shardings = within(result, kept)
    for dim in op.axes:
        dim_sharding = held.get(dim)
        is_local = dim_sharding and all(dim_sharding.axis != each.axis for each in result.values())
        if (
            dim_sharding
            and not any(dim in each.over for each in source.dims)
            and (is_local or is_contiguous(dim, dim_sharding))
        ):
            dim_shardings = extended(dim_shardings, [(dim, dim_sharding)])
    return OpSharding([dim_shardings, *(within(result, index.dims) for index in indices)], result)


def _scatter_with_halo(
    op: ops.Scatter, value: Value, wanted: TensorSharding, held: Sequence[TensorSharding]
) -> OpSharding | None:
    """Shard a scatter whose source and bins lie on one mesh axis, as in the gradient of a window.

    Each rank scatters into the bins that it reaches, and sends on those that belong to other ranks.
    """
    bins = wanted.get(op.bins)
    if not bins or not is_contiguous(op.bins, bins):
        return None
    for dim in op.dims:
        dim_sharding = held[0].get(dim) or held[1].get(dim)
        if (
            dim_sharding
            and dim_sharding.axis == bins.axis
            and not any(_has_rows(value, each) for each in (dim, op.bins))
        ):
            dim_shardings = {each: its for each, its in wanted.items() if each != op.bins} | {dim: dim_sharding}
            return OpSharding([within(dim_shardings, operand.dims) for operand in value.operands], wanted)
    return None
