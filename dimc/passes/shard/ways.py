"""How each op can run on shards. Most ops say all that is needed through their roles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Reduced, Value
from dimc.ir.traits import Trait
from dimc.passes.shard.layout import Placement, extended, within
from dimc.runtime.mesh import Cut, Mesh

Original = Callable[[Dim], Dim]


@dataclass(frozen=True)
class Way:
    """Where an op's operands must lie, and where its result then does."""

    operands: Sequence[Placement]
    result: Placement


@dataclass(frozen=True)
class Ways:
    mesh: Mesh
    original: Original

    def choose(self, value: Value, wanted: Placement, held: Sequence[Placement]) -> Way:
        """The way that moves least, if the operands lie as `held` and the result is `wanted`."""
        op, whole = value.op, _whole_dims(value)
        parallel = {dim: cut for dim, cut in wanted.items() if dim not in whole}
        if op.has(Trait.RESHAPE):
            return self._reshape(value, wanted, held, whole)
        if isinstance(op, ops.Gather):
            return _gather(op, value, wanted, held[0])
        if isinstance(op, ops.Scatter) and (way := _scatter_with_halo(op, value, parallel, held)):
            return way
        if isinstance(op, ops.Cumulate) and (cut := held[0].get(op.dim)) and is_contiguous(op.dim, cut):
            parallel = parallel if _has_rows(value, op.dim) else extended(parallel, [(op.dim, cut)])
        folded = [
            (dim, placement.get(dim))
            for placement, roles in zip(held, value.roles(), strict=True)
            for dim, role in roles.items()
            if isinstance(role, Reduced) and dim not in whole
        ]
        if isinstance(op, ops.Sort) and self._has_few_ranks(op, value, held[0]):
            folded = [(op.dim, held[0][op.dim])]
        cuts = extended(parallel, folded)
        return Way([within(cuts, operand.dims) for operand in value.operands], within(cuts, value.dims))

    def _has_few_ranks(self, op: ops.Sort, value: Value, held: Placement) -> bool:
        """Whether to take each shard's best, and then the best of those."""
        cut = held.get(op.dim)
        if not cut or op.ranks.over or _has_rows(value, op.dim) or self.original(op.ranks) == self.original(op.dim):
            return False
        is_few = not cut.chunk or (op.ranks.dimension or 0) < cut.shard_size(op.dim.size)
        return is_few and (is_contiguous(op.dim, cut) or not overhangs(cut, self.mesh))

    def _reshape(self, value: Value, wanted: Placement, held: Sequence[Placement], whole: set[Dim]) -> Way:
        """A cut goes through where it can, even an unwanted one: moving it later is never dearer."""
        result: Placement = {}
        operands: list[Placement] = [{} for _ in held]
        for dim, cut in [*self.forward(value, held[0]).items(), *wanted.items()]:
            sources = self._backward(value, dim, cut) if dim in whole else [(dim, cut)] * len(held)
            if sources and dim not in result and dim in extended(result, [(dim, cut)]):
                more = [*map(extended, operands, ([source] for source in sources))]
                if all(len(new) > len(old) for new, old in zip(more, operands, strict=True)):
                    result, operands = result | {dim: cut}, more
        return Way(operands, result)

    def forward(self, value: Value, held: Placement) -> Placement:
        """What the cuts of an op's operand become in its result."""
        whole = _whole_dims(value)
        through = {dim: cut for dim, cut in held.items() if dim not in whole and dim in value.dims}
        for dim, cut in held.items():
            match value.op:
                case ops.Rename(old, new) if dim == old:
                    through[new] = cut
                case ops.Slice(old, new) if dim == old:
                    through[new] = cut
                case ops.Concat(parts, new) if dim in parts:
                    through[new] = cut
                case ops.Merge(parts, new) if dim in parts:
                    through.setdefault(new, _merged(parts, dim, cut))
                case ops.Split(old, parts) if dim == old:
                    through |= _unmerged(parts, cut)
        return {dim: cut for dim, cut in through.items() if dim not in whole or self._backward(value, dim, cut)}

    def _backward(self, value: Value, dim: Dim, cut: Cut) -> list[tuple[Dim, Cut]]:
        """For each operand of a reshape, the cut that gives this one of the result. Nothing, if none does."""
        if any(_has_rows(value, each) for each in value.op.named_dims()):
            return []
        match value.op:
            case ops.Rename(old, new) if dim == new:
                are_alike = old.is_static() and new.is_static()
                are_alike |= set(old.over) == set(new.over) and self.original(old) == self.original(new)
                return [(old, cut)] if are_alike and old.is_static() == new.is_static() else []
            case ops.Slice(old, new, start) if dim == new and old.is_static() and new.is_static():
                return [] if old.size % cut.block or new.size % cut.block or start % cut.block else [(old, cut)]
            case ops.Concat(parts, new) if dim == new:
                is_aligned = all(part.size and part.size % cut.block == 0 for part in parts)
                return [(part, cut) for part in parts] if is_aligned else []
            case ops.Merge(parts, new) if dim == new:
                return [*_unmerged(parts, cut).items()]
            case ops.Split(old, parts) if dim in parts:
                return [(old, _merged(parts, dim, cut))]
        return []


def is_contiguous(dim: Dim, cut: Cut) -> bool:
    return cut.block in (0, dim.dimension)


def overhangs(cut: Cut, mesh: Mesh) -> bool:
    """Whether the last shards of a static dim end in slots that stand for no element."""
    return cut.chunk * mesh.sizes[cut.axis] > cut.block


def _merged(parts: Sequence[Dim], dim: Dim, cut: Cut) -> Cut:
    stride = math.prod(part.size for part in parts[parts.index(dim) + 1 :])
    return Cut(cut.axis, cut.block * stride, cut.chunk * stride)


def _unmerged(parts: Sequence[Dim], cut: Cut) -> Placement:
    for position, part in enumerate(parts):
        stride = math.prod(each.size for each in parts[position + 1 :])
        if stride and cut.block % stride == cut.chunk % stride == 0 and part.size % (cut.block // stride) == 0:
            return {part: Cut(cut.axis, cut.block // stride, cut.chunk // stride)}
    return {}


def _has_rows(value: Value, dim: Dim) -> bool:
    """Whether the op meets a dim that is ragged over this one."""
    return any(dim in each.over for tensor in (value, *value.operands) for each in tensor.dims)


def combiner_of(value: Value) -> str | None:
    """How the op's results on shards of its reduced dims make up its result, if they do."""
    roles = [role for by_dim in value.roles() for role in by_dim.values()]
    combiners = {role.combine for role in roles if isinstance(role, Reduced)}
    return combiners.pop() if len(combiners) == 1 else None


def _dims_needed_at_once(value: Value) -> set[Dim]:
    return {dim for roles in value.roles() for dim, role in roles.items() if not isinstance(role, Reduced)}


def _whole_dims(value: Value) -> set[Dim]:
    """The dims that the op cannot simply run on shards of."""
    op = value.op
    with_role = {dim for roles in value.roles() for dim in roles}
    whole = set(with_role) if combiner_of(value) is None else _dims_needed_at_once(value)
    if not op.has(Trait.PARALLEL_IN_NAMED_DIMS):
        whole.update(dim for dim in op.named_dims() if dim not in with_role)
    if isinstance(op, ops.Scatter) and op.slots in op.dims:
        whole.add(op.slots)
    if isinstance(op, ops.Rename | ops.Slice):
        old, new = op.named_dims()
        # These rely on a buffer's width, which a shard of the rows does not have.
        if set(old.over) != set(new.over) and (old.over or isinstance(op, ops.Rename)):
            whole.update(old.over, new.over)
    return whole


def _gather(op: ops.Gather, value: Value, wanted: Placement, held: Placement) -> Way:
    """A cut axis stays cut. Each rank reads what it has; or if the result is cut that way too, it fetches a halo."""
    source, *indices = value.operands
    kept = source.type.without(op.axes)
    tied = {outer for dim in kept for outer in dim.over}
    # A dim that comes without its rows may be read beyond the longest of a shard's rows.
    loose = {outer for dim in op.axes for outer in dim.over if outer not in kept}
    result = {dim: cut for dim, cut in wanted.items() if dim not in tied & {*op.axes, *loose}}
    cuts = within(result, kept)
    for dim in op.axes:
        cut = held.get(dim)
        is_local = cut and all(cut.axis != each.axis for each in result.values())
        if cut and not any(dim in each.over for each in source.dims) and (is_local or is_contiguous(dim, cut)):
            cuts = extended(cuts, [(dim, cut)])
    return Way([cuts, *(within(result, index.dims) for index in indices)], result)


def _scatter_with_halo(op: ops.Scatter, value: Value, wanted: Placement, held: Sequence[Placement]) -> Way | None:
    """The gradient of a window: each rank scatters into the slots that it reaches, and hands on what is another's."""
    slots = wanted.get(op.slots)
    if not slots or not is_contiguous(op.slots, slots):
        return None
    for dim in op.dims:
        cut = held[0].get(dim) or held[1].get(dim)
        if cut and cut.axis == slots.axis and not any(_has_rows(value, each) for each in (dim, op.slots)):
            cuts = {each: its for each, its in wanted.items() if each != op.slots} | {dim: cut}
            return Way([within(cuts, operand.dims) for operand in value.operands], wanted)
    return None
